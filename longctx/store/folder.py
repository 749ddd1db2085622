"""The run folder: what it remembers, and the state of its stages. Nothing here imports torch."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from longctx import files
from longctx.config import tables
from longctx.config.stage import Stage
from longctx.errors import LongctxError
from longctx.store.lineage import SETTINGS, Origin
from longctx.store.locks import is_locked
from longctx.store.verdict import VERDICT, Verdict

DEFAULT_RUN_DIR = "runs/default"
RUN = "run.json"
SEARCH = "search.json"
CHECKPOINT = "checkpoint"
STATE = "state"
SUPERSEDED = "superseded"
BEST_SO_FAR = "best-factors.json"
METRICS = "metrics.jsonl"
MANIFEST = "longctx.json"
COMPARISON = "compare.json"

State = Literal["pending", "running", "interrupted", "passed", "failed", "outdated"]


@dataclass(frozen=True)
class StageStatus:
    name: str
    state: State
    checkpoint: Path | None
    verdict: Verdict | None
    adopted: bool = field(default=False, repr=False)
    """The run starts from a pretrained model."""

    @property
    def label(self) -> str:
        return self.stage.label(pretrains=not self.adopted)

    @property
    def stage(self) -> Stage:
        stage = Stage.named(self.name)
        assert stage is not None
        return stage

    @property
    def finished(self) -> bool:
        return self.state in ("passed", "failed")

    @property
    def usable(self) -> bool:
        """Later stages may build on it."""
        return self.finished and self.verdict is not None and (self.verdict.passed or self.verdict.accepted)


def read_search(folder: Path) -> dict[str, Any] | None:
    remedy = "Move it away and the search is finished again from its snapshots."
    return files.read_record(folder / SEARCH, remedy) if (folder / SEARCH).exists() else None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def of(self, stage: Stage) -> Path:
        return self.path / stage.name

    def remembered(self) -> dict[str, Any]:
        """The recipe, the overrides and the planned stages. Empty for a new folder."""
        remedy = "Move it away and type the run's first command again; the stages are kept."
        return files.read_record(self.path / RUN, remedy) if (self.path / RUN).exists() else {}

    def started(self) -> list[Stage]:
        return sorted(filter(None, (Stage.named(path.parent.name) for path in self.path.glob(f"*/{SETTINGS}"))))

    def origin(self, stage: Stage) -> Origin:
        return Origin.read(self.of(stage))

    def _digest(self, stage: Stage) -> str | None:
        """Of its checkpoint. The verdict still knows it when the weights were removed to save space."""
        if verdict := Verdict.read(self.of(stage)):
            return verdict.checkpoint_digest
        manifest = self.of(stage) / CHECKPOINT / MANIFEST
        return files.digest(files.read_record(manifest)["files"]) if manifest.exists() else None

    def _is_outdated(self, stage: Stage) -> bool:
        """The model that it was made from has changed or failed, or is not the one that it would follow."""
        origin = self.origin(stage)
        parent = Stage.named(origin.parent or "")
        if parent is None:
            return False
        if stage.follows and (newest := self.parent_of(stage)) and newest.stage > parent:
            return True
        if parent not in self.started():  # removed by hand: nothing says that it would come out otherwise
            return False
        if (verdict := Verdict.read(self.of(parent))) and not (verdict.passed or verdict.accepted):
            return True
        return self._digest(parent) != origin.parent_digest or self._is_outdated(parent)

    def status_of(self, stage: Stage, running: bool = False) -> StageStatus:
        folder = self.of(stage)
        checkpoint = folder / CHECKPOINT if (folder / CHECKPOINT).exists() else None
        verdict = Verdict.read(folder) if checkpoint else None
        started = (folder / SETTINGS).exists()
        state: State = "pending"
        if started and self._is_outdated(stage):
            state = "outdated"
        elif verdict:
            state = "passed" if verdict.passed else "failed"
        elif started:
            state = "running" if running else "interrupted"
        return StageStatus(stage.name, state, checkpoint, verdict)

    def status(self) -> list[StageStatus]:
        if not (remembered := self.remembered()):
            raise LongctxError(
                f"No run in {self.path}. Start one with: longctx run --run-dir {files.shell_word(self.path)}"
            )
        stages = sorted({*filter(None, map(Stage.named, remembered["stages"])), *self.started()})
        model = tables.merge(remembered["table"], remembered["overrides"]).get("model", {})
        adopted = bool(model.get("source")) and not model.get("continue_pretraining")
        found = (self.status_of(each, each.name == remembered["current"] and is_locked(self.path)) for each in stages)
        return [replace(each, adopted=adopted) for each in found]

    def parent_of(self, stage: Stage) -> StageStatus | None:
        """The last usable stage before this one. For an extension, that is the longest one below its target."""
        if stage.target and stage in self.started():  # it keeps its parent, whatever has passed since
            kept = Stage.named(self.origin(stage).parent or "")
            if kept and (status := self.status_of(kept)).usable:
                return status
        earlier = (self.status_of(each) for each in reversed(self.started()) if each < stage)
        return next((each for each in earlier if each.usable), None)

    def command_for(self, stage: Stage) -> str:
        """The words after `longctx` that take up a stage. `run` would skip one that only `run-stage` asked for."""
        if stage.name in self.remembered()["stages"]:
            return "run"
        return f"run-stage {stage.kind}" + f" --target {stage.target}" * bool(stage.target)

    def set_aside(self, paths: Sequence[Path], copies: Sequence[Path] = ()) -> None:
        """Move what is outdated into `superseded/`, so that nothing is lost."""
        place = next(p for n in itertools.count(1) if not (p := self.path / SUPERSEDED / str(n)).exists())
        for path in filter(Path.exists, [*copies, *paths]):
            kept = place / path.relative_to(self.path)
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept) if path in copies else path.rename(kept)

    def reopen(self, stage: Stage, phase: str, keep_until: Path | None = None) -> None:
        """Set aside a phase and those after it. Its snapshots up to `keep_until` stay."""
        folder, redone = self.of(stage), stage.phases[stage.phases.index(phase) :]
        # Results go first, so that a kill among these moves leaves none that its snapshots would not give.
        results = [VERDICT, *[CHECKPOINT] * (phase != "gate"), *[SEARCH, BEST_SO_FAR] * ("search" in redone)]
        later = [path for each in redone[1:] for path in (folder / STATE).glob(f"{each}-*")]
        own = [path for path in (folder / STATE).glob(f"{phase}-*") if not keep_until or path.name > keep_until.name]
        self.set_aside([*(folder / name for name in results), *later, *own], [folder / SETTINGS, folder / METRICS])


def run_status(run_dir: str | Path = DEFAULT_RUN_DIR) -> list[StageStatus]:
    """Each stage of a run, in order."""
    return RunFolder(files.user_path(run_dir)).status()
