"""Distillation: the base as the teacher, the lessons and the mixers wired to `longctx.train`."""

import copy
import math
from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel

from longctx.config import tables
from longctx.config.sections.train import USUAL_STEPS
from longctx.config.stage import PRETRAIN, stages_of
from longctx.config.suites import load_suite
from longctx.data import builtin, prompts
from longctx.data.drills import Drills
from longctx.data.lessons import Lessons
from longctx.errors import LongctxError
from longctx.evals import reading
from longctx.model.attention import Unsupported
from longctx.model.language import LanguageModel
from longctx.model.mixers import projections
from longctx.model.sample import continue_all
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.rope.factors import RopeFactors
from longctx.runtime import console, devices, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import STATE
from longctx.store.result_cache import ResultCache
from longctx.train.distil import Distillation
from longctx.train.loop import optimise

_CANNOT = "distil cannot train this {} model, since {}. Use --recipe adopt."
NO_SAMPLES = np.zeros((0, 1), np.int64)


def lessons_for(ctx: StageContext, base_window: int, window: int, samples: np.ndarray = NO_SAMPLES) -> Lessons:
    reserved = [*reading.NAMES, *(name for suite in tables.bundled_names("eval") for name in load_suite(suite).names)]
    drills, code = Drills(ctx.tokenizer, reserved), builtin.code(ctx.tokenizer, "train")
    settings = ctx.settings.train
    return Lessons(ctx.splits.train, code, samples, ctx.tokenizer, drills, settings, ctx.seed, base_window, window)


def check(ctx: StageContext, base: Base, window: int) -> None:
    settings = ctx.settings.train
    if not base.spec.layerwise:
        raise LongctxError(_CANNOT.format(base.config.model_type, base.spec.reason or "it has recurrent layers"))
    earlier = (each.settings(ctx.recipe) for each in stages_of(ctx.recipe, base.window) if PRETRAIN < each < ctx.stage)
    if any(each.train.objective != "distil" and getattr(each, "finetune", True) for each in earlier):
        raise LongctxError(f"{ctx.stage} cannot distil after next-token training: its teacher is the same weights.")
    if devices.shards_weights() or devices.precision(ctx.recipe.runtime) == "fp16" or ctx.recipe.runtime.compile:
        raise LongctxError("distil runs on one device or under DDP, in fp32 or bf16, and without runtime.compile.")
    if settings.window == "full":
        raise LongctxError("distil needs skips, so that the base can read each row. Set train.window to weighted.")
    if settings.batch_rows < processes.count():
        raise LongctxError(
            f"{ctx.stage} has batch_rows={settings.batch_rows}, too few for {processes.count()} processes."
        )
    lessons = lessons_for(ctx, base.window, window)
    for corpus in (lessons.text, lessons.code, ctx.splits.validation):
        corpus.require(lessons.length, "a training window")


def _samples(ctx: StageContext, teacher: LanguageModel) -> np.ndarray:
    """Text by the base itself, written once a run. It covers what the base knows and the user's data does not."""
    settings, seed = ctx.settings.train.distil, ctx.recipe.seed
    if not (settings.sample_rows and settings.sample_share):
        return NO_SAMPLES
    length = min(settings.sample_tokens, ctx.base.manifest.window)

    def write() -> list[list[int]]:
        console.say(f"{ctx.stage}: the base writes {settings.sample_rows} texts to learn from")
        openings = prompts.for_training(ctx.tokenizer, settings.sample_rows)
        return continue_all(teacher, openings, length, seed).tolist()

    return np.array(
        ResultCache(ctx.folder.parent).get(["samples", ctx.base.digest, settings.sample_rows, length, seed], write)
    )


def objective_for(ctx: StageContext, model: LanguageModel, factors: RopeFactors, lessons: Lessons) -> Distillation:
    settings = ctx.settings.train
    held_out = replace(lessons, text=ctx.splits.validation, seed=ctx.recipe.seed, samples=NO_SAMPLES)
    by_tokens = settings.tokens and math.ceil(settings.tokens / (3 * lessons.length * settings.batch_rows))
    try:
        return Distillation(model, factors, lessons, held_out, by_tokens or settings.steps or USUAL_STEPS)
    except Unsupported as error:
        raise LongctxError(_CANNOT.format(model.config.model_type, error)) from error


def train(ctx: StageContext, parent: Checkpoint, factors: RopeFactors, window: int) -> PreTrainedModel:
    """One model is held at a time. The result keeps the base's own precision."""
    runtime, base = ctx.recipe.runtime, ctx.base
    earlier = [copy.deepcopy(projections(each.weights())) for each in (base, parent) if parent.digest != base.digest]
    model = base.load(runtime)
    objective = objective_for(ctx, model, factors, lessons_for(ctx, base.manifest.window, window, _samples(ctx, model)))
    mixers = objective.module
    if earlier:
        mixers.continue_from(*earlier)
    del earlier
    console.say(f"{ctx.stage}: distilling into the queries and keys for up to {len(objective):,} steps")
    optimise(objective, ctx.settings.train, runtime, ctx.folder / STATE, ctx.metrics, ctx.recipe.seed)
    for mixer in mixers.each:
        mixer.heads = mixer.heads.without_modules()
    del objective, model
    merged = base.weights()
    mixers.merge_into(projections(merged))
    return merged
