"""`longctx plan`."""

from dataclasses import replace
from pathlib import Path

from longctx.config import recipes, tables
from longctx.config.recipes import Overrides
from longctx.config.stage import stages_of
from longctx.errors import LongctxError
from longctx.export.gguf_families import outlook
from longctx.model import build, surgery
from longctx.model.budget import Hardware
from longctx.model.spec import geometry_of
from longctx.phases.base import check_extension
from longctx.rope.geometry import window_of
from longctx.rope.portable import portable_start
from longctx.runner.planning import Plan, estimate
from longctx.runner.request import Request
from longctx.runtime import devices
from longctx.runtime.devices import GIB
from longctx.store.checkpoint import Checkpoint


def plan_run(
    recipe: str | Path | None = None,
    *,
    model: str | Path | None = None,
    target: int | str | None = None,
    gpu_memory: float | None = None,
    gpus: int = 1,
    overrides: Overrides = (),
    base_window: int | str | None = None,
    portable: bool = False,
) -> Plan:
    """Estimate a recipe, or the same to one `target`, on this machine or on `gpus` of `gpu_memory` GiB each."""
    typed = recipes.apply_overrides(recipes.apply_overrides({}, overrides), recipes.model_flags(base_window, portable))
    request = Request.build(recipe, model, None, typed)
    settings = request.recipe
    if gpus < 1 or (gpu_memory is not None and not 0 < gpu_memory < 2**20):
        raise LongctxError("--gpus and --gpu-memory must be positive numbers.")
    if gpus > 1 and gpu_memory is None and not devices.on_gpu():
        raise LongctxError("There is no GPU here to take the size from, so --gpus needs --gpu-memory.")
    build.import_packages(settings.model.imports)
    source = request.model_source()
    checkpoint = Checkpoint.open(source, settings.model.window) if source else None
    config = surgery.reshaped_config(
        checkpoint.config if checkpoint else build.new_config(settings.model), settings.model
    )
    window = window_of(config) or settings.model.window
    window = checkpoint.manifest.window if checkpoint and checkpoint.manifest.factors else window
    targets = None if target is None else [recipes.exact(recipes.target(target, "--target"), window)]
    stages = stages_of(settings, window, targets)
    for length in filter(None, (stage.target for stage in stages)):
        check_extension(config, window, length)
    hardware = (
        Hardware.here(settings.runtime) if gpu_memory is None else Hardware.gpus(gpu_memory * GIB, settings.runtime)
    )
    hardware = replace(hardware, shards=gpus) if gpus > 1 else hardware
    longest = max(stages, key=lambda stage: stage.target)
    plan = estimate(settings, config, stages, max(window, longest.target), hardware, tables.flatten(request.overrides))
    notes = [f"The base's window is {window:,} tokens.", *plan.notes]
    if longest.target:
        if portable := longest.settings(settings).search.portable:
            portable_start(geometry_of(config), longest.target)
        notes.append(outlook(config, longest.target, portable))
    return replace(plan, notes=notes)
