"""The command line: parsing and display only."""

import os
import signal
import sys
from collections.abc import Sequence

from longctx.cli.commands import app
from longctx.errors import Interrupted


def _stop(number: int, _frame: object) -> None:
    raise Interrupted(number)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    previous = signal.signal(signal.SIGTERM, _stop)
    try:
        app(list(sys.argv[1:] if arguments is None else arguments), prog_name="longctx")
    finally:
        signal.signal(signal.SIGTERM, previous)
