"""A tokenizer in llama.cpp's terms. One that llama.cpp would split differently is refused."""

import json
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import start_tokens
from longctx.errors import LongctxError

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6
_SPLITTING_RULES = {
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|": "llama-bpe",
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|": "qwen2",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|": "tekken",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|": "gpt-4o",
}
"""The part of each pattern that tells it from the others."""


def _pre_tokenizer_name(rules: dict[str, Any]) -> str | None:
    """llama.cpp has each splitting rule built in, under a name."""
    stated = rules["pre_tokenizer"] or {}
    steps = stated.get("pretokenizers", [stated])
    kinds = [step.get("type") for step in steps]
    pattern = steps[0].get("pattern", {}).get("Regex", "") if kinds == ["Split", "ByteLevel"] else ""
    named = next((name for mark, name in _SPLITTING_RULES.items() if mark in pattern), None)
    normalizer = None if named == "qwen2" and rules["normalizer"] == {"type": "NFC"} else rules["normalizer"]
    if normalizer or kinds[-1] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    if named:
        return named
    if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
        return "smollm"
    return "gpt-2" if kinds == ["ByteLevel"] else None


def add_vocabulary(writer: Any, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else None
    if not rules or rules["model"]["type"] != "BPE":
        raise LongctxError("GGUF export needs a BPE tokenizer. transformers and vLLM run the --format hf export.")
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [_NORMAL if index in by_id else _UNUSED for index in range(size)]
    for added in rules["added_tokens"]:
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    merges = rules["model"]["merges"]
    if rules["model"]["byte_fallback"]:
        # SentencePiece joins the pair whose result scores highest, so a merge's rank becomes a score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        kinds = [_BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, kinds, strict=True)]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    elif name := _pre_tokenizer_name(rules):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        raise LongctxError(
            "This tokenizer's splitting rule is not verified in llama.cpp. Use --format hf for this model."
        )
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(bool(len(start_tokens(tokenizer))))
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    for ender in set(stop_tokens(tokenizer)) - {tokenizer.eos_token_id}:
        writer.add_eot_token_id(ender)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
