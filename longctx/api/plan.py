"""`longctx plan`."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from longctx.config import recipes, tables
from longctx.config.recipes import Data, Overrides, Targets
from longctx.config.stage import Stage, stages_of
from longctx.data import survey
from longctx.data.sources import open_sources
from longctx.data.splits import Splits
from longctx.errors import LongctxError, Unsuited
from longctx.export.engines import outlook
from longctx.model import build, surgery
from longctx.model.spec import ModelSpec, geometry_of
from longctx.phases import distilling
from longctx.phases.base import Base, check_extension
from longctx.phases.context import StageContext
from longctx.plan import budget
from longctx.plan.costs import Costs
from longctx.plan.estimate import Plan, assumed_pace, estimate
from longctx.plan.memory import Hardware
from longctx.rope.geometry import window_of
from longctx.rope.portable import portable_start
from longctx.runner import plans, session
from longctx.runner.choosing import with_recipe
from longctx.runner.request import Request
from longctx.runtime import devices
from longctx.runtime.devices import GIB
from longctx.stages import code_of
from longctx.store.checkpoint import Checkpoint


def _text_notes(request: Request, source: str | None, windows: Mapping[Stage, int]) -> list[str]:
    """Prepare the text and try the stages on it, as `run` does. A bare config has no tokenizer to do that with."""
    recipe = request.recipe
    if source and Path(source).is_file():
        open_sources(recipe.data)
        return ["The text was not tried, since a config has no tokenizer."]
    session.prepare_process(recipe)
    base = Base.adopt(recipe, source) if source else Base.new(recipe)
    splits = Splits(recipe.data, base.tokenizer)
    for stage, window in windows.items():
        code_of(stage).check(StageContext(stage, Path(), recipe, splits), base, window)
    return survey.lines(survey.listing(splits))


def _plan(request: Request, gpu_memory: float | None, gpus: int, with_text: bool) -> Plan:
    started, settings = time.monotonic(), request.recipe
    build.import_packages(settings.model.imports)
    source = request.model_source()
    checkpoint = Checkpoint.open(source, settings.model.window) if source else None
    config = surgery.reshaped_config(
        checkpoint.config if checkpoint else build.new_config(settings.model), settings.model
    )
    window = window_of(config) or settings.model.window
    window = checkpoint.manifest.window if checkpoint and checkpoint.manifest.factors else window
    stages = stages_of(settings, window)
    for stage in stages:
        if stage.target:
            check_extension(config, window, stage.target)
        if budget.distils(stage, settings):
            distilling.check_model(config, ModelSpec.of(config), stage.settings(settings).train, settings.runtime)
    here, longest = gpu_memory is None, max(stages, key=lambda stage: stage.target)
    hardware = (
        Hardware.here(settings.runtime) if gpu_memory is None else Hardware.gpus(gpu_memory * GIB, settings.runtime)
    )
    hardware = replace(hardware, shards=gpus) if gpus > 1 else hardware
    fixed, windows = tables.flatten(request.overrides), plans.windows_of(stages, window, max(window, longest.target))
    plan = estimate(settings, config, stages, max(windows.values()), hardware, fixed)
    notes = [f"The base's window is {window:,} tokens.", *plan.notes]
    if with_text:
        notes += _text_notes(request, source, windows)
    if settings.minutes:
        budget.refuse_unplannable(settings, stages)
        request = request.with_override(plan.chosen)
        if source and here and not Path(source).is_file():
            session.prepare_process(request.recipe)
            base = Base.adopt(request.recipe, source)
            costs = Costs(
                plans.timed(request, windows, base, started, keep=True), window, bool(base.tokenizer.chat_template)
            )
        else:
            costs = Costs(assumed_pace(settings, config, longest.target, hardware), window)
            notes.append("The steps are for an assumed speed. A run times its own machine.")
        schedule = plans.schedule(request, windows, costs)
        settings = request.resolved(schedule.fill())
        plan = replace(plan, phases=estimate(settings, config, stages, max(windows.values()), hardware, fixed).phases)
        plan = replace(plan, minutes=sum(seconds for _, seconds in schedule.lines) / 60)
        notes += schedule.describe()
    if longest.target:
        if portable := longest.settings(settings).search.portable:
            portable_start(geometry_of(config), longest.target)
        notes.append(outlook(config, longest.target, portable))
    steps = {stage.name: stage.settings(settings).train.steps for stage in stages if stage.trains(settings)}
    return replace(plan, notes=notes, recipe=request.name, steps=steps)


def plan_run(
    recipe: str | Path | None = None,
    *,
    model: str | Path | None = None,
    target: Targets = None,
    gpu_memory: float | None = None,
    gpus: int = 1,
    overrides: Overrides = (),
    base_window: int | str | None = None,
    portable: bool = False,
    minutes: float | None = None,
    data: Data = None,
) -> Plan:
    """What `run` would do with these arguments, on this machine or on `gpus` of `gpu_memory` GiB each.

    Only the config is read, unless `minutes` are to be divided: that loads the model and times it. With `data`, the
    text is prepared, and refused if `run` would refuse it.
    """
    if gpus < 1 or (gpu_memory is not None and not 0 < gpu_memory < 2**20):
        raise LongctxError("--gpus and --gpu-memory must be positive numbers.")
    if gpus > 1 and gpu_memory is None and not devices.on_gpu():
        raise LongctxError("There is no GPU here to take the size from, so --gpus needs --gpu-memory.")
    aims = recipes.aim_flags(target, minutes)
    typed = recipes.apply_overrides(
        recipes.apply_overrides({}, overrides), aims | recipes.model_flags(base_window, portable)
    )

    def attempt(usual: str | None) -> Plan:
        if usual == "distil" and gpus > 1:
            raise Unsuited("--gpus shards the weights with FSDP2")
        return _plan(Request.build(recipe, model, data, typed, None, usual), gpu_memory, gpus, data is not None)

    return with_recipe(attempt, bool(model and not recipe), bool(aims), "minutes" in typed)
