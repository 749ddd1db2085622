"""The command line: parsing and display only."""

import os
import sys
from collections.abc import Sequence

from longctx.cli.commands import app
from longctx.errors import Interrupted
from longctx.runtime import signals


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with signals.raising():
            app(list(sys.argv[1:] if arguments is None else arguments), prog_name="longctx")
    except Interrupted as stop:
        sys.exit(stop.exit_code)
