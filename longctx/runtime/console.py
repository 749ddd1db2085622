"""Progress on stderr: a bar on a terminal, a line now and then in a log."""

import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longctx.runtime import signals

_LINE_EVERY_SECONDS = 20


def is_first_process() -> bool:
    """By the launcher's variable, so that printing needs no torch."""
    return os.environ.get("RANK", "0") == "0"


class _Stderr:
    """Where nobody reads the progress any more, the work is saved and stops, as a pipeline's would."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())
            signals.ask_to_stop(signal.SIGPIPE)


def _console() -> Console:
    quiet = not is_first_process()
    return Console(
        file=cast(IO[str], _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet
    )


def say(message: str) -> None:
    _console().print(message)


@contextmanager
def progress(label: str, total: float, done: float | None = 0) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the amount done so far and a short remark.

    Where the amount `done` beforehand is not known, the pace is measured from the first report on.
    """
    console = _console()
    started = printed = time.monotonic()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("ETA"),
        TimeRemainingColumn(),
        TextColumn("{task.fields[remark]}", markup=False),
    )
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(label, total=total, completed=int(done or 0), remark="")

    def update(now_done: float, remark: str) -> None:
        nonlocal printed, started, done
        now = time.monotonic()
        if done is None:
            started, done = now, now_done
            bar.reset(task, completed=int(done))
        bar.update(task, completed=now_done, remark=remark)
        if not console.is_terminal and now - printed >= _LINE_EVERY_SECONDS and now_done > done:
            printed = now
            seconds = max(0, total - now_done) * (now - started) / (now_done - done)
            left = timedelta(seconds=round(min(seconds, timedelta.max.total_seconds() / 2)))
            console.print(f"{label}: {min(1, now_done / total):.0%}, ETA {left}  {remark}")

    with bar if console.is_terminal else nullcontext():
        yield update
