"""One process at a time in a folder. The system releases the lock when the process dies, however it dies."""

from pathlib import Path

from filelock import FileLock, Timeout

from longctx.errors import LongctxError

LOCK = ".lock"


def lock(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / LOCK)
    try:
        held.acquire(timeout=1)  # `status` holds it for an instant
    except Timeout:
        raise LongctxError(f"Another longctx process is using {folder}. Wait for it, or use another folder.") from None
    return held


def is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / LOCK, timeout=0):
            return False
    except OSError as error:  # a read-only folder has no live run in it
        return isinstance(error, Timeout)
