"""How many seconds each phase will take at a measured pace."""

import math

import numpy as np

from longctx.config.suites import load_suite
from longctx.data import prompts
from longctx.evals import drift, reading, retrieval
from longctx.model.spec import geometry_of
from longctx.phases import searching
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.phases.timing import Pace
from longctx.runtime import processes
from longctx.search.run import most_work

_ANSWER_TOKENS = 10
_LOADS_A_STAGE = 8
"""Loading, saving and checking weights, in units of one load."""


def suite(ctx: StageContext, pace: Pace, window: int, trials: int) -> float:
    """In filler, a trial shares its start with the one before it, up to that one's needle."""
    gate = ctx.settings.gate
    shared = np.append(0, np.linspace(0, 1, trials)[:-1]) * (gate.haystack == "filler")
    lengths = [window, *(length for length in gate.lengths if length < window)]
    rounds = [pace.prefill(n, n * at) + _ANSWER_TOKENS * pace.decode for n in lengths for at in shared]
    control = load_suite(gate.suite).control_trials * (
        pace.prefill(min(window, retrieval.CONTROL_LENGTH)) + _ANSWER_TOKENS * pace.decode
    )
    return max(max(rounds), (sum(rounds) + control) / processes.count())


def measurements(ctx: StageContext, pace: Pace, base: Base, window: int) -> float:
    gate, seconds = ctx.settings.gate, 0.0
    texts = max(gate.recall.texts * gate.recall.enabled, gate.far_loss.texts * gate.far_loss.enabled)
    questions = reading.FACTS * (_ANSWER_TOKENS * pace.decode + pace.prefill(window, window - 30))
    near = pace.prefill(base.window) + reading.MOST_TAIL * pace.head
    seconds += math.ceil(texts / processes.count()) * (pace.prefill(window) + 2 * near + 1.5 * questions)
    if gate.drift.enabled:
        length = min(gate.drift.length, base.window)
        seconds += 2 * 3 * gate.drift.windows * (pace.prefill(length) + length * pace.head)
        if base.tokenizer.chat_template:
            rows = len(prompts.HELD_OUT)
            seconds += 2 * drift.CHAT_TOKENS * (0.6 * pace.sample + rows * (pace.per_token + pace.head))
    return seconds


def search(ctx: StageContext, pace: Pace, base: Base, generations: int) -> float:
    settings, target = ctx.settings.search.model_copy(update={"generations": generations}), ctx.stage.target
    windows = searching.search_windows(ctx, settings, ctx.settings.gate, target)
    fitted, final = (pace.prefill(windows.batch(pool, 0).ids.numel()) for pool in ("fit", "select"))
    problem = searching.extension_problem(windows, geometry_of(base.config), base.manifest)
    return fitted * most_work(problem, settings, final / fitted)


def around_training(ctx: StageContext, pace: Pace) -> float:
    """Loading and saving, and one validation."""
    return _LOADS_A_STAGE * pace.load + ctx.settings.train.validation_rows * (2 * pace.record + pace.practise / 2)
