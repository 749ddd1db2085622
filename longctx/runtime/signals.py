"""Signals that ask a job to end: it stops at the next point where the work can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from longctx.errors import Interrupted

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Ctrl-C, `kill`, a closed terminal, and the two warnings that schedulers send."""
_waiting: list[list[int]] = []


@contextmanager
def _handled(handle: Callable[[int, Any], None]) -> Iterator[None]:
    """Under `nohup`, SIGHUP stays ignored."""
    numbers = STOPS if threading.current_thread() is threading.main_thread() else ()
    ignored = signal.SIGHUP if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else None
    previous = {number: signal.signal(number, handle) for number in numbers if number != ignored}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def raising() -> Iterator[list[int]]:
    """Inside, each of the signals ends the work as Ctrl-C does. The yielded list collects them."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        raise Interrupted(number)

    with _handled(handle):
        yield received


def received() -> list[int]:
    """The signals that are being held for the work's next safe point."""
    return _waiting[-1] if _waiting else []


def ask_to_stop(number: int) -> None:
    """As if that signal had come, but never as a second one."""
    if not _waiting:
        raise Interrupted(number)
    _waiting[-1].append(number)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect signals in the yielded list for the caller to act on. A second Ctrl-C or SIGTERM stops at once."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if number in received and number in (signal.SIGINT, signal.SIGTERM):
            raise Interrupted(number)
        received.append(number)
        with suppress(OSError):  # not through a console, which the interrupted code may be inside of
            os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to stop at once.\n")

    _waiting.append(received)
    try:
        with _handled(handle):
            yield received
    finally:
        _waiting.pop()
    if received:
        raise Interrupted(received[0])
