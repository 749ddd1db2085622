"""The tokens at which a model stops writing."""

from contextlib import suppress

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from longctx.data.chat import turn_ender
from longctx.errors import LongctxError


def _stated(source: str) -> list[int]:
    """Those of stock `generate`, which reads the model's config only where there is no generation config."""
    for name in ("generation_config.json", "config.json") if source else ():
        with suppress(OSError):
            if cached_file(source, name):  # a folder may hold a tokenizer alone
                stated = GenerationConfig.from_pretrained(source, name).eos_token_id
                return [stated] if isinstance(stated, int) else list(stated or ())
    return []


def stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """EOS, the token that ends an assistant's turn, and those that the tokenizer's folder states, in that order."""
    closing = None
    with suppress(LongctxError):  # there is no template, or it takes no plain conversation
        closing = tokenizer.get_added_vocab().get(turn_ender(tokenizer))
    found = dict.fromkeys([tokenizer.eos_token_id, closing, *_stated(tokenizer.name_or_path)])
    return [token for token in found if token is not None and 0 <= token < len(tokenizer)]
