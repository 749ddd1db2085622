"""Run stages in order, each from where it stopped."""

import functools
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace

from longctx import files, stages
from longctx.config import tables
from longctx.config.stage import PRETRAIN, RECOVER, Stage, stages_of
from longctx.data import survey
from longctx.data.corpus import Corpus
from longctx.data.splits import Splits
from longctx.errors import GateFailed, LongctxError
from longctx.phases.base import Base, check_extension
from longctx.phases.context import StageContext
from longctx.runner import budget, changes, planning, proving, session
from longctx.runner.request import Request
from longctx.runtime import console, devices, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import CHECKPOINT, RUN, STATE, RunFolder
from longctx.store.lineage import Origin
from longctx.store.snapshots import damage, phase_of


def choose_stage(text: str, known: Sequence[Stage], flag: str) -> Stage:
    stage = Stage.typed(text, flag)
    if stage is None or stage not in known:
        raise LongctxError(f"{flag}: no stage {text!r}. The stages are {', '.join(map(str, known))}.")
    return stage


class Job:
    def __init__(self, folder: RunFolder, request: Request) -> None:
        self.folder = folder
        self.started = time.monotonic()
        self.budgeted: float | None = folder.remembered().get("budgeted")
        """The minutes that the stored plan was made for."""
        self._text_record = folder.remembered().get("text")
        if request.recipe.runtime.precision == "fastest":
            request = request.with_override({"runtime.precision": devices.precision(request.recipe.runtime)})
        self.request = request = request.as_begun(folder.origin(stage).settings for stage in folder.started())
        for stage in folder.started():
            changes.refuse_another_model(folder.origin(stage), stage, request.recipe, folder.path)
        session.prepare_process(request.recipe)
        self._open_base()
        self.stages = stages_of(request.recipe, self.base.window)

    def _open_base(self) -> None:
        recipe, first = self.request.recipe, self.folder.of(PRETRAIN) / CHECKPOINT
        if first.exists():
            self.base = Base.pretrained(recipe, Checkpoint.open(first))
        elif source := self.request.model_source():
            self.base = Base.adopt(recipe, source)
        else:
            self.base = Base.new(recipe)
        self._splits = functools.cache(lambda: Splits(recipe.data, self.base.tokenizer))

    def _context(self, stage: Stage) -> StageContext:
        return StageContext(stage, self.folder.of(stage), self.request.recipe, self._splits())

    def _texts(self, stage: Stage) -> list[Corpus]:
        return stages.code_of(stage).texts(self._context(stage))

    def _remember(self, current: Stage | None) -> None:
        record = self.request.to_record() | {"budgeted": self.budgeted, "current": current and current.name}
        record["text"] = self._text_record
        record["stages"] = [stage.name for stage in self.stages]
        processes.on_main(lambda: files.write_record(self.folder.path / RUN, record))

    def rewind(self, name: str) -> None:
        """Make the snapshot that `--resume-from` names the newest thing in its stage."""
        folder = self.folder
        kept = {
            path: stage
            for stage in folder.started()
            for phase in stage.phases
            for path in sorted((folder.of(stage) / STATE).glob(f"{phase}-[0-9]*"))
        }
        meant = (files.user_path(name).resolve(), (folder.path / name).resolve())
        found = [path for path in kept if path.resolve() in meant] or [path for path in kept if path.name == name]
        if not found:
            listing = ", ".join(map(str, list(kept)[-12:])) or "none"
            raise LongctxError(f"--resume-from: no snapshot {name} in {folder.path}. It has: {listing}.")
        snapshot, stage = found[-1], kept[found[-1]]
        if problem := processes.on_main(lambda: damage(snapshot)):
            raise LongctxError(problem)
        if later := [each for each in folder.started() if folder.origin(each).parent == stage.name]:
            raise LongctxError(f"Cannot go back to {snapshot}: {later[0]} was built on {stage}. Remove it first.")
        processes.on_main(lambda: folder.reopen(stage, phase_of(snapshot), keep_until=snapshot))
        self._open_base()

    def _changed(self) -> dict[Stage, Origin]:
        """The new origin of each started stage whose settings differ. Unfinished ones have their text checked too."""
        found, recipe = {}, self.request.recipe
        for stage in self.folder.started():
            stored = self.folder.origin(stage)
            unfinished = self.folder.status_of(stage).state == "interrupted"
            if unfinished or stored.changes(stage.inputs(recipe)):
                texts = functools.partial(self._texts, stage)
                found[stage] = changes.updated(stored, stage, recipe, texts, self.folder.of(stage))
        return found

    def _outdated_phase(self, stage: Stage, changed: dict[Stage, Origin]) -> str | None:
        return self.folder.origin(stage).first_outdated(stage, changed[stage]) if stage in changed else None

    def _apply(self, stage: Stage, now: Origin) -> None:
        stored = self.folder.origin(stage)
        if phase := stored.first_outdated(stage, now):
            console.say(
                f"{stage} has other settings: {changes.listed(list(stored.changes(now.settings).values()))}. "
                f"It is done again from its {phase} phase on, and what that outdates moves to superseded/."
            )
            self.folder.reopen(stage, phase)
        if now != stored:
            now.write(self.folder.of(stage), stage)

    def _pending(self, chosen: Sequence[Stage], changed: dict[Stage, Origin]) -> list[Stage]:
        pending: list[Stage] = []
        new_weights = False
        for stage in chosen:
            phase = self._outdated_phase(stage, changed)
            status = self.folder.status_of(stage)
            if new_weights or phase or not status.finished:
                pending.append(stage)
                new_weights = new_weights or not status.checkpoint or phase not in (None, "gate")
        return pending

    def _check(self, pending: Sequence[Stage], window: int) -> None:
        """Prepare the text and try every setting, so that bad input is refused before any training."""
        for stage in pending:
            if stage.target:
                check_extension(self.base.config, self.base.window, stage.target)
        if RECOVER in pending and window == self.base.original_window:
            raise LongctxError("There is nothing to recover yet. Extend first: longctx run-stage extend --target N")
        recipe, fixed = self.request.recipe, tables.flatten(self.request.overrides)
        self.plan = planning.estimate(recipe, self.base.config, pending, window, fixed=fixed)
        planning.refuse_hopeless(self.plan)
        if not recipe.runtime.ignore_plan:
            # What a stage has already written needs no more room.
            held = sum(files.size(self.folder.of(stage)) for stage in pending if self.folder.of(stage).exists())
            planning.refuse_unfit(
                replace(self.plan, disk_gib=self.plan.disk_gib - held / devices.GIB), self.folder.path
            )
        self.request = self.request.with_override(self.plan.chosen)
        self.base = replace(self.base, recipe=self.request.recipe)
        self.base, self.request = proving.prove(self.base, self.request, pending)
        for stage in pending:
            stages.code_of(stage).check(self._context(stage), self.base, stage.target or window)
        self._describe_text(pending)
        console.say(self.plan.describe())

    def _describe_text(self, pending: Sequence[Stage]) -> None:
        if any(self._texts(stage) for stage in pending):
            record = survey.listing(self._splits())
            console.say("\n".join(survey.lines(record)))
            self._text_record = record

    def _divide_budget(self) -> None:
        minutes = self.request.recipe.minutes
        if minutes is None or minutes == self.budgeted:
            return
        self.request = self.request.with_plan({})  # an earlier plan must not cap this one
        contexts = [self._context(stage) for stage in self.stages]
        self.request = self.request.with_plan(budget.divide(contexts, self.base, self.request.overrides, self.started))
        self.budgeted = minutes

    def _execute(self, stage: Stage, is_last: bool) -> None:
        folder = self.folder
        status = processes.on_main(lambda: folder.status_of(stage))
        if status.finished:
            return
        above = processes.on_main(lambda: folder.parent_of(stage))
        parent = Checkpoint.open(above.checkpoint) if above and above.checkpoint else None
        if status.state == "outdated":
            console.say(f"{stage} was made from an earlier model, so it moves to superseded/ and is done again.")
            processes.on_main(lambda: folder.set_aside([folder.of(stage)]))
        self._remember(stage)
        if status.state in ("pending", "outdated"):
            digest = parent.digest if parent else None
            new = changes.new_origin(
                stage, self.request.recipe, above.stage if above else None, digest, self._texts(stage)
            )
            processes.on_main(lambda: new.write(folder.of(stage), stage))
        with (
            session.logged(self._context(stage), folder.origin(stage).tracker_id) as ctx,
            planning.advising(self.plan),
        ):
            verdict = stages.code_of(stage).run(ctx, self.base if parent is None else parent)
            if is_last and verdict.passed and ctx.recipe.logging.upload_checkpoint:
                ctx.metrics.upload(ctx.folder / CHECKPOINT, stage.name)

    def _conclude(self, stage: Stage, accept: bool) -> None:
        verdict = self.folder.status_of(stage).verdict
        assert verdict is not None
        reasons = "; ".join(verdict.failures)
        if verdict.passed:
            warning = f" Warning: {reasons}." if reasons else ""
            console.say(f"{stage} {verdict.outcome}: {verdict.summary()}.{warning}")
        elif accept or verdict.accepted:
            processes.on_main(lambda: replace(verdict, accepted=True).write(self.folder.of(stage)))
            console.say(f"{stage} failed its gate ({reasons}), and goes on because that was accepted.")
        else:
            command = f"longctx run --run-dir {shlex.quote(str(self.folder.path))}"
            raise GateFailed(
                f"{stage} failed its gate: {reasons}. {' '.join(verdict.notes)} Its checkpoint is kept. "
                f"To train it for longer: {command} --set {stage.kind}.train.steps=N. "
                f"To go on anyway: {command} --accept-failed-gate {stage}"
            )

    def go(self, chosen: Sequence[Stage], accept: Sequence[str]) -> None:
        started = self.folder.started()
        known = sorted({*self.stages, *chosen, *started})
        accepted = {choose_stage(text, known, "--accept-failed-gate") for text in accept}
        for stage in sorted(accepted - set(chosen)):
            if self.folder.status_of(stage).verdict:
                self._conclude(stage, accept=True)
        planning.refuse_stray_targets(self.request, known)
        usable = [stage for stage in started if self.folder.status_of(stage).usable]
        window = max(self.base.window, *(stage.target for stage in [*chosen, *usable]))
        changed = self._changed()
        # An earlier stage that a setting has outdated is redone first, or these would build on a stale model.
        chosen = sorted({*chosen, *(s for s in changed if s < chosen[-1] and self._outdated_phase(s, changed))})
        if pending := self._pending(chosen, changed):
            self._check(pending, window)
            changed = self._changed()  # the check may have fitted the settings to the model and the device
        planned = filter(None, map(Stage.named, self.folder.remembered().get("stages", ())))
        if {stage.target for stage in planned} != {stage.target for stage in self.stages}:
            self.budgeted = None  # that plan was for other lengths
        if self.request.recipe.minutes != self.budgeted:
            self._divide_budget()
            changed = self._changed()
            if not pending and (pending := self._pending(chosen, changed)):
                self._check(pending, window)
        self._remember(None)
        for stage, origin in changed.items():
            processes.on_main(functools.partial(self._apply, stage, origin))
        if self.base.adopted and PRETRAIN in changed:  # its checkpoint may just have been set aside
            self._open_base()
        for stage in chosen:
            self._execute(stage, stage == chosen[-1])
            self._conclude(stage, stage in accepted)
