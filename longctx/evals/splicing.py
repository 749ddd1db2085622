"""Many retrieval trials for one prefill.

The prefill is the prompt of one whole trial. Each other trial masks that one's needles, runs its own at their depths
against the cache, and asks its question where its length ends. The haystack after a spliced needle has not seen it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from longctx.data.stops import stop_tokens
from longctx.evals.planting import sentence_start
from longctx.evals.retrieval import SPLICED, WHOLE, Draw, Evaluator, Generate, Trial
from longctx.model.branches import Branch, Spans
from longctx.model.decode import Decoder

LONGEST_WHOLE = 512
"""Up to this length a prefill costs little more than its answer, so every trial is whole."""


def _question_start(draw: Draw) -> int:
    return len(draw.task.head) + draw.count + sum(map(len, draw.needles))


class SplicingEvaluator(Evaluator):
    def groups(self, generate: Generate, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Lengths share a cache if they use the same set of factors. A model without a `Stack` has no cache."""
        if not isinstance(generate, Decoder) or generate.model.stack is None:
            return super().groups(generate, trials)
        switch = generate.model.rotary.geometry.switch

        def shared(trial: Trial) -> Any:
            return trial if trial.length <= LONGEST_WHOLE else trial.length > switch

        return [list(group) for _, group in itertools.groupby(trials, shared)]

    def _spliced(self, draw: Draw, document: np.ndarray, planted: Spans) -> Branch:
        head, end = len(draw.task.head), _question_start(draw)
        splices, taken, earliest = [], 0, head
        for needle, offset in zip(draw.needles, draw.offsets, strict=True):
            start = max(earliest, head + sentence_start(self.prompter.tokenizer, document[head:end], offset + taken))
            splices.append((start, torch.from_numpy(needle)))
            taken, earliest = taken + len(needle), start + len(needle)
        return Branch(torch.from_numpy(draw.task.tail), planted, end, tuple(splices))

    def run_group(self, generate: Generate, group: Sequence[Trial]) -> list[dict[str, Any]]:
        if len(group) == 1:
            return super().run_group(generate, group)
        assert isinstance(generate, Decoder)
        total, draws = group[-1].length, [self.draw(trial) for trial in group]
        whole = next(draw for trial, draw in zip(group, draws, strict=True) if trial.length == total)
        ends = list(map(_question_start, draws))
        document, planted = self.document(whole, max(ends) - _question_start(whole))
        branches = [self._spliced(draw, document, planted) for draw in draws]
        branches = [
            replace(branch, masked=(), splices=()) if draw is whole else branch
            for draw, branch in zip(draws, branches, strict=True)
        ]
        counts = [trial.length - end - len(each.ids) for trial, end, each in zip(group, ends, branches, strict=True)]
        stop = stop_tokens(self.prompter.tokenizer)
        answers = generate.answers(torch.from_numpy(document), branches, counts, stop, total)
        return [
            self.scored(trial, draw.task, tokens, WHOLE if draw is whole else SPLICED)
            for trial, draw, tokens in zip(group, draws, answers, strict=True)
        ]
