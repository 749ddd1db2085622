"""The command line: parsing and display only."""

import io
import os
import sys
from collections.abc import Sequence

from longctx.cli.commands import app
from longctx.errors import Interrupted
from longctx.runtime import signals


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name or a text may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with signals.raising() as received:
        try:
            app(list(sys.argv[1:] if arguments is None else arguments), prog_name="longctx")
        except (SystemExit, Interrupted) as end:
            if received:  # typer reports any interruption while it parses as Ctrl-C
                sys.exit(Interrupted(received[0]).exit_code)
            sys.exit(end.exit_code if isinstance(end, Interrupted) else end.code)
