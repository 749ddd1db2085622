"""How long this machine takes over the things that a run is made of, from a few seconds of each."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from longctx.batch import Batch
from longctx.config.sections.train import TrainSettings
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel
from longctx.model.sample import continue_all
from longctx.phases import distilling
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.runtime import devices, processes
from longctx.train import distil

_LAYERS_TIMED = 2
_TOKENS_TIMED = 4
_STEPS_TIMED = 5
_SUSTAINED = 1.1
"""Minutes of training run slower than a few seconds of it, most of all on a shared CPU."""


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    if devices.on_gpu():
        torch.cuda.synchronize()
    return perf_counter() - started


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    load: float
    per_token: float
    per_pair: float
    """A prefill of n tokens takes `per_token * n + per_pair * n**2`."""
    head: float
    """The output head and the loss, for one token."""
    decode: float
    """One new token at the longest length."""
    sample: float
    """One new token in each of the texts that the base writes."""
    record: float
    """A row's pass through the model."""
    practise: float
    """One row's share of a step."""
    update: float

    def step(self, settings: TrainSettings) -> float:
        return math.ceil(settings.batch_rows / processes.count()) * self.practise + self.update

    def training(self, settings: TrainSettings, steps: int) -> float:
        own = settings.distil
        rows = min(own.text_rows, steps) + min(own.drill_rows, steps) * bool(own.drills)
        calibrating = 1.5 * min(own.text_rows, steps, distil.CALIBRATING_ROWS)  # half a row, forward and back
        return _SUSTAINED * (steps * self.step(settings) + (own.rounds(steps) * rows + calibrating) * self.record)

    def prefill(self, length: float, after: float = 0) -> float:
        """Of the tokens from `after` on, the earlier ones being cached."""
        return self.per_token * (length - after) + self.per_pair * (length**2 - after**2)


@torch.no_grad()
def _layers(model: LanguageModel, length: int) -> tuple[float, float]:
    """A prefill, and one more token after it: a few layers at true length, scaled up to them all."""
    stack = model.stack
    assert stack is not None
    seconds = np.zeros(2)
    batch = Batch.of(torch.arange(length) % model.config.vocab_size).to(model.device)
    last = batch.map(lambda tensor: tensor[:, -1:])
    caches = [KeyValues(length + 1, window) for window in stack.windows]
    for window in set(stack.windows):
        alike = [index for index, each in enumerate(stack.windows) if each == window]
        for index in (timed := alike[:_LAYERS_TIMED]):
            for at, rows in enumerate((batch, last)):
                with model.running(length):
                    arguments = (stack.embed(rows.ids), rows, model.attention_args(rows), range(index, index + 1))
                    taken = _seconds(functools.partial(stack.run, *arguments, caches=caches))
                seconds[at] += taken * len(alike) / len(timed)
    return float(seconds[0]), float(seconds[1])


def _step_parts(work: StageContext, model: LanguageModel, base: Base, window: int) -> tuple[float, float, float]:
    """What it learns here is thrown away."""
    lessons = distilling.lessons_for(work, base.window, window)
    objective = distilling.objective_for(work, model, model.rotary.factors, lessons)
    pools: list[distil.Pool] = []
    record = _seconds(lambda: pools.append(objective.recorded(lessons, range(1), range(1), True)))
    optimizer, times = objective.optimizer(), []
    for number in range(_STEPS_TIMED + 1):
        times.append(
            [_seconds(functools.partial(objective.practise, pools[0], lessons, number, 1)), _seconds(optimizer.step)]
        )
    practise, update = np.mean(times[1:], 0).tolist()
    # The first steps all make a new preconditioner, which is most of their cost. Later ones seldom do.
    return record / (1 + len(pools[0].drills)), practise, update / 2


def measure_pace(work: StageContext, base: Base, window: int) -> Pace:
    started = perf_counter()
    model = base.load()
    load = perf_counter() - started
    short = min(base.window, window // 2)
    _layers(model, short)  # the first pass is slowed by reading the weights
    (near, _), (far, decode) = _layers(model, short), _layers(model, window)
    per_pair = max((far / window - near / short) / (window - short), 0)
    features = torch.ones(256, model.config.hidden_size, device=model.device)
    with torch.no_grad():
        head = min(_seconds(lambda: model.head(features).log_softmax(-1)) for _ in range(2)) / len(features)
        decode += _seconds(lambda: model.head(features[:1]))
    openings = [np.zeros(1, np.int64)] * max(work.settings.train.distil.sample_rows, 1)
    sample = _seconds(lambda: continue_all(model, openings, 1 + _TOKENS_TIMED, 0)) / _TOKENS_TIMED
    parts = _step_parts(work, model, base, window)
    return Pace(load, far / window - per_pair * window, per_pair, head, decode, sample, *parts)
