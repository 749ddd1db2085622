"""Ctrl-C and SIGTERM: stop at the next point where the work can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from longctx.errors import Interrupted


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect the first signal in the yielded list for the caller to act on. A second one stops at once."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if received:
            raise Interrupted(number)
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
