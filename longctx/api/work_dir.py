"""`eval --work-dir`: a folder in which a slow evaluation keeps what it has done, so that a stopped one goes on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from longctx import files
from longctx.errors import Interrupted, LongctxError
from longctx.runtime import processes, signals
from longctx.store import locks
from longctx.store.result_cache import RESULT_CACHE, ResultCache

_PREFILLS = "prefills"


def stop_if_asked() -> None:
    """Between two rounds of work, where all the processes can stop together."""
    if received := [number for each in processes.gather(signals.received()) for number in each]:
        raise Interrupted(received[0])


def _claim(folder: Path, held: ExitStack) -> None:
    ours = {locks.LOCK, RESULT_CACHE, files.partial_path(Path(RESULT_CACHE)).name, _PREFILLS}
    names = {each.name for each in folder.iterdir()} if folder.is_dir() else set()
    if folder.is_file() or (names and not {locks.LOCK} <= names <= ours):
        raise LongctxError(f"{folder} holds something other than an evaluation's work. Give a new or empty --work-dir.")
    held.callback(locks.lock(folder).release)


@contextmanager
def saved_work(work_dir: str | Path | None) -> Iterator[tuple[ResultCache, Path | None]]:
    """The cache of finished parts, and the folder for slow prefills, which is removed once the work is done."""
    if work_dir is None:
        yield ResultCache(), None
        return
    folder = files.user_path(work_dir)
    with ExitStack() as held:
        processes.on_main(lambda: _claim(folder, held))
        with signals.deferred():
            yield ResultCache(folder, stop_if_asked), folder / _PREFILLS
        processes.on_main(lambda: files.remove(folder / _PREFILLS))
