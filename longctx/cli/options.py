"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.files import user_path
from longctx.store.folder import DEFAULT_RUN_DIR

Recipe = Annotated[str | None, Option(help="A recipe's name or file. Default: cpu; with --model, adopt or distil.")]
Model = Annotated[str | None, Option(help="A hub id, transformers folder, checkpoint or run folder.")]
DATA_HELP = "A file, a folder, a hub data set, pg19 or builtin. Repeat it to mix sources, each with any :WEIGHT."
Data = Annotated[list[str] | None, Option(metavar="SOURCE", help=DATA_HELP)]
Ckpt = Annotated[str, Option(help="A checkpoint, run folder, transformers folder or hub id.")]
RunDir = Annotated[Path, Option(help="The run folder.", callback=user_path)]
Target = Annotated[str | None, Option(help="A token count, such as 256000, 256k or 256Ki.")]
Targets = Annotated[list[str] | None, Option("--target", help="A token count, such as 256k. Repeat it for a ladder.")]
Minutes = Annotated[float | None, Option(help="A time budget, gates included.")]
BaseWindow = Annotated[str | None, Option(help="The length that the model can really use, if below its config's.")]
Portable = Annotated[bool, Option("--portable", help="Search only YaRN's parameters, which every engine takes.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key. Repeatable.")]
ResumeFrom = Annotated[str | None, Option(metavar="SNAPSHOT", help="Go back to this snapshot.")]
Accept = Annotated[list[str] | None, Option(metavar="STAGE", help="Go on although this stage failed its gate.")]
Questions = Annotated[Path | None, Option(metavar="FILE", help="Your own questions, as eval questions reads them.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
RUN_DIR = Path(DEFAULT_RUN_DIR)
