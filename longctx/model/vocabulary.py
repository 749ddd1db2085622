"""Tokens that a tokenizer has and its model has no embedding for, as Gemma 3 1B has none for an image's token."""

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from longctx.errors import LongctxError
from longctx.rope.geometry import text_config

_REMEDY = "A run's first stage adds the missing embeddings."


def surplus(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> range:
    return range(getattr(text_config(config), "vocab_size", len(tokenizer)), len(tokenizer))


def lacks_embeddings(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, for_any_text: bool = False) -> bool:
    """Whether a token in common use has none. Added tokens count only `for_any_text`, unless they frame a text."""
    added, framing = tokenizer.added_tokens_decoder, {*tokenizer.encode("a"), tokenizer.eos_token_id}
    return any(
        token not in added
        or token in framing
        or added[token].content in str(tokenizer.chat_template)
        or (for_any_text and not added[token].special)
        for token in surplus(tokenizer, config)
    )


def require_embeddings(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    if lacks_embeddings(tokenizer, config):
        raise LongctxError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has embeddings "
            f"for {text_config(config).vocab_size:,}. {_REMEDY}"
        )


def require_embedding(tokenizer: PreTrainedTokenizerBase, rows: int, highest: int) -> None:
    """`highest` is the largest token id of some input."""
    if highest >= rows:
        token = tokenizer.convert_ids_to_tokens(highest)
        raise LongctxError(f"The text uses the token {token}, and the model has no embedding for it. {_REMEDY}")


def guard(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Have the model name such a token if it meets one. On a GPU the lookup itself would abort the process."""
    if surplus(tokenizer, model.config):
        model.get_input_embeddings().register_forward_pre_hook(
            lambda table, inputs: require_embedding(tokenizer, table.num_embeddings, int(inputs[0].max()))
        )
