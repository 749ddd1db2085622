"""Holding a folder while work goes on in it, and opening a stage there."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from longctx import files
from longctx.config.schema import Recipe
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.metrics import check_trackers, open_metrics
from longctx.model import build
from longctx.pipeline.folder import SETTINGS, lock
from longctx.pipeline.request import refuse_changes, stage_settings
from longctx.pipeline.stage import Stage
from longctx.runtime import console, devices, processes


def prepare_process(recipe: Recipe) -> None:
    build.import_packages(recipe.model.imports)
    check_trackers(recipe.logging)
    console.say(f"Running on {devices.check(recipe.runtime)}")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The first process holds the lock for all. A new folder that nothing was written to is not left behind."""
    held: list[FileLock] = []
    is_new = not folder.exists()
    processes.on_main(lambda: held.append(lock(folder)))
    try:
        yield
    finally:
        for each in held:
            if is_new and [path.name for path in folder.glob("*")] == [".lock"]:
                with suppress(OSError):
                    files.remove(folder)
            each.release()


def _record_start(
    stage: Stage, parent: str | None, parent_digest: str | None, texts: Sequence[Corpus]
) -> dict[str, Any]:
    path, settings = stage.folder / SETTINGS, stage_settings(stage.recipe, stage.name)
    inputs = {"parent": parent, "parent_digest": parent_digest, "data": [corpus.fingerprint for corpus in texts]}
    if not path.exists():
        files.write_record(path, {**inputs, "tracker_id": secrets.token_hex(8), "settings": settings})
    stored = files.read_record(path, "Move it away and type the same command again.")
    refuse_changes(stored["settings"], settings, stage.folder)
    for key, what in (("data", "text"), ("parent_digest", "parent checkpoint")):
        if stored[key] != inputs[key]:
            raise LongctxError(
                f"The {what} has changed since {stage.folder} was started. Restore it, or remove that folder."
            )
    return stored


@contextmanager
def opened(stage: Stage, parent: str | None, parent_digest: str | None, texts: Sequence[Corpus]) -> Iterator[Stage]:
    """Record what the stage starts from, or check it against the record, and start its logs."""
    stored = processes.on_main(lambda: _record_start(stage, parent, parent_digest, texts))
    with ExitStack() as stack:
        if processes.is_main():
            stage.metrics = stack.enter_context(open_metrics(stage.folder, stage.recipe.logging, stored["tracker_id"]))
        yield stage
