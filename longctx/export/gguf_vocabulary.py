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
STOP_ROLES = ("eos", "eot", "eom")
_PHI3_NEEDS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
"""llama.cpp does not load a model with Phi-3's name that lacks one of these."""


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


def _add_name(writer: Any, name: str, rules: dict[str, Any], tokens: list[str]) -> list[str]:
    """No GGUF key says that a token swallows the space after it. llama.cpp tells that from "phi-3" in the name."""
    stripping = {each["content"] for each in rules["added_tokens"] if each["rstrip"] or each["lstrip"]}
    as_phi3 = any(each["rstrip"] for each in rules["added_tokens"]) and set(tokens) >= _PHI3_NEEDS
    name = re.sub("(phi|modern)-?(3|bert)", r"\1 \2", name, flags=re.I)
    writer.add_name(name + " (Phi-3 tokens)" * as_phi3)
    if stripping and not as_phi3:
        return [f"Warning: the tokenizer drops spaces next to {min(stripping)}, and llama.cpp keeps them."]
    return []


def _add_sentencepiece(
    writer: Any, tokenizer: PreTrainedTokenizerBase, rules: dict[str, Any], tokens: list[str], kinds: list[int]
) -> list[str]:
    # SentencePiece joins the pair whose result scores highest, so a merge's rank becomes a score.
    merges = rules["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    kinds[:] = [_BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, kinds, strict=True)]
    # llama.cpp matches and prints an added token as it is spelled, so there "▁" would be no space.
    for added in (each for each in rules["added_tokens"] if "▁" in each["content"] and not each["special"]):
        if added["normalized"]:
            tokens[added["id"]] = added["content"].replace("▁", " ")
        elif added["content"] in ranks:  # spaces become this token only by merges
            kinds[added["id"]] = _NORMAL
    # It has one setting for a space at the start of a text and after each special token. A chat has more of those.
    at_start, later = (tokenizer.tokenize(f"{lead}a") for lead in ("", tokenizer.eos_token or ""))
    at_start, later = (any(token.startswith("▁") for token in each) for each in (at_start, later))
    writer.add_add_space_prefix(later if tokenizer.chat_template else at_start)
    if at_start == later:
        return []
    if tokenizer.chat_template:
        return ["Chat prompts get the tokenizer's own tokens. To get those for plain text, begin it with a space."]
    return ["llama.cpp puts a space after a special token in a prompt, and the tokenizer does not."]


def _add_stops(writer: Any, tokenizer: PreTrainedTokenizerBase, size: int) -> list[str]:
    stops = [token for token in stop_tokens(tokenizer) if token < size]
    for role, token in zip(STOP_ROLES, stops, strict=False):
        getattr(writer, f"add_{role}_token_id")(token)
    if more := tokenizer.convert_ids_to_tokens(stops[len(STOP_ROLES) :]):
        return [f"Warning: a GGUF names three stop tokens. Give llama.cpp the others as stop texts: {' '.join(more)}"]
    return []


def add_vocabulary(writer: Any, tokenizer: PreTrainedTokenizerBase, size: int, name: str) -> list[str]:
    """Write the first `size` tokens, the chat templates and the model's `name`. Returns notes on what differs."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else None
    if not rules or rules["model"]["type"] != "BPE":
        raise LongctxError("GGUF export needs a BPE tokenizer. Use --format hf for this model.")
    rules["added_tokens"] = [each for each in rules["added_tokens"] if each["id"] < size]
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [_NORMAL if index in by_id else _UNUSED for index in range(size)]
    for added in rules["added_tokens"]:
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    notes = _add_name(writer, name, rules, tokens) + _add_stops(writer, tokenizer, size)
    if rules["model"]["byte_fallback"]:
        notes += _add_sentencepiece(writer, tokenizer, rules, tokens, kinds)
    elif splitting := _pre_tokenizer_name(rules):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    else:
        raise LongctxError(
            "This tokenizer's splitting rule is not verified in llama.cpp. Use --format hf for this model."
        )
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(bool(len(start_tokens(tokenizer))))
    for role in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < size:
            getattr(writer, f"add_{role}_token_id")(index)
    if templates := tokenizer.chat_template:
        named = templates if isinstance(templates, dict) else {"default": templates}
        writer.add_chat_template([{"name": key, "template": template} for key, template in named.items()])
    return notes
