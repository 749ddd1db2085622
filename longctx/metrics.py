"""`metrics.jsonl`, always, and Accelerate trackers as its mirrors."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config.sections.logging import LoggingSettings
from longctx.errors import LongctxError


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Every whole row. A kill can cut the last one short."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise LongctxError(f"{path} is damaged. Move it away; nothing but the plots depends on it.") from error


def check_trackers(settings: LoggingSettings) -> None:
    if not settings.trackers:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in settings.trackers:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise LongctxError(f"logging.trackers: no tracker {name!r}. There are: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise LongctxError(f"logging.trackers names {name}, which is not installed. Install it with pip.")


def _wandb_mode() -> str:
    """Without a key, wandb would wait at a login prompt."""
    import wandb

    mode = os.environ.get("WANDB_MODE") or wandb.setup().settings.mode
    return mode if mode != "online" or wandb.login(prompt=False, verify=False) else "offline"


def _start_tracker(name: str, settings: LoggingSettings, folder: Path, run_id: str) -> Any:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    label = f"{settings.run_name or folder.resolve().parent.name}/{folder.name}"
    kind, options = LOGGER_TYPE_TO_CLASS[name], {}
    if name == "wandb":
        options = {"entity": settings.entity, "name": label, "id": run_id, "dir": str(folder), "mode": _wandb_mode()}
        options["resume"] = "allow" if options["mode"] == "online" else None
    elif name == "swanlab":
        options = {"workspace": settings.entity, "experiment_name": label, "id": run_id, "resume": "allow"}
    elif kind.requires_logging_directory:
        options = {"logging_dir": str(folder / name)}
    tracker = kind(settings.project, **options)
    tracker.start()
    if name == "wandb":
        # wandb drops a step that it has seen, and a resumed run replays some, so each phase has its own axis.
        for phase in ("search", "train", "gate"):
            tracker.tracker.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
    return tracker


class Metrics:
    """One row for each step of each phase of a stage. With no path it records nothing."""

    def __init__(self, path: Path | None = None, trackers: Mapping[str, Any] | None = None) -> None:
        self.path, self.trackers = path, trackers or {}

    def rewind(self, phase: str, step: int) -> None:
        """Forget the rows after `step`, which a resumed phase will write again."""
        if self.path is not None and self.path.exists():
            kept = [row for row in read_rows(self.path) if row["phase"] != phase or row["step"] <= step]
            files.write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))

    def log(self, phase: str, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as handle:
                handle.write(json.dumps({"phase": phase, "step": step, **finite}) + "\n")
        named = {f"{phase}/{name}": value for name, value in {"step": step, **finite}.items()}
        for name, tracker in self.trackers.items():
            tracker.log(named, step=None if name == "wandb" else step)

    def upload(self, checkpoint: Path, name: str) -> None:
        if "wandb" in self.trackers:
            self.trackers["wandb"].tracker.log_artifact(str(checkpoint), name=name, type="model")


@contextmanager
def open_metrics(folder: Path, settings: LoggingSettings, run_id: str) -> Iterator[Metrics]:
    trackers = {}
    try:
        for name in settings.trackers:
            trackers[name] = _start_tracker(name, settings, folder, run_id)
        yield Metrics(folder / "metrics.jsonl", trackers)
    finally:
        for tracker in trackers.values():
            tracker.finish()
