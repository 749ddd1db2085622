"""What each unit of work costs: in operations from a config, or in seconds from a short trial on this machine."""

import functools
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch

from longctx import files, kernels
from longctx.batch import Batch
from longctx.config.schema import Recipe
from longctx.config.sections.data import DataSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.config.stage import Stage
from longctx.data.splits import Splits
from longctx.model.decode import Decoder
from longctx.model.footprint import Shape
from longctx.model.language import LanguageModel
from longctx.phases import distilling
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.runtime import console, devices, processes

_STEPS_TIMED, _ROWS_TIMED, _TOKENS_TIMED, _HEAD_TOKENS, _MOST_TOKENS = 3, 2, 4, 256, 8192
_GPU_LENGTHS = 4
"""A GPU needs this many times the tokens before attention shows beside the cost of launching kernels."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _MORE_ROUNDS_SECONDS = 2, 4, 10
_KEPT_SECONDS = 3600
"""A run takes the pace that `plan` measured, and so its steps, for this long."""
_TOKENS_A_FACT = 25
_TIMING_TEXT = DataSettings(source="builtin", train_tokens=50_000, eval_tokens=10_000)


@dataclass(frozen=True)
class Pace:
    per_token: float
    per_pair: float
    """A prefill of n tokens costs `per_token * n + per_pair * n**2`."""
    head: float
    """The output head and the loss, for one token."""
    decode: float
    """One decoding step, apart from its attention."""
    record: float
    """One row of text into the QKV cache."""
    step_row: float
    """One row's share of a `distil` step without a drill."""
    drill: float = 0
    """What each fact of a drill adds to that."""
    update: float = 0
    load: float = 0
    setup: float = 0
    """All that came before the plan."""

    def prefill(self, length: float, after: float = 0) -> float:
        """Only the tokens from `after` on are run. The earlier ones are cached."""
        return self.per_token * (length - after) + self.per_pair * (length**2 - after**2)

    def branches(self, tokens: float, length: int) -> float:
        """This many scored tokens after a cached prefix of `length`."""
        return tokens * (self.prefill(length, length - 1) + self.head)

    @classmethod
    def in_operations(cls, shape: Shape, parameters: int, window: int, train: TrainSettings) -> Self:
        """`parameters` leaves out the embeddings. `window` is the longest length, where sliding layers are cheapest."""
        dense, head, row = 2 * parameters, 2 * shape.width * shape.vocabulary, train.skip_tokens
        attention = 4 * shape.query * len(shape.windows)  # for one query and one key
        transfer = 6 * (row / 8) * 3.5 * attention * row
        end_to_end = 2 * dense + 3 * attention * row + head  # for one token
        step, drill = transfer + row / 10 * end_to_end, _TOKENS_A_FACT * end_to_end
        per_pair = sum(shape.attention_flops(window)) / window**2
        return cls(dense, per_pair, head, dense + head, 1.3 * row * dense + row / 2 * head, step, drill)

    def at_rate(self, operations: float) -> Self:
        """From operations to seconds, at this many each second."""
        return type(self)(**{name: cost / operations for name, cost in asdict(self).items()})


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    if devices.on_gpu():
        torch.cuda.synchronize()
    return perf_counter() - started


def _least_seconds(works: Sequence[Callable[[], object]]) -> list[float]:
    """Each work's shortest time over a few rounds of them all.

    A cold start, a compile or a busy neighbour only ever adds time, and seldom hits the same work in every round.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _MORE_ROUNDS_SECONDS):
        rounds.append([_seconds(work) for work in works])
    return np.min(rounds, 0).tolist()


@functools.cache
def _kernel_flops(precision: str) -> float | None:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, *shape, 64, generator=generator) for shape in ((4, 256), (1, 16_384), (1, 16_384)))
    if not kernels.covers(q, k, v):
        return None
    q = q.repeat(1, 1, torch.get_num_threads(), 1)
    rounding: dict[str, Any] = {name: name == precision for name in ("bf16", "int16", "int8")}
    (seconds,) = _least_seconds([lambda: kernels.attention(q, k, v, False, 1 / 8, **rounding)])
    return 4 * q.numel() * k.shape[2] / seconds


def kernel_flops(runtime: RuntimeSettings) -> float | None:
    """Of longctx's attention kernel each second, if it runs. Timing it takes about a second."""
    return _kernel_flops(devices.chosen_precision(runtime)) if runtime.attention == "auto" else None


@torch.no_grad()
def _one_layer(model: LanguageModel, length: int, index: int) -> None:
    assert model.stack is not None
    batch = Batch.of(torch.arange(length) % model.config.vocab_size).to(model.device)
    with model.running(length):
        model.stack.run(model.stack.embed(batch.ids), batch, model.attention_args(batch), range(index, index + 1))


def _inference_seconds(model: LanguageModel, lengths: Sequence[int]) -> list[float]:
    """A token's share of a decoding step, of the head, and of a prefill at each length.

    One layer of each kind stands for them all.
    """
    windows, features = model.spec.windows, torch.ones(_HEAD_TOKENS, model.config.hidden_size, device=model.device)
    layers = {windows.index(window): windows.count(window) for window in windows}
    works: list[Callable[[], object]] = [
        lambda: Decoder(model)(torch.arange(2), _TOKENS_TIMED),
        torch.no_grad()(lambda: model.head(features).log_softmax(-1)),
        *(functools.partial(_one_layer, model, length, index) for length in lengths for index in layers),
    ]
    decode, head, *by_layer = _least_seconds(works)
    prefills = np.reshape(by_layer, (len(lengths), -1)) @ list(layers.values()) / lengths
    return [decode / (_TOKENS_TIMED + 1), head / _HEAD_TOKENS, *prefills]


def _training_seconds(ctx: StageContext, model: LanguageModel, base: Base, window: int) -> list[float]:
    """A row's recording, its share of a step, a drill's fact, and an update. What is learnt here is thrown away."""
    data = distilling.data_for(ctx, base.window, window)
    objective = distilling.objective_for(model, model.rotary.factors, data, data)
    made: dict[str, Any] = {}

    def record() -> None:
        made.update(rows=objective.record(data, range(_ROWS_TIMED), range(1)), optimizer=objective.optimizer())

    def step(number: int) -> None:
        objective.step_losses(made["rows"], number, 1, bool(number % 2 and made["rows"].haystacks))

    works: list[Callable[[], object]] = [record]
    for number in range(2 * _STEPS_TIMED):  # every other one has a drill
        works += [functools.partial(step, number), lambda: made["optimizer"].step()]
    recording, *times = _least_seconds(works)
    (step_row, update), (with_drill, _) = np.reshape(times, (-1, 2, 2)).mean(0).tolist()
    rows = _ROWS_TIMED + len(made["rows"].haystacks) / 3
    # The first steps all make a new preconditioner, which is most of their cost. Later ones seldom do.
    return [recording / rows, step_row, max(with_drill - step_row, 0) / max(data.settings.distil.drills, 1), update / 2]


def _measure(ctx: StageContext, base: Base, window: int) -> Pace:
    console.say("Timing this machine")
    started = perf_counter()
    model = base.load()
    load, long = perf_counter() - started, min(window, _MOST_TOKENS * (_GPU_LENGTHS if devices.on_gpu() else 1))
    short = min(base.window, long // 4)
    # Inference is timed within seconds, which one slow spell can cover, so it is timed on both sides of training.
    before, training = _inference_seconds(model, (short, long)), _training_seconds(ctx, model, base, window)
    decode, head, near, far = np.minimum(before, _inference_seconds(model, (short, long))).tolist()
    per_pair = float(np.clip((far - near) / (long - short), 0, far / long))
    return replace(Pace(far - per_pair * long, per_pair, head, decode, *training), load=load)


def measure_pace(stage: Stage, recipe: Recipe, base: Base, window: int, started: float, keep: bool = False) -> Pace:
    """Time a few layers and steps. With `keep`, the next run of the same job on this machine uses the result."""
    ctx = StageContext(stage, Path(), recipe, Splits(_TIMING_TEXT, base.tokenizer))
    runtime = ctx.recipe.runtime.model_dump(mode="json") | {"precision": devices.chosen_precision(ctx.recipe.runtime)}
    machine = [platform.node(), str(devices.device()), torch.get_num_threads(), processes.count()]
    job = [ctx.recipe.model.model_dump(mode="json"), ctx.settings.train.distil.model_dump(), window, runtime]
    path = files.cache_folder("pace") / f"{files.digest([machine, job, ctx.settings.train.skip_tokens])}.json"
    if not keep and processes.on_main(lambda: path.exists() and time.time() - path.stat().st_mtime < _KEPT_SECONDS):
        console.say("Using the timing of longctx plan")
        return Pace(**processes.on_main(lambda: files.read_record(path, "Remove it.")))
    pace = processes.gather(replace(_measure(ctx, base, window), setup=time.monotonic() - started))[0]
    if keep:
        processes.on_main(lambda: files.write_record(path, asdict(pace)))
    return pace
