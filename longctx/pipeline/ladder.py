"""Run stages in order, each from where it stopped."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from longctx import files
from longctx.config import recipes
from longctx.config.recipes import Overrides
from longctx.data.corpus import Corpus
from longctx.data.splits import Splits
from longctx.errors import GateFailed, LongctxError
from longctx.pipeline import extend, finetune, planning, pretrain, recover, session
from longctx.pipeline.base import Base, check_extension
from longctx.pipeline.folder import (
    CHECKPOINT,
    DEFAULT_RUN_DIR,
    KINDS,
    RUN,
    STATE,
    RunFolder,
    StageStatus,
    kind_of,
    order,
    target_of,
)
from longctx.pipeline.request import Request, ladder, refuse_changes, stage_settings
from longctx.pipeline.stage import Stage
from longctx.runtime import console, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.snapshots import damage

Source = str | Path | None
_FOLLOWERS = ("recover", "finetune")


def _stage_name(text: str, known: Sequence[str], flag: str) -> str:
    name = f"extend-{recipes.length(text.partition('-')[2], flag)}" if text.startswith("extend-") else text
    if name not in known:
        raise LongctxError(f"{flag}: no stage {text!r}. The stages are {', '.join(known)}.")
    return name


class _Run:
    def __init__(self, folder: RunFolder, request: Request) -> None:
        self.folder, self.request, self.recipe = folder, request, request.recipe
        for name in folder.started():
            refuse_changes(folder.settings(name)["settings"], stage_settings(self.recipe, name), folder.path / name)
        session.prepare_process(self.recipe)
        first = folder.path / "pretrain" / CHECKPOINT
        if first.exists():
            self.base = Base.pretrained(self.recipe, Checkpoint.open(first))
        else:
            self.base = Base.adopt(self.recipe, source) if (source := request.model_source()) else Base.new(self.recipe)
        self.stages = ladder(self.recipe, self.base.window)

    def remember(self, current: str | None) -> None:
        record = self.request.to_record() | {"stages": self.stages, "current": current}
        processes.on_main(lambda: files.write_record(self.folder.path / RUN, record))

    def rewind(self, name: str) -> None:
        state = [path for path in self.folder.path.glob(f"*/{STATE}/[sgt]*-[0-9]*") if path.is_dir()]
        found = [p for p in state if p.resolve() in (Path(name).resolve(), (self.folder.path / name).resolve())]
        found = found or sorted((p for p in state if p.name == name), key=lambda p: order(p.parts[-3]))[-1:]
        if not found:
            kept = ", ".join(str(path) for path in sorted(state)[-12:]) or "none"
            raise LongctxError(f"--resume-from: no snapshot {name} in {self.folder.path}. It has: {kept}.")
        if problem := damage(found[0]):
            raise LongctxError(problem)
        self.folder.rewind(found[0])

    def _is_outdated(self, name: str) -> bool:
        """Recovery and chat tuning belong to the model they were made from. A longer extension outdates them."""
        if name not in _FOLLOWERS or name not in self.folder.started():
            return False
        parent = self.folder.parent_of(name)
        stored = self.folder.settings(name)["parent_digest"]
        return not (parent and parent.verdict and parent.verdict.checkpoint_digest == stored)

    def _is_done(self, name: str) -> bool:
        return self.folder.stage(name).verdict is not None and not self._is_outdated(name)

    def check(self, names: Sequence[str]) -> Splits | None:
        """Prepare the text and try every setting, so that bad input is refused before any training."""
        pending: list[str] = []
        for name in names:
            if (pending and name in _FOLLOWERS) or not self._is_done(name):
                pending.append(name)
        if not pending:
            return None
        for target in filter(None, map(target_of, pending)):
            check_extension(self.base.config, self.base.window, target)
        splits = Splits(self.recipe.data, self.base.tokenizer)
        usable = [name for name in self.folder.started() if self.folder.stage(name).usable]
        window = max(self.base.window, *map(target_of, [*names, *usable]))
        if "recover" in pending and window == self.base.original_window:
            raise LongctxError("There is nothing to recover yet. Extend first: longctx run-stage extend --target N")
        for name in pending:
            stage = Stage(name, self.folder.path / name, self.recipe, splits)
            if name in _FOLLOWERS:
                (recover if name == "recover" else finetune).check(stage, self.base, window)
            else:
                (pretrain if name == "pretrain" else extend).check(stage, self.base)
        self.plan = planning.estimate(self.recipe, self.base.config, pending, window)
        console.say(self.plan.describe())
        return splits

    def _texts(self, stage: Stage) -> list[Corpus]:
        """The text that a stage's result depends on."""
        if stage.name == "pretrain" and self.recipe.model.source and not self.recipe.model.continue_pretraining:
            return []
        target, texts = target_of(stage.name), [stage.splits.validation, stage.splits.test]
        if not target or recipes.extension_at(self.recipe, target).finetune:
            texts.append(stage.splits.train)
        return [*texts, finetune.conversations(stage).train] if stage.name == "finetune" else texts

    def execute(self, name: str, splits: Splits, is_last: bool) -> None:
        if processes.on_main(lambda: self._is_done(name)):
            return
        if processes.on_main(lambda: self._is_outdated(name)):
            console.say(f"{name} was made from an earlier model, so it moves to superseded/ and is done again.")
            processes.on_main(lambda: self.folder.set_aside(self.folder.path / name))
        above = self.folder.parent_of(name)
        parent = Checkpoint.open(above.checkpoint) if above and above.checkpoint else None
        stage = Stage(name, self.folder.path / name, self.recipe, splits)
        self.remember(name)
        origin = (above.name, parent.digest) if above and parent else (None, None)
        with session.opened(stage, origin[0], origin[1], self._texts(stage)), planning.advising(self.plan):
            if parent is None:
                verdict = pretrain.run(stage, self.base)
            else:
                verdict = {"extend": extend, "recover": recover, "finetune": finetune}[kind_of(name)].run(stage, parent)
            if is_last and verdict.passed and self.recipe.logging.upload_checkpoint:
                stage.metrics.upload(stage.folder / CHECKPOINT, name)

    def conclude(self, name: str, accept: bool) -> None:
        verdict = self.folder.stage(name).verdict
        assert verdict is not None
        reasons = "; ".join(verdict.failures)
        if verdict.passed:
            warning = f" Warning: {reasons}." if reasons else ""
            console.say(f"{name} {verdict.outcome}: {verdict.summary()}.{warning}")
        elif accept or verdict.accepted:
            processes.on_main(lambda: replace(verdict, accepted=True).write(self.folder.path / name))
            console.say(f"{name} failed its gate ({reasons}), and goes on because that was accepted.")
        else:
            raise GateFailed(
                f"{name} failed its gate: {reasons}. {' '.join(verdict.notes)} Its checkpoint is kept. "
                f"To go on anyway: longctx run --run-dir {shlex.quote(str(self.folder.path))} "
                f"--accept-failed-gate {name}"
            )

    def go(self, names: Sequence[str], accept: Sequence[str]) -> None:
        known = sorted({*self.stages, *names, *self.folder.started()}, key=order)
        accepted = {_stage_name(text, known, "--accept-failed-gate") for text in accept}
        for name in sorted(accepted - set(names), key=order):
            if self.folder.stage(name).verdict:
                self.conclude(name, accept=True)
        splits = self.check(names)
        self.remember(None)
        for name in names:
            if splits is not None:
                self.execute(name, splits, name == names[-1])
            self.conclude(name, name in accepted)


def _run(
    choose: Callable[[_Run], list[str]],
    build: Callable[[dict], Request],
    run_dir: str | Path,
    resume_from: Source,
    accept: Sequence[str],
) -> list[StageStatus]:
    folder = RunFolder(Path(run_dir))
    with session.holding(folder.path):
        job = _Run(folder, build(folder.remembered()))
        names = choose(job)
        if resume_from:
            processes.on_main(lambda: job.rewind(str(resume_from)))
        job.go(names, [accept] if isinstance(accept, str) else accept)
    return processes.on_main(folder.status)


def run(
    recipe: Source = None,
    *,
    model: Source = None,
    data: Source = None,
    run_dir: str | Path = DEFAULT_RUN_DIR,
    overrides: Overrides = (),
    until: str | None = None,
    resume_from: Source = None,
    accept_failed_gate: Sequence[str] = (),
) -> list[StageStatus]:
    """Run every stage of a recipe, continuing where the folder stopped. Raises `GateFailed` at a failed gate."""

    def choose(job: _Run) -> list[str]:
        last = _stage_name(until, job.stages, "--until") if until else job.stages[-1]
        return job.stages[: job.stages.index(last) + 1]

    def build(remembered: dict) -> Request:
        return Request.build(recipe, model, data, overrides, remembered)

    return _run(choose, build, run_dir, resume_from, accept_failed_gate)


def run_stage(
    stage: str,
    *,
    target: int | str | None = None,
    finetune: bool = True,
    recipe: Source = None,
    model: Source = None,
    data: Source = None,
    run_dir: str | Path = DEFAULT_RUN_DIR,
    overrides: Overrides = (),
    resume_from: Source = None,
    accept_failed_gate: Sequence[str] = (),
) -> list[StageStatus]:
    """Run `pretrain`, `extend`, `recover` or `finetune`, after any earlier stages that it needs."""
    if stage not in KINDS:
        raise LongctxError(f"No stage {stage!r}. The stages are {', '.join(KINDS)}.")
    if (stage == "extend") != (target is not None) or (stage != "extend" and not finetune):
        raise LongctxError("extend needs --target, and no other stage takes --target or --no-finetune.")
    name = f"extend-{recipes.length(target, '--target')}" if stage == "extend" else stage

    def choose(job: _Run) -> list[str]:
        if target is not None:
            check_extension(job.base.config, job.base.window, target_of(name))
            console.say(f"Target: {target_of(name):,} tokens")
        earlier, parent = [each for each in job.stages if order(each) < order(name)], job.folder.parent_of(name)
        if job.folder.stage(name).verdict and stage == "extend":
            earlier = []
        elif stage != "extend" and parent and parent.name != "pretrain":  # these two follow any extension
            earlier = [each for each in earlier if job.folder.stage(each).state == "failed"]
        if missing := [each for each in earlier if not job.folder.stage(each).verdict]:
            console.say(f"{name} comes after {', '.join(missing)}, which will run first.")
        return [*earlier, name]

    def build(remembered: dict) -> Request:
        request = Request.build(recipe, model, data, overrides, remembered)
        skip = {} if finetune else {f"extend.at.{target_of(name)}.finetune": False}
        return Request.build(overrides=skip, remembered=request.to_record())

    return _run(choose, build, run_dir, resume_from, accept_failed_gate)
