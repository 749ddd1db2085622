"""Documents tokenized once, into memory-mapped files in a cache."""

import array
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from longctx import files
from longctx.config.sections.data import DataSettings
from longctx.data import first_rules
from longctx.data import tokenizer as tokens
from longctx.data.chat import ChatEncoder
from longctx.data.readers import Document
from longctx.data.sources import Split
from longctx.errors import LongctxError
from longctx.runtime import console

_BATCH_CHARACTERS = 2**19
_BATCH_TOKENS = 2**20
_FILES = {"tokens.bin": np.uint32, "mask.bin": np.bool_, "offsets.bin": np.int64}

Advance = Callable[[float, str], None]
Piece = tuple[Any, np.ndarray | None]
"""Token ids and their loss mask. `None` for ids ends a document."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """A run of consecutive documents. A text ends in EOS, and a conversation is as its template gives it."""

    name: str
    folder: Path
    fingerprint: str
    start_tokens: np.ndarray
    offsets: np.ndarray
    """Where each document starts in the files, and where the last one ends."""
    is_cut: bool = False
    """The token budget ended inside the last document."""
    _maps: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}  # a loader's worker maps the files again

    def __len__(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    @property
    def starts(self) -> np.ndarray:
        """The offsets, counted from this corpus's first token."""
        return self.offsets - self.offsets[0]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def left_out(self) -> dict[str, int]:
        """The counts of documents that gave no token, by cause. Earlier releases stored only their sum."""
        record = files.read_record(self.folder / "corpus.json")
        return {cause: n for cause, n in record.get("causes", {"either": record["skipped"]}).items() if n}

    def between(self, start: int, end: int) -> Self:
        """Those tokens as a corpus. Its first and last documents may be cut."""
        low, high = self.offsets[0] + start, self.offsets[0] + end
        inner = self.offsets[np.searchsorted(self.offsets, low, "right") : np.searchsorted(self.offsets, high)]
        return replace(self, offsets=np.concatenate([[low], inner, [high]]))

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

    def divide(self, share: float, names: tuple[str, str], keep: int = 1, slack: float = np.inf) -> tuple[Self, Self]:
        """Take about `share` of the tokens off the end, in whole documents, leaving at least `keep` of them.

        With too few documents, or where whole ones miss the share by more than `slack` times it, the cut falls inside
        one. The two parts never overlap.
        """
        offsets, point = self.offsets, int(self.offsets[-1] - max(1, share * len(self)))
        cut = int(np.clip(np.abs(offsets - point).argmin(), keep, len(offsets) - 2))
        if len(offsets) - 1 <= keep or abs(offsets[cut] - point) > slack * (offsets[-1] - point):
            offsets = np.sort(np.append(offsets[offsets != point], [point, point] if point == offsets[0] else point))
            cut = int(np.searchsorted(offsets, point, "right")) - 1
        first, second = (f"{self.name}, {name} part" for name in names)
        return replace(self, name=first, offsets=offsets[: cut + 1]), replace(self, name=second, offsets=offsets[cut:])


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


def _tokenized(
    split: Split, tokenizer: PreTrainedTokenizerBase, chat: bool, rules: int, causes: Counter[str]
) -> Iterator[Piece]:
    """Text is held back until there is enough of it to tokenize on every core. `causes` counts rows left out."""
    held: list[str | None] = []
    size, encoder, start = 0, ChatEncoder(tokenizer), tokens.start_tokens(tokenizer)

    def flush() -> Iterator[Piece]:
        nonlocal size
        encoded = iter(tokens.encode_text(tokenizer, [text for text in held if text is not None]))
        yield from ((None if text is None else next(encoded), None) for text in held)
        held.clear()
        size = 0

    for document in split.documents():
        if document.lacks_column:
            causes["no_column"] += 1
            continue
        if document.ids is not None:
            yield from flush()
            yield from _checked_ids(document, len(tokenizer))
        elif (conversation := document.conversation) and conversation.messages:
            yield from flush()
            if rules == 1:
                ids, mask = first_rules.encode_conversation(tokenizer, conversation.given, document.where)
            else:
                ids, mask = encoder(conversation, document.where)
            in_windows = rules == 1 or not chat  # those add their own BOS
            opening = len(start) * (in_windows and np.array_equal(ids[: len(start)], start))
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


def _write(
    folder: Path, pieces: Iterator[Piece], eos: int | None, budget: int, advance: Advance, causes: Counter[str]
) -> None:
    """Without an `eos`, documents are stored as they come, and the budget cuts none."""
    offsets, count, sha = array.array("q", [0]), 0, hashlib.sha256()
    last, masked = None, False
    with (folder / "tokens.bin").open("wb") as token_file, (folder / "mask.bin").open("wb") as mask_file:
        for ids, mask in pieces:
            ended = ids is None
            if ended and count == offsets[-1]:
                causes["empty"] += 1
                continue
            if ended:
                ids, mask = ([], None) if eos in (last, None) else ([eos], np.array([not masked]))
            data = np.asarray(ids, np.uint32)[: None if eos is None else budget - count]
            scored = np.ones(len(data), bool) if mask is None else np.asarray(mask, bool)[: len(data)]
            for values, file in ((data, token_file), (scored, mask_file)):
                file.write(values.tobytes())
                sha.update(values.tobytes())
            count += len(data)
            last, masked = (data[-1] if len(data) else last), mask is not None
            full = count >= budget and (ended or eos is not None)
            if ended or full:
                offsets.append(count)
            if full:
                break
            advance(count, f"{count:,} tokens, {len(offsets) - 1:,} documents")
    _finish(folder, np.asarray(offsets), sha.hexdigest(), causes)


def _finish(folder: Path, offsets: np.ndarray, digest: str, causes: Counter[str]) -> None:
    (folder / "offsets.bin").write_bytes(offsets.astype(np.int64).tobytes())
    sizes = {name: (folder / name).stat().st_size for name in _FILES}
    record = {"sha256": digest, "skipped": causes.total(), "causes": causes, "sizes": sizes}
    files.write_record(folder / "corpus.json", record)


def _intact(folder: Path) -> bool:
    try:
        sizes = files.read_record(folder / "corpus.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (LongctxError, OSError, KeyError):
        return False


def cached(name: str, key: list[Any], start_tokens: np.ndarray, write: Callable[[Path], None]) -> tuple[Corpus, bool]:
    """The corpus that `write` makes, from the cache if it is there and whole, and whether it was made just now."""
    folder = files.cache_folder("corpora") / files.digest([files.FORMAT_VERSION, *key])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if fresh := not _intact(folder):
            files.remove(folder)
            with files.atomic(folder) as partial:
                partial.mkdir()
                write(partial)
    record, offsets = files.read_record(folder / "corpus.json"), np.fromfile(folder / "offsets.bin", np.int64)
    return Corpus(name, folder, record["sha256"][:20], start_tokens, offsets), fresh


def prepare(
    split: Split, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, budget: int, chat: bool
) -> Corpus:
    """The split's first `budget` tokens."""

    def write(folder: Path) -> None:
        eos = None if chat and settings.rules > 1 else tokens.end_token(tokenizer)
        with console.progress(f"Tokenizing {split.name}, at most", budget) as advance:
            causes = Counter[str]()
            _write(folder, _tokenized(split, tokenizer, chat, settings.rules, causes), eos, budget, advance, causes)

    key = [split.identity, tokens.fingerprint(tokenizer), settings.column, settings.encoding, budget, chat]
    key += [settings.rules] * (settings.rules > 1)
    corpus, fresh = cached(split.name, key, tokens.start_tokens(tokenizer), write)
    if fresh:
        notes = "; stopped at the token budget" if len(corpus) >= budget else ""
        console.say(f"{split.name}: {len(corpus):,} tokens in {len(corpus.sizes):,} documents{notes}")
    corpus.require(2, "any use")
    return replace(corpus, is_cut=len(corpus) == budget)


def joined(name: str, parts: Sequence[Corpus]) -> Corpus:
    """The parts' documents, one part after the other."""
    bounds = [[part.fingerprint, int(part.offsets[0]), int(part.offsets[-1])] for part in parts]
    key = ["joined", files.digest(bounds)]

    def write(folder: Path) -> None:
        with (folder / "tokens.bin").open("wb") as token_file, (folder / "mask.bin").open("wb") as mask_file:
            for part in parts:
                for start in range(0, len(part), _BATCH_TOKENS):
                    index = np.arange(start, min(start + _BATCH_TOKENS, len(part)))
                    token_file.write(part.ids(index).astype(np.uint32).tobytes())
                    mask_file.write(part.scored(index).tobytes())
        _finish(
            folder, np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)])), files.digest(bounds), Counter()
        )

    return cached(name, key, parts[0].start_tokens, write)[0]
