"""`longctx run` and `longctx run-stage`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import recipes
from longctx.config.recipes import Data, Overrides
from longctx.config.stage import KINDS, PRETRAIN, Stage
from longctx.errors import LongctxError
from longctx.phases.base import check_extension
from longctx.runner import session
from longctx.runner.job import Job, choose_stage
from longctx.runner.request import Request
from longctx.runtime import console, processes
from longctx.store.folder import DEFAULT_RUN_DIR, RunFolder, StageStatus

Source = str | Path | None


def _run(
    choose: Callable[[Job], list[Stage]],
    build: Callable[[dict[str, Any]], Request],
    run_dir: str | Path,
    resume_from: Source,
    accept: Sequence[str],
) -> list[StageStatus]:
    folder = RunFolder(files.user_path(run_dir))
    with session.holding(folder.path):
        job = Job(folder, build(folder.remembered()))
        if resume_from:
            job.rewind(str(resume_from))
        job.go(choose(job), [accept] if isinstance(accept, str) else accept)
    return processes.on_main(folder.status)


def run(
    recipe: Source = None,
    *,
    model: Source = None,
    data: Data = None,
    run_dir: str | Path = DEFAULT_RUN_DIR,
    overrides: Overrides = (),
    until: str | None = None,
    resume_from: Source = None,
    accept_failed_gate: Sequence[str] = (),
    target: int | str | None = None,
    minutes: float | None = None,
    base_window: int | str | None = None,
    portable: bool = False,
) -> list[StageStatus]:
    """Run every stage of a recipe, continuing where the folder stopped. Raises `GateFailed` at a failed gate.

    `target` replaces the recipe's lengths, and `minutes` is a budget for the whole run. Either makes `distil` the
    recipe for a `model`.
    """
    flags: dict[str, Any] = {} if target is None else {"extend.targets": [recipes.target(target, "--target")]}
    flags |= {} if minutes is None else {"minutes": minutes}

    def choose(job: Job) -> list[Stage]:
        last = choose_stage(until, job.stages, "--until") if until else job.stages[-1]
        return job.stages[: job.stages.index(last) + 1]

    def build(remembered: dict[str, Any]) -> Request:
        typed = recipes.apply_overrides(
            recipes.apply_overrides({}, overrides), flags | recipes.model_flags(base_window, portable)
        )
        request = Request.build(recipe, model, data, typed, remembered, "distil" if flags else "adopt")
        if request.name == "adopt" and not (recipe or remembered):
            console.say("Using the adopt recipe. For a model that recalls more and drifts less, give --target: distil.")
        return request

    return _run(choose, build, run_dir, resume_from, accept_failed_gate)


def _needed_before(job: Job, stage: Stage) -> list[Stage]:
    folder = job.folder
    earlier, parent = [each for each in job.stages if each < stage], folder.parent_of(stage)
    if stage.target and folder.status_of(stage).finished:
        return []
    if stage.follows and parent and parent.stage != PRETRAIN:  # it follows any extension
        return [each for each in earlier if folder.status_of(each).state in ("failed", "outdated")]
    return earlier


def run_stage(
    stage: str,
    *,
    target: int | str | None = None,
    finetune: bool = True,
    recipe: Source = None,
    model: Source = None,
    data: Data = None,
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
    wanted = Stage(stage) if target is None else Stage.extension(target)

    def choose(job: Job) -> list[Stage]:
        if wanted.target:
            check_extension(job.base.config, job.base.window, wanted.target)
            console.say(f"Target: {wanted.target:,} tokens")
        earlier = _needed_before(job, wanted)
        if missing := [each.name for each in earlier if not job.folder.status_of(each).finished]:
            console.say(f"{wanted} comes after {', '.join(missing)}, which will run first.")
        return [*earlier, wanted]

    def build(remembered: dict[str, Any]) -> Request:
        skip = {} if finetune else {f"extend.at.{wanted.target}.finetune": False}
        typed = recipes.apply_overrides(recipes.apply_overrides({}, overrides), skip)
        return Request.build(recipe, model, data, typed, remembered)

    return _run(choose, build, run_dir, resume_from, accept_failed_gate)
