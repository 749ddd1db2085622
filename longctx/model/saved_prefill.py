"""A slow prefill's keys and values on disk, so that a stopped one goes on from where it was."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from longctx import files
from longctx.errors import Interrupted, LongctxError, first_line
from longctx.model.cache import KeyValues
from longctx.runtime import console, processes, signals

_SUMS = "files.json"


@dataclass
class SavedPrefill:
    """Each save is one folder, which holds the tokens since the save before. Only the latest prefill is kept."""

    folder: Path
    identity: Any
    """What the keys depend on besides the tokens: the weights, the factors and the precision."""
    every_seconds: float
    _name: str = ""
    _saved_tokens: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def begin(self, key: Any, caches: Sequence[KeyValues], device: torch.device) -> int:
        """Fill the `caches`, if they are empty, with what was saved under this `key`. Return their length."""
        self._name, self._saved_tokens, self._saved_at = files.digest([self.identity, key]), 0, time.monotonic()
        parts = [] if caches[0].length else sorted(self.folder.glob(f"{self._name}-*"))
        while parts and _is_whole(parts[0], self._saved_tokens):
            part = parts.pop(0)
            for layer, cache in enumerate(caches):
                cache.restore(torch.load(part / f"{layer}.pt", map_location=device, weights_only=True))
            self._saved_tokens = caches[0].length
        for useless in parts:
            files.remove(useless)
        if self._saved_tokens:
            console.say(f"Resuming a prefill at token {self._saved_tokens:,}")
        return caches[0].length

    def safe_point(self, caches: Sequence[KeyValues]) -> None:
        """Save if it is time to, or on a signal. One of several processes cannot stop alone, so it only saves."""
        stops = signals.received() if processes.count() == 1 else []
        if signals.received() or time.monotonic() - self._saved_at >= self.every_seconds:
            self._save(caches)
        if stops:
            raise Interrupted(stops[0])

    def stopper(self, caches: Sequence[KeyValues]) -> Callable[[], None]:
        """A safe point inside the next segment, which can take minutes: on a signal, it gives that segment up."""
        undoers = [cache.undoer() for cache in caches]

        def stop_if_asked() -> None:
            if signals.received() and processes.count() == 1:
                for undo in undoers:
                    undo()
                self.safe_point(caches)

        return stop_if_asked

    def _save(self, caches: Sequence[KeyValues]) -> None:
        if caches[0].length == self._saved_tokens:
            return
        for other in self.folder.glob("*"):
            if not (self._saved_tokens and other.name.startswith(self._name)):
                files.remove(other)
        try:
            with files.atomic(self.folder / f"{self._name}-{caches[0].length:010d}") as partial:
                partial.mkdir()
                for layer, cache in enumerate(caches):
                    torch.save(cache.added_since(self._saved_tokens), partial / f"{layer}.pt")
                files.write_record(partial / _SUMS, {"start": self._saved_tokens, "files": files.inventory(partial)})
            self._saved_tokens = caches[0].length
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
            console.say(f"The prefill goes on without being saved: {first_line(error)}")
        self._saved_at = time.monotonic()


def _is_whole(part: Path, start: int) -> bool:
    with suppress(LongctxError, KeyError):
        record = files.read_record(part / _SUMS)
        return record["start"] == start and not files.damaged_files(part, record["files"])
    return False
