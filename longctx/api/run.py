"""`longctx run` and `longctx run-stage`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from longctx import files
from longctx.config import recipes, tables
from longctx.config.recipes import Data, Overrides, Targets
from longctx.config.stage import KINDS, PRETRAIN, Stage
from longctx.config.tables import Table
from longctx.data.questions import read_questions
from longctx.errors import LongctxError, Unsuited
from longctx.phases.base import check_extension
from longctx.runner import session
from longctx.runner.choosing import with_recipe
from longctx.runner.job import Job, choose_stage
from longctx.runner.request import Request
from longctx.runtime import console, processes
from longctx.store.folder import DEFAULT_RUN_DIR, RunFolder, StageStatus

Source = str | Path | None


def _with_questions(request: Request, questions: Source) -> Request:
    """They join the gate of the run's last stage."""
    if questions is None:
        return request
    found, recipe = read_questions(questions), request.recipe
    last = "finetune" if recipe.finetune.wanted else "recover" if recipe.recover.wanted else "extend"
    keys = {"enabled": True, "file": str(found.path.resolve()), "digest": found.digest}
    return request.with_override({f"{last}.gate.questions": keys})


def _run(
    go: Callable[[Job], None],
    build: Callable[[Table, str | None], Request],
    run_dir: str | Path,
    resume_from: Source,
    is_open: bool,
    aimed: bool,
    budgeted: bool,
) -> list[StageStatus]:
    folder = RunFolder(files.user_path(run_dir))

    def attempt(usual: str | None) -> None:
        job = Job(folder, build(folder.remembered(), usual))
        if resume_from:
            job.rewind(str(resume_from))
        go(job)

    with session.holding(folder.path):
        with_recipe(attempt, is_open and not folder.remembered(), aimed, budgeted)
    return processes.on_main(folder.status)


def _listed(accept: Sequence[str]) -> Sequence[str]:
    return [accept] if isinstance(accept, str) else accept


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
    target: Targets = None,
    minutes: float | None = None,
    base_window: int | str | None = None,
    portable: bool = False,
    questions: Source = None,
) -> list[StageStatus]:
    """Run every stage of a recipe, continuing where the folder stopped. Raises `GateFailed` at a failed gate.

    `target`, one length or several, replaces the recipe's. `minutes` is a budget for the whole run. Either makes
    `distil` the recipe for a `model`. The file of `questions` becomes one more gate of the last stage.
    """
    aims = recipes.aim_flags(target, minutes)
    typed = recipes.apply_overrides(
        recipes.apply_overrides({}, overrides), aims | recipes.model_flags(base_window, portable)
    )

    def go(job: Job) -> None:
        last = choose_stage(until, job.stages, "--until") if until else job.stages[-1]
        job.go(job.stages[: job.stages.index(last) + 1], _listed(accept_failed_gate), job.stages)

    def build(remembered: Table, usual: str | None) -> Request:
        return _with_questions(Request.build(recipe, model, data, typed, remembered, usual), questions)

    return _run(go, build, run_dir, resume_from, bool(model and not recipe), bool(aims), "minutes" in typed)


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
    minutes: float | None = None,
) -> list[StageStatus]:
    """Run `pretrain`, `extend`, `recover` or `finetune`, after the stages that it needs, within any `minutes`."""
    if stage not in KINDS:
        raise LongctxError(f"No stage {stage!r}. The stages are {', '.join(KINDS)}.")
    if (stage == "extend") != (target is not None) or (stage != "extend" and not finetune):
        raise LongctxError("extend needs --target, and no other stage takes --target or --no-finetune.")
    wanted = Stage(stage) if target is None else Stage.extension(target)
    flags = recipes.aim_flags(None, minutes) | ({} if finetune else {f"extend.at.{wanted.target}.finetune": False})
    typed = recipes.apply_overrides(recipes.apply_overrides({}, overrides), flags)

    def go(job: Job) -> None:
        if wanted.target:
            check_extension(job.base.config, job.base.window, wanted.target)
            console.say(f"Target: {wanted.target:,} tokens")
        earlier = _needed_before(job, wanted)
        pretrains = job.request.recipe.model.pretrains
        if missing := [each.label(pretrains) for each in earlier if not job.folder.status_of(each).finished]:
            console.say(f"{wanted} comes after {', '.join(missing)}, which will run first.")
        job.go([*earlier, wanted], _listed(accept_failed_gate))

    def build(remembered: Table, usual: str | None) -> Request:
        if usual == "distil" and not finetune:
            raise Unsuited("--no-finetune leaves it nothing to train")
        # As in `run`, the target that chose the recipe replaces the recipe's own.
        aim = recipes.apply_overrides({}, recipes.aim_flags(target, None) if usual and target and finetune else {})
        return Request.build(recipe, model, data, tables.merge(aim, typed), remembered, usual)

    aimed = target is not None or minutes is not None
    return _run(go, build, run_dir, resume_from, bool(model and not recipe), aimed, "minutes" in typed)
