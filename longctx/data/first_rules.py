"""How release 003f614 divided a folder and scored a conversation. Its runs go on by these rules: `rules = 1`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.data.chat import SLOT, render
from longctx.data.folders import Listing
from longctx.data.formats import suffix_of
from longctx.errors import LongctxError

SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".npy")


def _split_of(path: Path, root: Path) -> str | None:
    *folders, name = (part.lower() for part in path.relative_to(root).parts)
    stem = re.split(r"\.|-\d{5}", name)[0]
    return next((SPLIT_NAMES[part] for part in (*folders[:2], stem) if part in SPLIT_NAMES), None)


def list_folder(root: Path) -> Listing:
    visible = [p for p in sorted(root.rglob("*")) if not any(part[0] == "." for part in p.relative_to(root).parts)]
    paths = [path for path in visible if path.is_file() and suffix_of(path) in _SUFFIXES and path.stem != "README"]
    paths = [path for path in paths if not path.name.endswith(".mask.npy")]
    if any(suffix_of(path) == ".arrow" for path in paths):
        paths = [path for path in paths if path.name not in ("state.json", "dataset_info.json", "dataset_dict.json")]
    found: dict[str | None, list[Path]] = {}
    for path in paths:
        found.setdefault(_split_of(path, root), []).append(path)
    if None in found and "train" not in found:
        found["train"] = found.pop(None)
    left_out = dict.fromkeys(found.get(None, []), "other files name the splits, and this one names none")
    return Listing({role: each for role, each in found.items() if role}, left_out)


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase, messages: list[Any], where: str
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, and a mask that is true on the assistant's words and on the token that ends its turn."""
    if not messages or not all(
        isinstance(m, dict) and isinstance(m.get("content"), str) and m.get("role") for m in messages
    ):
        raise LongctxError(f"{where}: each message needs a role and a content that is text.")
    text = render(tokenizer, messages, where)
    # Few templates mark the assistant's part, so render the frame alone and walk the two together.
    frame = render(tokenizer, [{**m, "content": f"{SLOT}{i}{SLOT}"} for i, m in enumerate(messages)], where)
    parts = re.split(f"{SLOT}(\\d+){SLOT}", frame)
    spoken, cursor = np.zeros(len(text) + 1, bool), len(parts[0])
    for index, after in zip(parts[1::2], parts[2::2], strict=True):
        message = messages[int(index)]
        forms = (message["content"], message["content"].strip())
        content = next((form for form in forms if text.startswith(form + after, cursor)), None)
        if content is None:
            raise LongctxError(
                f"{where}: the chat template rewrites message {int(index) + 1}, so its turn cannot be found."
            )
        if message["role"] == "assistant":
            spoken[cursor : cursor + len(content) + bool(after)] = True
        cursor += len(content) + len(after)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return np.array(encoded["input_ids"]), np.array([spoken[a:b].any() for a, b in encoded["offset_mapping"]])
