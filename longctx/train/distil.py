"""The `distil` objective: attention transfer from the base model, and recall drills, on recorded rows.

Transfer matches each layer's attention output to the base's, on the same input. That needs no backward pass through
the stack, and gives a whole vector of signal for each query and layer. A drill runs only its answers' tokens through
the upper layers, against the recorded keys and values of all the others.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from longctx.batch import Batch
from longctx.data.lessons import KINDS, Exercise, Lessons
from longctx.data.stretch import Placing
from longctx.model.attention import Seen
from longctx.model.hooks import hooked
from longctx.model.language import LanguageModel
from longctx.model.loss import Smoothing, Targets
from longctx.model.mixers import Mixer, Mixers
from longctx.rope.factors import RopeFactors
from longctx.runtime import devices, processes
from longctx.train.preconditioned import Preconditioned, input_whitening
from longctx.train.recording import Recorded, Recording, View, find_heads, record

DRILLS_A_STEP = 2
_SINK_SHARE = 0.3
"""The first key's weight in the keys' moments. Heads park much of their attention on it."""


@dataclass(frozen=True)
class Pool:
    texts: list[Recording]
    drills: list[Recording]


class Drilled(NamedTuple):
    loss: float
    """An answer's mean."""
    accuracy: float
    gradients: list[tuple[Any, Tensor]]


def _attended(mixer: Mixer, kept: Recorded, view: View, layer: int, mixed: bool) -> Tensor:
    heads, (_, (cos, sin), bias) = mixer.heads, view.at(layer)
    queries, keys = kept.queries[:, view.queries].float(), kept.keys[:, : view.length].float()
    if mixed:
        with torch.autocast(keys.device.type, enabled=False):
            queries, keys = (
                x @ own for x, own in zip((queries, keys), mixer.matrices.split(heads.counts), strict=True)
            )
    queries = heads.ready(heads.queries, queries, (cos[view.queries], sin[view.queries]))
    return heads.attend(queries, heads.ready(heads.keys, keys, (cos, sin)), kept.values[:, : view.length].float(), bias)


class Distillation:
    """The teacher is `model` as it is. The student is the same weights under `factors` and the mixers."""

    def __init__(
        self, model: LanguageModel, factors: RopeFactors, lessons: Lessons, held_out: Lessons, steps: int
    ) -> None:
        assert model.stack is not None
        self.model, self.lessons, self.held_out, self.steps = model, lessons, held_out, steps
        self.settings = lessons.settings
        self.rotaries = {False: copy.copy(model.rotary), True: copy.copy(model.rotary)}
        """The teacher's and the student's."""
        self.rotaries[True].install(factors)
        self.rotaries[False].sequence_length = lessons.base_window
        self.rotaries[True].sequence_length = lessons.target
        with model.running(lessons.base_window):
            self.module = Mixers(find_heads(self._whole(*lessons.probe(), False))).to(model.device)
        self.rescaled = [index for index, local in enumerate(model.stack.local) if not local]
        self.first_drilled = int(self.settings.distil.drill_from * model.stack.depth)
        self.fresh = True
        """The mixers start untrained. Until they have had a round, the teacher's passes are the better guide."""
        self._own_rows = range(processes.state().process_index, self.settings.batch_rows, processes.count())
        self._pools: dict[int, Pool] = {}

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> int:
        return step

    def optimizer(self) -> torch.optim.Optimizer:
        return Preconditioned(self.module.each, self.settings.lr)

    def _whole(self, row: Batch, placing: Placing, student: bool) -> View:
        return View(self.model, self.rotaries[student], row, placing, torch.arange(row.length))

    def recorded(self, lessons: Lessons, texts: range, drills: range, student: bool) -> Pool:
        def each(rows: Sequence[tuple[Batch, Placing]]) -> list[Recording]:
            with self.model.running(lessons.target):
                return [
                    record(self._whole(*row, student), self.module.each, student, self.first_drilled) for row in rows
                ]

        drills = drills if self.settings.distil.drills else range(0)
        return Pool(
            each([lessons.text_row(n, student) for n in texts]), each([lessons.drill_row(n, student) for n in drills])
        )

    @torch.no_grad()
    def calibrate(self, pool: Pool) -> None:
        for index, mixer in enumerate(self.module.each):
            kept = [recording.layers[index] for recording in pool.texts + pool.drills[: len(pool.texts) // 3]]
            inputs = [
                torch.cat([x[:, 1:] for x in xs], 1).float()
                for xs in zip(*((k.queries, k.keys) for k in kept), strict=True)
            ]
            queries, keys, sinks = (
                x.mT @ x / x.shape[1] for x in (*inputs, torch.stack([k.keys[:, 0] for k in kept], 1).float())
            )
            mixer.whitening.copy_(input_whitening(torch.cat([queries, keys + _SINK_SHARE * sinks])))

    def _pool(self, step: int) -> Pool:
        """Each round has rows of its own, recorded under the mixers as the round found them."""
        own, rounds = self.settings.distil, self.settings.distil.rounds(self.steps)
        number = step * rounds // self.steps
        if number not in self._pools:
            self._pools.clear()
            if step == 0 or (step - 1) * rounds // self.steps < number:  # otherwise this is a resume in mid-round
                for mixer in self.module.each:
                    mixer.anchor.copy_(mixer.matrices.detach())
            texts, drills = (
                range(number * most, number * most + min(most, self.steps)) for most in (own.text_rows, own.drill_rows)
            )
            self._pools[number] = self.recorded(self.lessons, texts, drills, bool(number) or not self.fresh)
            if step == 0:
                self.calibrate(self._pools[number])
        return self._pools[number]

    def transfer(self, recording: Recording, exercise: Exercise, weight: float = 0) -> float:
        """The summed relative error of the layers. With a `weight`, its gradient is added a layer at a time."""
        student, teacher = (
            View(self.model, self.rotaries[mixed], recording.row, placing, exercise.queries)
            for mixed, placing in ((True, exercise.student), (False, exercise.teacher))
        )
        total = torch.zeros((), device=self.model.device)
        for index in self.rescaled:
            mixer, kept = self.module.each[index], recording.layers[index]
            with self.model.running(self.lessons.target), torch.set_grad_enabled(bool(weight)):
                wanted, got = (
                    _attended(mixer, kept, teacher, index, False),
                    _attended(mixer, kept, student, index, True),
                )
                weights = mixer.heads.output
                size = kept.stream[exercise.queries] + weights(wanted).float().square().mean(-1)
                bias = 0 if weights.bias is None else weights.bias
                loss = ((weights(got - wanted) - bias).float().square().mean(-1) / size).mean()
            if weight:
                (loss * weight).backward()
            total += loss.detach()
        return float(total)

    def features(self, recording: Recording, placing: Placing, queries: Tensor, student: bool = True) -> Tensor:
        """The head's input at `queries`, which alone go through the upper layers."""
        assert self.model.stack is not None
        view, hidden = (
            View(self.model, self.rotaries[student], recording.row, placing, queries),
            recording.hidden[:, queries],
        )

        def attend(index: int, seen: Seen) -> Tensor:
            mixer, kept, (_, angles, bias) = self.module.each[index], recording.layers[index], view.at(index)
            keys, values = kept.keys[:, : view.length].float(), kept.values[:, : view.length].float()
            with torch.autocast(keys.device.type, enabled=False):
                keys = keys @ mixer.matrices[-len(keys) :] if student and index in self.rescaled else keys
            return mixer.heads.attend(
                seen.query[0].float(), mixer.heads.ready(mixer.heads.keys, keys, angles), values, bias
            )

        for index in range(self.first_drilled, self.model.stack.depth):
            mixer = self.module.each[index]
            with hooked(mixer.hooks(mixer.matrices) if student and index in self.rescaled else []):
                hidden = view.through(index, hidden, functools.partial(attend, index))
        return self.model.stack.normalize(hidden)[0]

    def drill(self, recording: Recording, exercise: Exercise, weight: float = 0) -> Drilled:
        row, answers = recording.row, exercise.queries + 1
        targets = Targets(
            row.ids[0, answers].to(self.model.device), row.weights[0, answers].to(self.model.device), Smoothing()
        )
        with self.model.running(self.lessons.target), torch.set_grad_enabled(bool(weight)):
            loss, _, correct = self.model.scored(self.features(recording, exercise.student, exercise.queries), targets)
        trained = [self.module.each[index].matrices for index in self.rescaled if index >= self.first_drilled]
        gradients = torch.autograd.grad(loss * weight, trained) if loss.requires_grad else ()
        asked = row.documents[0, answers]
        right = 1 - len(asked[~correct.cpu()].unique()) / len(asked.unique())
        return Drilled(loss.item(), right, list(zip(trained, gradients, strict=False)))

    def practise(self, pool: Pool, lessons: Lessons, number: int, weight: float) -> np.ndarray:
        """Returns the transfer loss, the drills' loss and accuracy, and the tokens that they read."""
        own, rng = self.settings.distil, np.random.default_rng([lessons.seed, 2, number])
        exercises = []
        for kind, on_drills in KINDS.items():
            rows = pool.drills if pool.drills and rng.random() < on_drills else pool.texts
            recording, share = rows[rng.integers(len(rows))], own.long_weight if kind == "long" else 1
            exercises.append((recording, lessons.exercise(recording.row, kind, rng), share))
        turns = range(DRILLS_A_STEP * number, DRILLS_A_STEP * (number + 1)) if pool.drills else ()
        drills = [(each := pool.drills[turn % len(pool.drills)], lessons.answering(each.row, rng)) for turn in turns]
        transfer, drilled = devices.side_by_side(
            lambda: sum(share * self.transfer(row, asked, share * weight) for row, asked, share in exercises),
            lambda: [self.drill(*given, own.drill_weight * weight / DRILLS_A_STEP) for given in drills],
        )
        for matrices, gradient in (pair for each in drilled for pair in each.gradients):
            matrices.grad += gradient  # only now, so that the order of the sums never varies
        tokens = sum(len(given[1].student.positions) for given in exercises) + sum(row.row.length for row, _ in drills)
        loss, accuracy = np.mean([(each.loss, each.accuracy) for each in drilled] or [(0, 0)], 0)
        return np.array([transfer, loss, accuracy, tokens])

    def gradient(self, accelerator: Accelerator, _prepared: Any, step: int) -> dict[str, float]:
        rows, pool = self.settings.batch_rows, self._pool(step)
        sums = sum(self.practise(pool, self.lessons, step * rows + row, 1 / rows) for row in self._own_rows)
        for parameter in self.module.parameters() if accelerator.num_processes > 1 else ():
            if parameter.grad is not None:
                parameter.grad = accelerator.reduce(parameter.grad, "sum")
        transfer, drill, right, tokens = accelerator.reduce(
            torch.tensor(sums / rows, device=accelerator.device), "sum"
        ).tolist()
        figures = {"loss": transfer + self.settings.distil.drill_weight * drill, "transfer_loss": transfer}
        return (
            figures
            | {"tokens": round(tokens * rows)}
            | ({"drill_loss": drill, "drill_accuracy": right} if pool.drills else {})
        )

    @torch.no_grad()
    def validate(self, _prepared: Any) -> dict[str, float]:
        rows, anchors = range(self.settings.validation_rows), [mixer.anchor for mixer in self.module.each]
        for mixer in self.module.each:
            mixer.anchor = mixer.matrices.detach()
        pool = self.recorded(self.held_out, rows, rows, student=True)
        for mixer, anchor in zip(self.module.each, anchors, strict=True):
            mixer.anchor = anchor
        transfer, drill, right, _ = np.mean(
            [self.practise(pool, self.held_out, number, 0) for number in rows], 0
        ).tolist()
        return {
            "validation_loss": transfer + self.settings.distil.drill_weight * drill,
            "validation_drill_accuracy": right,
        }
