"""Documents tokenized once, into memory-mapped files in a cache."""

import array
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from longctx import files
from longctx.config.sections.data import DataSettings
from longctx.data import tokenizer as tokens
from longctx.data.chat import encode_conversation
from longctx.data.readers import Document
from longctx.data.sources import Split
from longctx.errors import LongctxError
from longctx.runtime import console

_BATCH_CHARACTERS = 2**19
_BATCH_TOKENS = 2**20
_FILES = {"tokens.bin": np.uint32, "mask.bin": np.bool_, "offsets.bin": np.int64}

Piece = tuple[Any, np.ndarray | None]
"""Token ids and their loss mask. `None` for ids ends a document."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """A run of consecutive documents, each ending in EOS."""

    name: str
    folder: Path
    fingerprint: str
    start_tokens: np.ndarray
    offsets: np.ndarray
    """Where each document starts in the files, and where the last one ends."""
    _maps: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}  # a loader's worker maps the files again

    def __len__(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    @property
    def starts(self) -> np.ndarray:
        """The offsets, counted from this corpus's first token."""
        return self.offsets - self.offsets[0]

    def _read(self, name: str, index: np.ndarray) -> np.ndarray:
        if name not in self._maps:
            self._maps[name] = np.memmap(self.folder / name, _FILES[name], "r")
        return np.asarray(self._maps[name][index + self.offsets[0]])

    def ids(self, index: np.ndarray) -> np.ndarray:
        return self._read("tokens.bin", index).astype(np.int64)

    def scored(self, index: np.ndarray) -> np.ndarray:
        return self._read("mask.bin", index)

    def documents(self, index: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, index + self.offsets[0], "right")

    def require(self, count: int, purpose: str) -> None:
        if len(self) < count:
            raise LongctxError(f"Too little text: {self.name} has {len(self):,} tokens, and {purpose} needs {count:,}.")

    def divide(self, share: float, names: tuple[str, str], keep: int = 1) -> tuple[Self, Self]:
        """Take about `share` of the tokens off the end, in whole documents, leaving at least `keep` of them.

        With too few documents for that, the cut falls inside one. The two parts never overlap.
        """
        offsets, point = self.offsets, int(self.offsets[-1] - max(1, share * len(self)))
        if len(offsets) - 1 > keep:
            cut = int(np.clip(np.abs(offsets - point).argmin(), keep, len(offsets) - 2))
        else:
            offsets = np.sort(np.append(offsets[offsets != point], [point, point] if point == offsets[0] else point))
            cut = int(np.searchsorted(offsets, point, "right")) - 1
        first, second = (f"{self.name}, {name} part" for name in names)
        return replace(self, name=first, offsets=offsets[: cut + 1]), replace(self, name=second, offsets=offsets[cut:])


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "longctx"
    return Path(os.environ.get("LONGCTX_CACHE", usual)).expanduser() / "corpora"


def _checked_ids(document: Document, vocabulary: int) -> Iterator[Piece]:
    assert document.ids is not None
    for start in range(0, len(document.ids), _BATCH_TOKENS):
        ids = document.ids[start : start + _BATCH_TOKENS]
        if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
            raise LongctxError(
                f"{document.where}: id {ids[outside[0]]} at index {start + outside[0]} is outside the "
                f"tokenizer's vocabulary of {vocabulary:,}."
            )
        yield ids, None if document.mask is None else document.mask[start : start + _BATCH_TOKENS]


def _tokenized(split: Split, tokenizer: PreTrainedTokenizerBase, chat: bool) -> Iterator[Piece]:
    """Text is held back until there is enough of it to tokenize on every core."""
    held: list[str | None] = []
    size = 0

    def flush() -> Iterator[Piece]:
        nonlocal size
        encoded = iter(tokens.encode_text(tokenizer, [text for text in held if text is not None]))
        yield from ((None if text is None else next(encoded), None) for text in held)
        held.clear()
        size = 0

    for document in split.documents():
        if document.ids is not None:
            yield from flush()
            yield from _checked_ids(document, len(tokenizer))
        elif document.messages:
            yield from flush()
            ids, mask = encode_conversation(tokenizer, document.messages, document.where)
            opening = int(len(ids) > 0 and ids[0] in tokens.start_tokens(tokenizer))  # windows add their own BOS
            yield ids[opening:], mask[opening:]
        for text in tokens.pieces(document):
            if chat:
                raise LongctxError(f"{document.where} is plain text, not a list of messages with a role and content.")
            held.append(text)
            size += len(text)
            if size > _BATCH_CHARACTERS:
                yield from flush()
        held.append(None)
    yield from flush()


def _write(folder: Path, pieces: Iterator[Piece], eos: int, budget: int, advance: Callable[[float, str], None]) -> None:
    offsets, count, skipped, sha = array.array("q", [0]), 0, 0, hashlib.sha256()
    last, masked = None, False
    with (folder / "tokens.bin").open("wb") as token_file, (folder / "mask.bin").open("wb") as mask_file:
        for ids, mask in pieces:
            ended = ids is None
            if ended and count == offsets[-1]:
                skipped += 1
                continue
            if ended:
                ids, mask = ([], None) if last == eos else ([eos], np.array([not masked]))
            data = np.asarray(ids, np.uint32)[: budget - count]
            scored = np.ones(len(data), bool) if mask is None else np.asarray(mask, bool)[: len(data)]
            for values, file in ((data, token_file), (scored, mask_file)):
                file.write(values.tobytes())
                sha.update(values.tobytes())
            count += len(data)
            last, masked = (data[-1] if len(data) else last), mask is not None
            if ended or count == budget:
                offsets.append(count)
            if count == budget:
                break
            advance(count, f"{count:,} tokens, {len(offsets) - 1:,} documents")
    (folder / "offsets.bin").write_bytes(offsets.tobytes())
    sizes = {name: (folder / name).stat().st_size for name in _FILES}
    files.write_record(folder / "corpus.json", {"sha256": sha.hexdigest(), "skipped": skipped, "sizes": sizes})


def _intact(folder: Path) -> bool:
    try:
        sizes = files.read_record(folder / "corpus.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (LongctxError, OSError, KeyError):
        return False


def prepare(
    split: Split, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, budget: int, chat: bool
) -> Corpus:
    """The split's first `budget` tokens, from the cache if they are there and whole."""
    key = [files.FORMAT_VERSION, split.identity, tokens.fingerprint(tokenizer), settings.column, settings.encoding]
    folder = cache_root() / files.digest([*key, budget, chat])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        fresh = not _intact(folder)
        if fresh:
            files.remove(folder)
            with (
                files.atomic(folder) as partial,
                console.progress(f"Tokenizing {split.name}, at most", budget) as advance,
            ):
                partial.mkdir()
                _write(partial, _tokenized(split, tokenizer, chat), tokens.end_token(tokenizer), budget, advance)
    record, offsets = files.read_record(folder / "corpus.json"), np.fromfile(folder / "offsets.bin", np.int64)
    corpus = Corpus(split.name, folder, record["sha256"][:20], tokens.start_tokens(tokenizer), offsets)
    if fresh:
        notes = f"; {record['skipped']:,} empty skipped" if record["skipped"] else ""
        notes += "; stopped at the token budget" if len(corpus) == budget else ""
        console.say(f"{split.name}: {len(corpus):,} tokens in {len(offsets) - 1:,} documents{notes}")
    corpus.require(2, "any use")
    return corpus
