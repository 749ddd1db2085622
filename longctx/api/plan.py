"""`longctx plan`."""

from dataclasses import replace
from pathlib import Path

from longctx.config.recipes import Overrides
from longctx.config.stage import Stage, stages_of
from longctx.errors import LongctxError
from longctx.model import build, surgery
from longctx.model.budget import Hardware
from longctx.phases.base import check_extension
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
) -> Plan:
    """Estimate a recipe, or its extension to one `target`, on this machine or on `gpus` of `gpu_memory` GiB each."""
    request = Request.build(recipe, model, None, overrides)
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
    window = getattr(config, "max_position_embeddings", None) or settings.model.window
    window = checkpoint.manifest.window if checkpoint and checkpoint.manifest.factors else window
    if target is None:
        stages = stages_of(settings, window)
    elif settings.extend.train.objective == "distil":  # the whole job that `run --target` starts
        stages = stages_of(settings, window, [Stage.extension(target).target])
    else:
        stages = [Stage.extension(target)]
    for length in filter(None, (stage.target for stage in stages)):
        check_extension(config, window, length)
    hardware = (
        Hardware.here(settings.runtime) if gpu_memory is None else Hardware.gpus(gpu_memory * GIB, settings.runtime)
    )
    hardware = replace(hardware, shards=gpus) if gpus > 1 else hardware
    return estimate(settings, config, stages, max(window, *(stage.target for stage in stages)), hardware)
