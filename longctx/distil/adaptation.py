"""What a search's candidate is worth once the adapters have had a few steps to follow it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from longctx.distil.objective import Distillation
from longctx.distil.positions import PositionMap
from longctx.distil.samples import FOR_SEQUELS, far_sample
from longctx.model.hooks import hooked
from longctx.rope.factors import RopeFactors

PASSAGES_A_SCORE = 4
_ANY_TOKENS = replace(FOR_SEQUELS, key_tokens=0.0)


class Adaptation:
    """Every candidate starts from the objective's adapters as they are now, and sees the same samples."""

    def __init__(self, objective: Distillation, steps: int) -> None:
        self.objective, self.steps, own = objective, steps, objective.settings.distil
        self._rows = objective.record(objective.data, range(own.text_rows), range(0))
        objective.calibrate(self._rows)
        held_out = replace(objective.held_out, settings=objective.settings.model_copy(update={"full_span_share": 1.0}))
        self._held_out = objective.record(held_out, range(own.text_rows), range(0))
        self._start = objective.module.matrices()
        self._adapted: dict[tuple[RopeFactors, int], dict[str, Tensor]] = {}

    def _adapt(self, factors: RopeFactors, blocks: int) -> None:
        """Give the student these factors, and its adapters after that many blocks of steps."""
        objective = self.objective
        objective.student.student_rotary.install(factors)
        if known := self._adapted.get((factors, blocks)) if blocks else self._start:
            objective.module.load_state_dict(known, strict=False)
            return
        self._adapt(factors, blocks - 1)
        optimizer = objective.optimizer()
        for step in range(self.steps):
            number = (blocks - 1) * self.steps + step
            # The rate falls within each block, or the noise of its last step would hide the factors' effect.
            optimizer.param_groups[0]["lr"] = objective.settings.lr * min(1, 2 * (1 - step / self.steps))
            objective.step_losses(self._rows, number, 1, with_drill=False)
            optimizer.step()
            optimizer.zero_grad()
        self._adapted[factors, blocks] = objective.module.matrices()

    def loss(self, factors: RopeFactors, blocks: int, draw: int) -> float:
        """The log of the student's perplexity over the teacher's, on tokens as the teacher would write them.

        Each held-out sequel is read twice: with its passage far back in the target, and as a short input.
        """
        self._adapt(factors, blocks)
        rows, student, losses = self._held_out, self.objective.student, []
        rng = np.random.default_rng([rows.data.seed, 4, draw])
        with torch.no_grad(), hooked(self.objective.module.hooks(0)):
            for number in range(draw * PASSAGES_A_SCORE, (draw + 1) * PASSAGES_A_SCORE):
                cached = rows.texts[number % len(rows.texts)]
                far, row = far_sample(rows.data, cached, rows.texts, _ANY_TOKENS, rng), cached.row.batch
                near = replace(
                    far,
                    slots=cached.start + torch.arange(row.length),
                    documents=row.documents[0],
                    queries=far.queries - len(far.slots) + row.length,
                    student=PositionMap.unweighted(row.positions[0]),
                )
                losses += [student.sequel_loss(rows.cache, sample, cached) for sample in (far, near)]
        return float(torch.stack(losses).mean())
