"""The `distil` objective: attention transfer from the base model, and recall drills.

Transfer matches each layer's attention output to the teacher's, given the teacher's input to that layer. That needs
no backward pass through the stack, and gives a whole vector of signal for each token and layer.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from longctx.batch import Batch
from longctx.data.lessons import Lesson, Lessons
from longctx.model.language import LanguageModel
from longctx.model.mixers import Mixers, attention_modules, hooked
from longctx.runtime import processes
from longctx.train.preconditioned import Preconditioned

_CALIBRATION_LESSONS = (0, 3)
_QUERY_BLOCK = 256
REPLAY_LAG = 4
"""Steps between two uses of a row. It is not a multiple of three, so a step's rows are of unlike kinds."""


@dataclass(frozen=True)
class LayerRecord:
    """What the teacher's attention was given and what it gave."""

    given: Tensor
    output: Tensor
    stream: Tensor
    """The mean square of the residual stream, against which an error is large or small."""


@torch.no_grad()
def record(teacher: LanguageModel, batch: Batch) -> list[LayerRecord]:
    records: list[LayerRecord] = []
    streams: list[Tensor] = []

    def keep(_module: Any, arguments: tuple[Tensor, ...], named: dict[str, Tensor], result: tuple[Tensor, ...]) -> None:
        given = arguments[0] if arguments else named["hidden_states"]
        records.append(LayerRecord(given, result[0], streams.pop()))

    def measure(_layer: Any, arguments: tuple[Tensor, ...]) -> None:
        streams.append(arguments[0].float().square().mean(-1))

    handles = [layer.register_forward_pre_hook(measure) for layer in teacher.model.base_model.layers]
    handles += [each.register_forward_hook(keep, with_kwargs=True) for each in attention_modules(teacher.model)]
    with hooked(handles), torch.enable_grad():  # nothing in it trains, but a pass without gradients runs in chunks
        teacher.hidden_states(batch)
    return records


def transfer_loss(student: LanguageModel, batch: Batch, records: Sequence[LayerRecord], weight: float = 0) -> float:
    """The summed relative error of the layers. With a `weight`, its gradient is added a layer at a time."""
    assert student.stack is not None
    batch, total = batch.to(student.device), torch.zeros((), device=student.device)
    call = student.call_for(batch)
    for index, (attention, kept) in enumerate(zip(attention_modules(student.model), records, strict=True)):
        with student.running(int(batch.positions.max()) + 1), torch.set_grad_enabled(bool(weight)):
            output = attention(kept.given, **student.stack.arguments(index, kept.given, batch, call))[0]
            scale = kept.stream + kept.output.float().square().mean(-1)
            loss = ((output.float() - kept.output).square().mean(-1) / scale).mean()
        if weight:
            (loss * weight).backward()
        total += loss.detach()
    return float(total)


class Distillation:
    """Use it inside `mixers.attached(student.model)`."""

    def __init__(
        self, student: LanguageModel, teacher: LanguageModel, lessons: Lessons, held_out: Lessons, steps: int
    ) -> None:
        self.student, self.teacher = student, teacher
        self.lessons, self.held_out = lessons, held_out
        self.steps = steps
        if student.device.type == "cpu":  # its masked kernel skips nothing, so smaller blocks waste less on the future
            student.query_block = teacher.query_block = _QUERY_BLOCK
        self.settings = lessons.settings
        self.module = Mixers(student.model).to(student.device)
        with self.module.calibrating(teacher.model), torch.no_grad():
            for number in _CALIBRATION_LESSONS:
                teacher.hidden_states(lessons.lesson(number).teacher)
        self._transferred = self.module.part("transfer")
        self._drilled = self.module.part("drill", int(self.settings.distil.drill_from * self.module.depth))
        self._own_rows = range(processes.state().process_index, self.settings.batch_rows, processes.count())
        self.kept: dict[int, list[LayerRecord]] = {}

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> int:
        return step

    def optimizer(self) -> torch.optim.Optimizer:
        drills = {"params": self._drilled, "focused": True, "rate": self.settings.distil.drill_rate}
        return Preconditioned([{"params": self._transferred}, drills], self.settings.lr)

    def _weight(self, lesson: Lesson) -> float:
        return self.settings.distil.long_weight if lesson.long else 1.0

    def _transfer(self, step: int) -> tuple[float, int]:
        """On the step's own rows, and again on some earlier ones. After a resume their records are made again."""
        rows, oldest = self.settings.batch_rows, step - REPLAY_LAG * self.settings.distil.replays
        self.kept = {number: kept for number, kept in self.kept.items() if number >= oldest * rows}
        self.module.train_only(self._transferred)
        losses, tokens = [], 0
        for earlier in range(step, max(oldest, 0) - 1, -REPLAY_LAG):
            for number in (earlier * rows + row for row in self._own_rows):
                lesson = self.lessons.lesson(number)
                if number not in self.kept:
                    self.kept[number] = record(self.teacher, lesson.teacher)
                weight = self._weight(lesson)
                losses.append(weight * transfer_loss(self.student, lesson.student, self.kept[number], weight / rows))
                tokens += lesson.student.ids.numel()
        return sum(losses[: len(self._own_rows)]), tokens

    def drill(self, step: int) -> tuple[float, float, int]:
        self.module.train_only(self._drilled)
        loss, right, tokens = 0.0, 0.0, 0
        for row in self._own_rows:
            batch = self.lessons.drill(step * self.settings.batch_rows + row)
            scores = self.student(batch)
            (scores.loss / self.settings.batch_rows).backward()
            loss += scores.loss.item()
            right += _share_right(batch, scores.correct)
            tokens += batch.length
        return loss, right, tokens

    def gradient(self, accelerator: Accelerator, _prepared: Any, step: int) -> dict[str, float]:
        transfer, transferred = self._transfer(step)
        drills = self.settings.distil.drills and step % self.settings.distil.drill_every == 0
        drill, right, drilled = self.drill(step) if drills else (0.0, 0.0, 0)
        self.module.requires_grad_(True)
        for parameter in self.module.parameters() if accelerator.num_processes > 1 else ():
            if parameter.grad is not None:
                parameter.grad = accelerator.reduce(parameter.grad, "sum")
        sums = torch.tensor([transfer, drill, right, transferred + drilled], device=accelerator.device)
        *means, tokens = accelerator.reduce(sums, "sum").tolist()
        transfer, drill, right = (total / self.settings.batch_rows for total in means)
        figures = {"loss": _combined(transfer, drill), "transfer_loss": transfer, "tokens": int(tokens)}
        return figures | ({"drill_loss": drill, "drill_accuracy": right} if drills else {})

    @functools.cached_property
    def _held_out_records(self) -> list[list[LayerRecord]]:
        return [record(self.teacher, self.held_out.lesson(n).teacher) for n in range(self.settings.validation_rows)]

    @torch.no_grad()
    def validate(self, _prepared: Any) -> dict[str, float]:
        count, transfer, drill, right = self.settings.validation_rows, 0.0, 0.0, 0.0
        for number, records in enumerate(self._held_out_records):
            lesson = self.held_out.lesson(number)
            transfer += self._weight(lesson) * transfer_loss(self.student, lesson.student, records) / count
            if self.settings.distil.drills:
                batch = self.held_out.drill(number)
                scores = self.student(batch)
                drill += scores.loss.item() / count
                right += _share_right(batch, scores.correct) / count
        return {"validation_loss": _combined(transfer, drill), "validation_drill_accuracy": right}


def _combined(transfer: float, drill: float) -> float:
    """One figure to watch and stop by. Each loss has its own parameters, so this does not weigh the training."""
    return transfer + drill / 200


def _share_right(batch: Batch, correct: Tensor) -> float:
    asked = batch.documents[batch.answer]
    return 1 - len(asked[~correct.cpu()[batch.answer]].unique()) / len(asked.unique())
