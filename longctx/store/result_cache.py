"""Costly results that a run needs more than once, such as the base's scores. Each is known by what it was made from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from longctx import files
from longctx.runtime import processes

RESULT_CACHE = "memo.json"


class ResultCache:
    """With no folder, results are kept in memory alone. `on_stored` is called after each round of new ones."""

    def __init__(self, folder: Path | None = None, on_stored: Callable[[], None] = lambda: None) -> None:
        self._path = folder and folder / RESULT_CACHE
        self._on_stored = on_stored
        self._entries: dict[str, Any] = processes.on_main(self._read)

    def _read(self) -> dict[str, Any]:
        if self._path is None or not self._path.exists():
            return {}
        return files.read_record(self._path, "Move it away and what it held is worked out again.")["entries"]

    def _store(self, new: dict[str, Any]) -> None:
        self._entries |= new
        if path := self._path:
            processes.on_main(lambda: files.write_record(path, {"entries": self._entries}, indent=None))
        self._on_stored()

    def get(self, key: Any, work: Callable[[], Any]) -> Any:
        return self.each(key, [0], lambda _: work())[0]

    def each(self, key: Any, items: Sequence[int], work: Callable[[int], Any]) -> list[Any]:
        """`work` on each item that is not yet known, dealt among the processes."""
        keys = {item: files.digest([key, item]) for item in items}
        missing = [item for item in items if keys[item] not in self._entries]
        for start in range(0, len(missing), processes.count()):
            batch = missing[start : start + processes.count()]
            self._store(dict(zip((keys[item] for item in batch), processes.share(work, batch), strict=True)))
        return [self._entries[keys[item]] for item in items]
