"""Accelerate state, saved atomically and verified before it is trusted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator

from longctx import files
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import Interrupted, LongctxError, first_line
from longctx.runtime import console, processes, signals

MANIFEST = "manifest.json"


@dataclass
class Progress:
    """The only custom Accelerate state: how far a phase has come, and its results so far."""

    step: int = 0
    state: dict[str, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return vars(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.step, self.state = saved["step"], saved["state"]


def snapshots_in(folder: Path, phase: str) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f"{phase}-[0-9]*"))


def phase_of(snapshot: Path) -> str:
    return snapshot.name.partition("-")[0]


def damage(snapshot: Path) -> str | None:
    """`load_state` swallows some corruption, so every file is checked against the manifest first."""
    try:
        broken = files.damaged_files(snapshot, files.read_record(snapshot / MANIFEST)["files"])
    except (LongctxError, KeyError) as error:
        if "newer longctx" in str(error):
            raise
        broken = [MANIFEST]
    return f"Snapshot {snapshot} is damaged ({', '.join(broken)})." if broken else None


class Snapshots:
    """One phase's snapshots in a stage's `state/` folder. With no folder nothing is kept."""

    def __init__(self, folder: Path | None, phase: str, accelerator: Accelerator, settings: RuntimeSettings) -> None:
        self.folder, self.phase, self.accelerator, self.settings = folder, phase, accelerator, settings
        self.progress = Progress()
        self.protected: int | None = None
        """A step whose snapshot is never pruned: the best so far."""
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._signals: list[int] = []
        accelerator.register_for_checkpointing(self.progress)

    def path(self, step: int) -> Path:
        assert self.folder is not None
        return self.folder / f"{self.phase}-{step:08d}"

    def _newest_whole(self) -> Path | None:
        for snapshot in reversed(snapshots_in(self.folder, self.phase) if self.folder else []):
            if not (problem := damage(snapshot)):
                return snapshot
            console.say(f"{problem} Going back to the one before it, or to the start.")
            aside = snapshot.with_name(f"damaged-{snapshot.name}")
            files.remove(aside)
            snapshot.rename(aside)
        return None

    def load(self, step: int) -> None:
        if problem := processes.on_main(lambda: damage(self.path(step))):
            raise LongctxError(f"{problem} Start from an earlier one with --resume-from.")
        self.accelerator.load_state(str(self.path(step)))

    @contextmanager
    def resumed(self) -> Iterator[Self]:
        """Load the newest whole snapshot, and hold signals until the next `safe_point`."""
        if newest := processes.on_main(self._newest_whole):
            console.say(f"Resuming from {newest}")
            self.accelerator.load_state(str(newest))
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        with signals.deferred() as self._signals:
            yield self

    def safe_point(self, force: bool = False) -> None:
        """Save if it is time to, and stop if any process was told to."""
        every = self.settings.save_every_steps
        due = time.monotonic() - self._saved_at >= self.settings.save_every_seconds
        due = due or force or bool(every and self.progress.step // every > self._saved_step // every)
        votes = processes.gather((due, max(self._signals, default=0)))
        signal_number = max(number for _, number in votes)
        if signal_number or any(due for due, _ in votes):
            self.save()
        if signal_number:
            raise Interrupted(signal_number)

    def save(self) -> None:
        if self.folder is None or self.progress.step == self._saved_step:
            return
        path = self.path(self.progress.step)
        partial = files.partial_path(self.folder / self.phase)
        processes.on_main(lambda: files.remove(partial))
        try:
            # Not safetensors, which drops one of a pair of tied weights.
            self.accelerator.save_state(str(partial), safe_serialization=False)
            self.accelerator.wait_for_everyone()
            processes.on_main(lambda: self._publish(partial, path))
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
            files.remove(partial)
            raise LongctxError(
                f"Cannot save {path}: {first_line(error)}. If the disk is full, free some space and type the "
                "same command again; the earlier snapshots are intact."
            ) from error
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _publish(self, partial: Path, path: Path) -> None:
        files.write_record(partial / MANIFEST, {"step": self.progress.step, "files": files.inventory(partial)})
        files.publish(partial, path)
        for old in snapshots_in(path.parent, self.phase)[: -self.settings.keep_snapshots]:
            if self.protected is None or old != self.path(self.protected):
                files.remove(old.rename(partial))  # renamed first, so that a kill leaves no half snapshot
