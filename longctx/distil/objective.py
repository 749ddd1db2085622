"""The `distil` objective: each round caches new rows, and each step draws samples from them for the three losses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from longctx.batch import Batch
from longctx.distil.adapters import QKAdapters
from longctx.distil.dataset import DistillationData, Row
from longctx.distil.fisher import fisher_matrices
from longctx.distil.losses import Student
from longctx.distil.qkv_cache import PROBE_TOKENS, CachedRow, QKVCache, find_heads
from longctx.distil.retrieval import Haystack
from longctx.distil.samples import FOR_SEQUELS, FOR_TRANSFER, AttentionSample, drill_sample, far_sample, near_sample
from longctx.distil.shampoo import Shampoo, input_whitening
from longctx.model.hooks import hooked
from longctx.model.language import LanguageModel
from longctx.rope.factors import RopeFactors
from longctx.runtime import devices, processes

TRANSFERS_A_STEP = 2
"""Transfer samples of each length class in one step: unbroken, stretched within the base's window, and far."""
CALIBRATING_ROWS = 8
_FACTS_SIDE_BY_SIDE = 12
"""A drill of up to this many facts takes about as long as the other two losses. A larger one runs after them."""
_SINK_SHARE = 0.3
"""The first key's weight in the keys' moments. Heads park much of their attention on it."""
_FIGURES = ("transfer_loss", "sequel_loss", "drill_loss", "drill_accuracy", "tokens")


@dataclass(frozen=True)
class Round:
    """The rows that some consecutive steps share."""

    data: DistillationData
    cache: QKVCache
    texts: list[CachedRow]
    haystacks: list[tuple[Haystack, int]]
    """Each with its first slot in the cache."""


@dataclass(frozen=True)
class Samples:
    """What one row of a step learns from."""

    transfers: list[tuple[AttentionSample, float]]
    """Each with its weight."""
    passage: CachedRow
    sequel: AttentionSample
    drills: list[tuple[Batch, AttentionSample]]


class Distillation:
    def __init__(
        self, model: LanguageModel, factors: RopeFactors, data: DistillationData, held_out: DistillationData, steps: int
    ) -> None:
        self.model, self.steps = model, steps
        self.module = QKAdapters(find_heads(model, data.text.ids(np.arange(PROBE_TOKENS)))).to(model.device)
        self.student = Student(model, self.module, factors, data.target)
        heads = sum(self.module.each[layer].heads.counts[0] for layer in self.student.rescaled)
        own = data.settings.distil.for_heads(heads)
        self.data, self.held_out = data.under(own), held_out.under(own)
        self.settings = self.data.settings
        self._first_trained = int(own.drill_from * len(self.module.each))
        self._rounds: dict[int, Round] = {}

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> int:
        return step

    def optimizer(self) -> torch.optim.Optimizer:
        return Shampoo(self.module.each, self.settings.lr)

    def record(self, data: DistillationData, texts: range, haystacks: range) -> Round:
        """The first row is always a passage, so that every round has one."""
        rows = [data.row(number, passage=number == texts[0]) for number in texts]
        stacks = [data.haystack(number) for number in haystacks if self.settings.distil.drills]
        rows += [Row(Batch.of(torch.from_numpy(np.concatenate([each.head, each.text])))) for each in stacks]
        cache = QKVCache(self.model, [adapter.heads for adapter in self.module.each], rows)
        starts = (each.start for each in cache.rows[len(texts) :])
        return Round(data, cache, cache.rows[: len(texts)], list(zip(stacks, starts, strict=True)))

    @torch.no_grad()
    def calibrate(self, rows: Round) -> None:
        """Measure each head's inputs, and how much its output matters."""
        halves = [each.row.batch.map(lambda x: x[:, : self.data.length // 2]) for each in rows.texts[:CALIBRATING_ROWS]]
        first = torch.zeros(rows.cache.layers[0].keys.shape[1], dtype=torch.bool, device=self.model.device)
        first[[each.start for each in rows.cache.rows]] = True
        layers = zip(self.module.each, rows.cache.layers, fisher_matrices(self.model, halves), strict=True)
        for adapter, cached, fisher in layers:
            inputs = (cached.queries[:, ~first], cached.keys[:, ~first], cached.keys[:, first])
            queries, keys, sinks = (x.mT @ x / x.shape[1] for x in map(Tensor.float, inputs))
            adapter.whitening.copy_(input_whitening(torch.cat([queries, keys + _SINK_SHARE * sinks])))
            adapter.fisher.copy_(fisher)

    def _round_of(self, step: int) -> Round:
        number = step * self.settings.distil.rounds(self.steps) // self.steps
        if number not in self._rounds:
            self._rounds.clear()
            devices.release_memory()  # or the heap grows by a part of each round's rows
            counts = (self.settings.distil.text_rows, self.settings.distil.drill_rows)
            ranges = (range(number * most, number * most + min(most, self.steps)) for most in counts)
            self._rounds[number] = self.record(self.data, *ranges)
            if step == 0:
                self.calibrate(self._rounds[number])
        return self._rounds[number]

    def _drills_at(self, step: int) -> bool:
        own = self.settings.distil
        return bool(own.drills) and step % own.drill_every == 0

    def samples(self, rows: Round, number: int, drills: bool) -> Samples:
        data, own, rng = rows.data, self.settings.distil, np.random.default_rng([rows.data.seed, 2, number])
        plain = [each for each in rows.texts if not each.row.holds_conversations]
        passages, transfers = [each for each in plain if each.row.sequel], []
        for _ in range(TRANSFERS_A_STEP):
            short, within, far = (among[rng.integers(len(among))] for among in (rows.texts, plain, passages))
            transfers += [
                (near_sample(data, short, False, rng), own.chat_weight if short.row.holds_conversations else 1),
                (near_sample(data, within, True, rng), 1),
                (far_sample(data, far, plain, FOR_TRANSFER, rng), own.long_weight),
            ]
        passage = passages[number % len(passages)]
        return Samples(
            [(sample, weight / TRANSFERS_A_STEP) for sample, weight in transfers],
            passage,
            far_sample(data, passage, passages, FOR_SEQUELS, rng),
            [drill_sample(data, *rows.haystacks[rng.integers(len(rows.haystacks))], rng)] if drills else [],
        )

    def step_losses(self, rows: Round, number: int, weight: float, with_drill: bool) -> dict[str, float]:
        """One row's share of a step. With a `weight`, the gradient is added to the adapters'."""
        own, student, drawn = self.settings.distil, self.student, self.samples(rows, number, with_drill)
        trained = [self.module.each[layer].matrices for layer in student.rescaled if layer >= self._first_trained]
        transfers, drills = drawn.transfers, drawn.drills
        beside = bool(drills) and own.drills <= _FACTS_SIDE_BY_SIDE
        found: dict[str, Any] = dict.fromkeys(_FIGURES, 0.0)
        found["tokens"] = sum(len(sample.slots) for sample, _ in transfers)

        def gradients(loss: Tensor, share: float) -> tuple[Tensor, ...]:
            return torch.autograd.grad(loss * share * weight, trained) if weight and trained else ()

        def sequel() -> tuple[Tensor, ...]:
            if not own.sequel_weight:
                return ()
            loss = student.sequel_loss(rows.cache, drawn.sequel, drawn.passage)
            found["sequel_loss"] = loss.detach()
            return gradients(loss, own.sequel_weight)

        def drill() -> tuple[Tensor, ...]:
            ((row, sample),) = drills
            loss, found["drill_accuracy"] = student.drill_loss(rows.cache, sample, row)
            found["drill_loss"] = loss.detach()
            return gradients(loss, own.drill_weight)

        def transfer() -> tuple[Tensor, ...]:
            losses = (w * student.transfer_loss(rows.cache, sample, w * weight) for sample, w in transfers)
            found["transfer_loss"] = sum(losses)
            return sequel() if beside else ()

        with hooked(self.module.hooks(self._first_trained)), torch.set_grad_enabled(bool(weight)):
            parts = [*devices.side_by_side(transfer, drill if beside else sequel)]
            if drills and not beside:
                parts += devices.sharing_threads(drill)
        for each in parts:  # they are added only now, so that the order of the sums never varies
            for matrices, gradient in zip(trained, each, strict=False):
                matrices.grad += gradient
        found["tokens"] += len(drawn.sequel.slots) * bool(own.sequel_weight) + sum(row.length for row, _ in drills)
        return {name: float(figure) for name, figure in found.items()}  # only now does the host wait for a GPU

    def _with_total(self, means: list[float], drills: bool) -> dict[str, float]:
        figures, own = dict(zip(_FIGURES, means, strict=True)), self.settings.distil
        extra = own.sequel_weight * figures["sequel_loss"] + own.drill_weight * figures["drill_loss"]
        kept = {name: value for name, value in figures.items() if drills or not name.startswith("drill")}
        return {"loss": figures["transfer_loss"] + extra, **kept}

    def gradient(self, accelerator: Accelerator, _prepared: Any, step: int) -> dict[str, float]:
        count, rows = self.settings.batch_rows, self._round_of(step)
        own_rows = range(processes.state().process_index, count, processes.count())
        found = [self.step_losses(rows, step * count + row, 1 / count, self._drills_at(step)) for row in own_rows]
        for parameter in self.module.parameters() if accelerator.num_processes > 1 else ():
            if parameter.grad is not None:
                parameter.grad = accelerator.reduce(parameter.grad, "sum")
        means = torch.tensor(
            [sum(each[name] for each in found) / count for name in _FIGURES], device=accelerator.device
        )
        figures = self._with_total(accelerator.reduce(means, "sum").tolist(), self._drills_at(step))
        return figures | {"tokens": round(figures["tokens"] * count)}

    @torch.no_grad()
    def validate(self, _prepared: Any) -> dict[str, float]:
        numbers = range(self.settings.validation_rows)
        rows = self.record(self.held_out, numbers, numbers)
        found = [self.step_losses(rows, number, 0, self._drills_at(0)) for number in numbers]
        figures = self._with_total(
            [sum(each[name] for each in found) / len(found) for name in _FIGURES], self._drills_at(0)
        )
        return {"validation_loss": figures["loss"], "validation_drill_accuracy": figures.get("drill_accuracy", 0)}
