"""The `distil` objective: attention transfer from the base model, and recall drills, on recorded rows.

Transfer matches each layer's attention output to the base's, on the same input. That needs no backward pass through
the stack, and gives a whole vector of signal for each query and layer. A drill runs new facts and questions through the
model, against the recorded keys and values of the text around them.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from longctx.batch import Batch
from longctx.data.lessons import KINDS, Exercise, Lessons, holds_conversations
from longctx.data.quizzes import Quiz
from longctx.data.stretch import Placing
from longctx.model.attention import AttentionInputs
from longctx.model.hooks import hooked
from longctx.model.language import LanguageModel
from longctx.model.loss import Smoothing, Targets
from longctx.model.mixers import Mixer, Mixers
from longctx.rope.factors import RopeFactors
from longctx.runtime import devices, processes
from longctx.train.preconditioned import Preconditioned, input_whitening
from longctx.train.recording import Recorded, Recording, View, find_heads, record
from longctx.train.sensitivity import sensitivities

TRANSFERS_A_STEP = 2
"""Of each kind. Together they take about as long as the drill beside them."""
CALIBRATING_ROWS = 8
_SINK_SHARE = 0.3
"""The first key's weight in the keys' moments. Heads park much of their attention on it."""


@dataclass(frozen=True)
class Pool:
    texts: list[Recording]
    drills: dict[int, Recording]
    """By the number of the backdrop."""


class Drilled(NamedTuple):
    loss: float
    """An answer's mean."""
    accuracy: float
    gradients: list[tuple[Any, Tensor]]


def _mixed(x: Tensor, matrices: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ matrices


def _attended(mixer: Mixer, kept: Recorded, view: View, layer: int, mixed: bool) -> Tensor:
    heads, (_, (cos, sin), bias) = mixer.heads, view.at(layer)
    queries, keys = kept.queries[:, view.queries].float(), kept.keys[:, : view.length].float()
    if mixed:
        queries, keys = map(_mixed, (queries, keys), mixer.matrices.split(heads.counts))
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

    def recorded(self, lessons: Lessons, texts: range, drills: range, student: bool, anchored: bool = False) -> Pool:
        """The student's passes are under its mixers as they are now, or as the round found them if `anchored`."""
        matrices = [mixer.anchor if anchored else mixer.matrices for mixer in self.module.each if student]

        def recording(row: Batch, placing: Placing) -> Recording:
            with self.model.running(lessons.target):
                return record(self._whole(row, placing, student), self.module.each, matrices)

        return Pool(
            [recording(*lessons.text_row(number, student)) for number in texts],
            {
                number: recording(*lessons.drill_row(number, student))
                for number in drills
                if self.settings.distil.drills
            },
        )

    @torch.no_grad()
    def calibrate(self, pool: Pool) -> None:
        """Measure each head's inputs, and how much its output matters."""
        starts = [each.row.map(lambda x: x[:, : self.lessons.length // 2]) for each in pool.texts[:CALIBRATING_ROWS]]
        found = sensitivities(self._whole(row, Placing(row.positions[0], 0 * row.weights[0]), False) for row in starts)
        for index, mixer in enumerate(self.module.each):
            kept = [recording.layers[index] for recording in (*pool.texts, *pool.drills.values())]
            inputs = (
                torch.cat([each.queries[:, 1:] for each in kept], 1),
                torch.cat([each.keys[:, 1:] for each in kept], 1),
                torch.stack([each.keys[:, 0] for each in kept], 1),
            )
            queries, keys, sinks = (x.mT @ x / x.shape[1] for x in map(Tensor.float, inputs))
            mixer.whitening.copy_(input_whitening(torch.cat([queries, keys + _SINK_SHARE * sinks])))
            mixer.sensitivity.copy_(found[index])

    def _pool(self, step: int) -> Pool:
        """Each round has rows of its own, recorded under the mixers as the round found them."""
        own, rounds = self.settings.distil, self.settings.distil.rounds(self.steps)
        number = step * rounds // self.steps
        if number not in self._pools:
            self._pools.clear()
            devices.release_memory()  # or the heap grows by a part of each round's rows
            if step == 0 or (step - 1) * rounds // self.steps < number:  # otherwise this is a resume in mid-round
                for mixer in self.module.each:
                    mixer.anchor.copy_(mixer.matrices.detach())
            texts, drills = (
                range(number * most, number * most + min(most, self.steps)) for most in (own.text_rows, own.drill_rows)
            )
            # Until the mixers have had a round, the teacher's passes are the better guide.
            student = not all(mixer.untrained for mixer in self.module.each)
            self._pools[number] = self.recorded(self.lessons, texts, drills, student, anchored=True)
            if step == 0:
                self.calibrate(self._pools[number])
        return self._pools[number]

    def transfer(self, recording: Recording, exercise: Exercise, weight: float = 0) -> float:
        """About the KL divergence that the heads' errors cause. With a `weight`, its gradient is added too."""
        student, teacher = (
            View(self.model, self.rotaries[mixed], recording.row, placing, exercise.queries)
            for mixed, placing in ((True, exercise.student), (False, exercise.teacher))
        )
        total = torch.zeros((), device=self.model.device)
        for index in self.rescaled:
            mixer, kept = self.module.each[index], recording.layers[index]
            with self.model.running(self.lessons.target), torch.set_grad_enabled(bool(weight)):
                error = _attended(mixer, kept, student, index, True) - _attended(mixer, kept, teacher, index, False)
            slope = error.detach() @ mixer.sensitivity / len(exercise.queries)
            if weight:
                error.backward(slope * weight)
            total += (slope * error.detach()).sum() / 2
        return float(total)

    def features(self, view: View, recording: Recording, kept_at: Tensor, given_at: Tensor) -> Tensor:
        """The head's input at the view's queries, which alone go through the model.

        Besides each other they see the recording's tokens `kept_at`, which in the view's row lie `given_at`.
        """
        assert self.model.stack is not None
        hidden = self.model.stack.embed(view.row.ids[:, view.queries].to(self.model.device))
        columns = torch.cat([given_at, view.queries])

        def attend(index: int, seen: AttentionInputs) -> Tensor:
            mixer, kept, (_, (cos, sin), bias) = self.module.each[index], recording.layers[index], view.at(index)
            heads, keys = mixer.heads, _mixed(kept.keys[:, kept_at], mixer.matrices[-len(kept.keys) :])
            keys = torch.cat([heads.ready(heads.keys, keys, (cos[given_at], sin[given_at])), seen.key[0].float()], 1)
            values = torch.cat([kept.values[:, kept_at].float(), seen.value[0].float()], 1)
            return heads.attend(seen.query[0].float(), keys, values, bias[:, columns]).transpose(0, 1)[None]

        for index, mixer in enumerate(self.module.each):
            learns = torch.is_grad_enabled() and index >= self.first_drilled
            with hooked(mixer.hooks(mixer.matrices)), torch.set_grad_enabled(learns):
                hidden = view.through(index, hidden, functools.partial(attend, index))
        return self.model.stack.normalize(hidden)[0]

    def drill(self, recording: Recording, recorded: Quiz, quiz: Quiz, exercise: Exercise, weight: float = 0) -> Drilled:
        """`quiz` has the backdrop of `recorded`, the quiz that the recording was made from."""
        row, view = quiz.row, View(self.model, self.rotaries[True], quiz.row, exercise.student, exercise.queries)
        scored = row.answer[0, exercise.queries + 1]
        answers = exercise.queries[scored] + 1
        labels, weights = (x[0, answers].to(self.model.device) for x in (row.ids, row.weights))
        with self.model.running(self.lessons.target), torch.set_grad_enabled(bool(weight)):
            features = self.features(view, recording, *(each.backdrop.nonzero()[:, 0] for each in (recorded, quiz)))
            loss, _, correct = self.model.scored(features[scored], Targets(labels, weights, Smoothing()))
        trained = [self.module.each[index].matrices for index in self.rescaled if index >= self.first_drilled]
        gradients = torch.autograd.grad(loss * weight, trained) if weight and trained else ()
        asked = row.documents[0, answers]
        right = 1 - len(asked[~correct.cpu()].unique()) / len(asked.unique())
        return Drilled(loss.item(), right, list(zip(trained, gradients, strict=False)))

    def practise(self, pool: Pool, lessons: Lessons, number: int, weight: float) -> np.ndarray:
        """Returns the transfer loss, the drill's loss and accuracy, and the tokens that they read."""
        own, rng = self.settings.distil, np.random.default_rng([lessons.seed, 2, number])
        exercises, drills = [], []
        for kind, on_drills in [*KINDS.items()] * TRANSFERS_A_STEP:
            texts = [each for each in pool.texts if kind == "short" or not holds_conversations(each.row)]
            if rows := (texts if rng.random() >= on_drills else []) or [*pool.drills.values()] or texts:
                recording = rows[rng.integers(len(rows))]
                share = own.long_weight if kind == "long" else 1
                share *= (own.chat_weight if holds_conversations(recording.row) else 1) / TRANSFERS_A_STEP
                exercises.append((recording, lessons.exercise(recording.row, kind, rng), share))
        if pool.drills:
            backdrop = list(pool.drills)[number % len(pool.drills)]
            quiz = lessons.quiz(backdrop, rng)
            drills.append((pool.drills[backdrop], lessons.quiz(backdrop), quiz, lessons.answering(quiz, rng)))
        transfer, drilled = devices.side_by_side(
            lambda: sum(share * self.transfer(row, asked, share * weight) for row, asked, share in exercises),
            lambda: [self.drill(*given, own.drill_weight * weight) for given in drills],
        )
        loss, accuracy, gradients = drilled[0] if drilled else Drilled(0, 0, [])
        for matrices, gradient in gradients:
            matrices.grad += gradient  # only now, so that the order of the sums never varies
        read = [each[1] for each in exercises] + [each[-1] for each in drills]
        return np.array([transfer, loss, accuracy, sum(len(each.student.positions) for each in read)])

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
        rows = range(self.settings.validation_rows)
        pool = self.recorded(self.held_out, rows, rows, student=True)
        transfer, drill, right, _ = np.mean(
            [self.practise(pool, self.held_out, number, 0) for number in rows], 0
        ).tolist()
        return {
            "validation_loss": transfer + self.settings.distil.drill_weight * drill,
            "validation_drill_accuracy": right,
        }
