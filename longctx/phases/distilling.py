"""A stage's distillation: its text, its parent and its snapshots wired to `longctx.distil`."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from longctx.config import tables
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.config.stage import PRETRAIN, stages_of
from longctx.config.suites import load_suite
from longctx.data import builtin
from longctx.distil.adaptation import Adaptation
from longctx.distil.adapters import projections
from longctx.distil.dataset import DistillationData
from longctx.distil.needles import NeedleWriter
from longctx.distil.objective import Distillation
from longctx.distil.qkv_cache import PROBE_TOKENS, find_heads
from longctx.errors import Unsuited
from longctx.evals import passes
from longctx.examples import prompts
from longctx.model.attention import Unsupported
from longctx.model.decode import continue_all
from longctx.model.language import LanguageModel
from longctx.model.spec import ModelSpec, geometry_of
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.rope.factors import RopeFactors
from longctx.runtime import console, devices, processes
from longctx.search.score_cache import Score, ScoreRequest
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import STATE
from longctx.store.result_cache import ResultCache
from longctx.train.loop import optimise

ADAPTERS = "longctx/qk_adapters.safetensors"
"""In a checkpoint, whose weights have them merged in."""
NO_SAMPLES = np.zeros((0, 1), np.int64)
_SAMPLES_AT_A_TIME = 128
_USE_ADOPT = "Use --recipe adopt."


def data_for(ctx: StageContext, base_window: int, window: int, samples: np.ndarray = NO_SAMPLES) -> DistillationData:
    reserved = [*passes.NAMES, *(name for suite in tables.bundled_names("eval") for name in load_suite(suite).names)]
    needles, code = NeedleWriter(ctx.tokenizer, reserved), builtin.code(ctx.tokenizer, "train")
    text, settings = ctx.splits.train, ctx.settings.train
    read = settings.distil.teacher_window(base_window)
    data = DistillationData(text, code, samples, ctx.tokenizer, needles, settings, ctx.seed, read, window)
    return data.under(settings.distil.for_window(base_window, window))


def _cannot_train(config: PreTrainedConfig, reason: object) -> Unsuited:
    return Unsuited(f"distil cannot train this {config.model_type} model, since {reason}", _USE_ADOPT)


def check_model(config: PreTrainedConfig, spec: ModelSpec, settings: TrainSettings, runtime: RuntimeSettings) -> None:
    if not spec.layerwise:
        raise _cannot_train(config, spec.reason or "it has recurrent layers")
    if devices.shards_weights() or devices.precision(runtime) == "fp16" or runtime.compile:
        raise Unsuited("distil runs on one device or under DDP, in fp32 or bf16, and without runtime.compile")
    if settings.window == "full":
        raise Unsuited("distil needs skips, so that the base can read each row", "Set train.window to weighted.")


def _heads_are_plain(base: Base, data: DistillationData) -> None:
    try:
        find_heads(base.load(), data.text.ids(np.arange(PROBE_TOKENS)))
    except Unsupported as error:
        raise _cannot_train(base.config, error) from error


def check(ctx: StageContext, base: Base, window: int) -> None:
    settings, recipe = ctx.settings.train, ctx.recipe
    check_model(base.config, base.spec, settings, recipe.runtime)
    earlier = [each for each in stages_of(recipe, base.window) if PRETRAIN < each < ctx.stage and each.trains(recipe)]
    if any(each.settings(recipe).train.objective != "distil" for each in earlier):
        raise Unsuited(f"{ctx.stage} cannot distil after next-token training: its teacher is the same weights")
    if settings.batch_rows < processes.count():
        raise Unsuited(f"{ctx.stage} has batch_rows={settings.batch_rows}, too few for {processes.count()} processes")
    data = data_for(ctx, base.window, window)
    for corpus in (data.text, data.code, ctx.splits.validation):
        corpus.require(data.length, "a training window")
    if not earlier:
        _heads_are_plain(base, data)


def own_samples(ctx: StageContext, teacher: LanguageModel) -> np.ndarray:
    """The base writes this text once a run. It covers what the base knows and the user's data does not."""
    settings, seed = ctx.settings.train.distil, ctx.recipe.seed
    if not (settings.sample_rows and settings.sample_share):
        return NO_SAMPLES
    openings = prompts.for_training(ctx.tokenizer, settings.sample_rows)
    longest, row = max(map(len, openings)), min(ctx.settings.train.skip_tokens, ctx.base.manifest.window)
    length = min(settings.sample_tokens, ctx.base.manifest.window)
    if min(length, row) - longest < (room := min(length, row) // 2):  # as under a long system prompt
        length = min(longest + room, row)
        if length - longest < room // 4:
            console.say(
                f"Warning: a prompt of {longest:,} tokens leaves no room for an answer in a training row of {row:,}, "
                f"so {ctx.stage} learns from no text of the base's own. Raise train.skip_tokens."
            )
            return NO_SAMPLES

    def write() -> list[list[int]]:
        console.say(f"{ctx.stage}: the base writes {settings.sample_rows} texts to learn from")
        batches = enumerate(range(0, len(openings), _SAMPLES_AT_A_TIME))
        return [
            sample
            for index, start in batches
            for sample in continue_all(teacher, openings[start : start + _SAMPLES_AT_A_TIME], length, seed ^ index)
        ]

    return np.array(
        ResultCache(ctx.folder.parent).get(["samples", ctx.base.digest, settings.sample_rows, length, seed], write)
    )


def objective_for(
    model: LanguageModel, factors: RopeFactors, data: DistillationData, held_out: DistillationData
) -> Distillation:
    return Distillation(model, factors, data, held_out, math.ceil(data.settings.step_count(3 * data.length)))


def _continued(ctx: StageContext, parent: Checkpoint, factors: RopeFactors, window: int) -> Distillation:
    """The base under `factors`, with the adapters as the parent left them."""
    base, saved = ctx.base, Path(parent.source) / ADAPTERS
    only_merged = parent.digest != base.digest and not saved.exists()
    earlier = [copy.deepcopy(projections(each.weights())) for each in (base, parent) if only_merged]
    model = base.load(ctx.recipe.runtime)
    data = data_for(ctx, base.manifest.window, window, own_samples(ctx, model))
    held_out = replace(data, text=ctx.splits.validation, seed=ctx.recipe.seed, samples=NO_SAMPLES)
    objective = objective_for(model, factors, data, held_out)
    if earlier:
        objective.module.continue_from(*earlier)
    elif parent.digest != base.digest:
        objective.module.load_state_dict(load_file(saved), strict=False)
    return objective


def adapted_fitness(ctx: StageContext, parent: Checkpoint) -> Score:
    """A race's windows become blocks of training. Validation and selection come after all of them, on other text."""
    settings, identity = ctx.settings.search, RopeFactors.identity(geometry_of(parent.config).pairs)
    adaptation = Adaptation(_continued(ctx, parent, identity, ctx.stage.target), settings.adaptation_steps)

    def score(request: ScoreRequest) -> list[float]:
        if request.pool == "fit":
            return [adaptation.loss(request.factors, request.window + 1, 0)]
        return [adaptation.loss(request.factors, settings.windows, request.window + 1)]

    return score


def train(ctx: StageContext, parent: Checkpoint, factors: RopeFactors, window: int) -> Trained:
    """One model is held at a time. The result keeps the base's own precision."""
    objective = _continued(ctx, parent, factors, window)
    adapters = objective.module
    console.say(f"{ctx.stage}: distilling into the queries and keys for up to {len(objective):,} steps")
    optimise(objective, ctx.settings.train, ctx.recipe.runtime, ctx.folder / STATE, ctx.metrics, ctx.recipe.seed)
    for adapter in adapters.each:
        adapter.heads = adapter.heads.without_modules()
    del objective
    merged = ctx.base.weights()
    adapters.merge_into(projections(merged))
    return Trained(merged, {ADAPTERS: adapters.matrices()})
