"""Many retrieval trials for one prefill.

The prefill is the prompt of one whole trial. Each other trial runs its own tokens against that cache, around its
needles and over the whole trial's, and asks where its length ends. The haystack further on has not seen its needles.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from longctx.evals.retrieval import SPLICED, WHOLE, Draw, Evaluator, Generate, Trial
from longctx.model.branches import Branch, Spans
from longctx.model.decode import Decoder

LONGEST_WHOLE = 512
"""Up to this length a prefill costs little more than its answer, so every trial is whole."""
MARGIN = 16
"""Tokens on each side of a needle that are run with it."""


def _question_start(draw: Draw) -> int:
    return len(draw.task.head) + draw.count + sum(map(len, draw.needles))


def whole_trial(group: Sequence[Trial]) -> Trial:
    """The first of the longest."""
    return max(group, key=lambda trial: trial.length)


class SplicingEvaluator(Evaluator):
    def groups(self, generate: Generate, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Lengths share a cache if they use the same set of factors. A model without a `Stack` has no cache."""
        if not isinstance(generate, Decoder) or generate.model.stack is None:
            return super().groups(generate, trials)
        switch = generate.model.rotary.geometry.switch

        def shared(trial: Trial) -> Any:
            return trial if trial.length <= LONGEST_WHOLE else trial.length > switch

        return [list(group) for _, group in itertools.groupby(trials, shared)]

    def _spliced(self, draw: Draw, planted: Spans) -> Branch:
        """The trial's own whole prompt, but only around its needles and where the `planted` ones are."""
        own, needles = self.document(draw)
        is_run = np.zeros(len(own), bool)
        for low, high in [*planted, *((max(0, low - MARGIN), high + MARGIN) for low, high in needles)]:
            is_run[low:high] = True
        spans = np.flatnonzero(np.diff(is_run, prepend=False, append=False)).reshape(-1, 2).tolist()
        splices = tuple((low, torch.from_numpy(own[low:high].copy())) for low, high in spans)
        return Branch(torch.from_numpy(draw.task.tail), start=len(own), splices=splices)

    def prefilled(self, group: Sequence[Trial]) -> tuple[np.ndarray, Spans]:
        """The whole trial's document, as far as any of the group reads it, and its needles' spans."""
        whole, end = self.draw(whole_trial(group)), max(_question_start(self.draw(trial)) for trial in group)
        return self.document(whole, end - _question_start(whole))

    def run_group(self, generate: Generate, group: Sequence[Trial]) -> list[dict[str, Any]]:
        if len(group) == 1:
            return super().run_group(generate, group)
        assert isinstance(generate, Decoder)
        return self.run_spliced(generate, group)

    def run_spliced(self, generate: Decoder, group: Sequence[Trial], masked: Spans = ()) -> list[dict[str, Any]]:
        """No trial sees the `masked` spans of the document."""
        total, draws = group[-1].length, [self.draw(trial) for trial in group]
        whole, ends = draws[group.index(whole_trial(group))], list(map(_question_start, draws))
        document, planted = self.prefilled(group)
        branches = [
            Branch(torch.from_numpy(draw.task.tail), masked, end)
            if draw is whole
            else replace(self._spliced(replace(draw, start=whole.start), planted), masked=masked)
            for draw, end in zip(draws, ends, strict=True)
        ]
        counts = [trial.length - end - len(each.ids) for trial, end, each in zip(group, ends, branches, strict=True)]
        answers = generate.answers(torch.from_numpy(document), branches, counts, self.prompter.stops, total)
        return [
            self.scored(trial, draw.task, tokens, WHOLE if draw is whole else SPLICED)
            for trial, draw, tokens in zip(group, draws, answers, strict=True)
        ]
