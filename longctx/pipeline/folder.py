"""The run folder: what it remembers, the state of its stages, and its lock. Nothing here imports torch."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from longctx import files
from longctx.errors import LongctxError
from longctx.store.verdict import VERDICT, Verdict

DEFAULT_RUN_DIR = "runs/default"
RUN, SETTINGS, SEARCH, CHECKPOINT, STATE = "run.json", "settings.json", "search.json", "checkpoint", "state"
KINDS = ("pretrain", "extend", "recover", "finetune")

State = Literal["pending", "running", "interrupted", "passed", "failed"]


@dataclass(frozen=True)
class StageStatus:
    name: str
    state: State
    checkpoint: Path | None
    verdict: Verdict | None

    @property
    def usable(self) -> bool:
        """Later stages may build on it."""
        return self.verdict is not None and (self.verdict.passed or self.verdict.accepted)


def kind_of(stage: str) -> str:
    return stage.partition("-")[0]


def target_of(stage: str) -> int:
    """0 for a stage that is not an extension."""
    return int(stage.partition("-")[2] or 0)


def order(stage: str) -> tuple[int, int]:
    return KINDS.index(kind_of(stage)), target_of(stage)


def read_search(folder: Path) -> dict[str, Any] | None:
    remedy = "Move it away and the search is finished again from its snapshots."
    return files.read_record(folder / SEARCH, remedy) if (folder / SEARCH).exists() else None


def lock(folder: Path) -> FileLock:
    """Take the folder's lock. The system releases it when the process dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=1)  # `status` holds it for an instant
    except Timeout:
        raise LongctxError(f"Another longctx process is using {folder}. Wait for it, or use another folder.") from None
    return held


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def remembered(self) -> dict[str, Any]:
        """The recipe, the overrides and the planned stages. Empty for a new folder."""
        remedy = "Move it away and type the run's first command again; the stages are kept."
        return files.read_record(self.path / RUN, remedy) if (self.path / RUN).exists() else {}

    def started(self) -> list[str]:
        found = [path.parent.name for path in self.path.glob(f"*/{SETTINGS}")]
        return sorted((n for n in found if n in KINDS or n.removeprefix("extend-").isdigit()), key=order)

    def settings(self, stage: str) -> dict[str, Any]:
        return files.read_record(self.path / stage / SETTINGS, "Move it away and type the same command again.")

    def _busy(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except OSError as error:  # a read-only folder has no live run in it
            return isinstance(error, Timeout)

    def stage(self, name: str, running: bool = False) -> StageStatus:
        folder = self.path / name
        state: State = "pending"
        checkpoint = folder / CHECKPOINT if (folder / CHECKPOINT).exists() else None
        verdict = Verdict.read(folder) if checkpoint else None
        if verdict:
            state = "passed" if verdict.passed else "failed"
        elif (folder / SETTINGS).exists():
            state = "running" if running else "interrupted"
        return StageStatus(name, state, checkpoint, verdict)

    def status(self) -> list[StageStatus]:
        if not (remembered := self.remembered()):
            raise LongctxError(f"No run in {self.path}. Start one with: longctx run --run-dir {self.path}")
        names = sorted({*remembered["stages"], *self.started()}, key=order)
        return [self.stage(name, name == remembered["current"] and self._busy()) for name in names]

    def parent_of(self, stage: str) -> StageStatus | None:
        """The last usable stage before this one. For an extension, that is the longest one below its target."""
        if target_of(stage) and stage in self.started():  # it keeps its parent, whatever has passed since
            return self.stage(self.settings(stage)["parent"])
        earlier = [self.stage(name) for name in self.started() if order(name) < order(stage)]
        return next((each for each in reversed(earlier) if each.usable), None)

    def set_aside(self, *paths: Path) -> None:
        """Move what a rewind outdates into `superseded/`, so that nothing is lost."""
        place = next(p for n in itertools.count(1) if not (p := self.path / "superseded" / str(n)).exists())
        for path in filter(Path.exists, paths):
            (place / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(place / path.relative_to(self.path))

    def rewind(self, snapshot: Path) -> None:
        """Make `snapshot` the newest thing in its stage."""
        folder = snapshot.parent.parent
        if later := [name for name in self.started() if self.settings(name)["parent"] == folder.name]:
            raise LongctxError(f"Cannot go back to {snapshot}: {later[0]} was built on {folder.name}. Remove it first.")
        phases = ["train", "search", "gate"] if folder.name == "recover" else ["search", "train", "gate"]
        phase = kind_of(snapshot.name)
        redone = phases[phases.index(phase) :]
        outdated = [path for each in redone for path in snapshot.parent.glob(f"{each}-*")]
        outdated = [path for path in outdated if kind_of(path.name) != phase or path.name > snapshot.name]
        results = [VERDICT, *([CHECKPOINT] if phase != "gate" else []), *([SEARCH] if "search" in redone else [])]
        self.set_aside(*(folder / name for name in results), *outdated)


def run_status(run_dir: str | Path = DEFAULT_RUN_DIR) -> list[StageStatus]:
    """Each stage of a run, in order."""
    return RunFolder(Path(run_dir)).status()


def resolve_checkpoint(source: str | Path) -> str:
    """A run folder means its newest passed stage, and a stage's folder its checkpoint."""
    path = Path(source).expanduser()
    if (path / RUN).exists():
        usable = [(s.verdict.finished, s.checkpoint) for s in run_status(path) if s.verdict and s.usable]
        if not usable:
            raise LongctxError(f"No stage of {path} has passed. Name a stage's checkpoint, or finish the run.")
        return str(max(usable)[1])
    return str(path / CHECKPOINT if (path / SETTINGS).exists() else path if path.exists() else source)
