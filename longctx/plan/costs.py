"""The cost of each phase, in the unit of the `Pace`: seconds or operations."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from longctx.config.sections.gate import GateSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import TrainSettings
from longctx.config.suites import load_suite
from longctx.data.questions import read_questions
from longctx.distil.adaptation import PASSAGES_A_SCORE
from longctx.distil.dataset import haystack_tokens
from longctx.distil.objective import CALIBRATING_ROWS
from longctx.evals import drift, mixed, mixed_haystack, passes, questions, retrieval, splicing
from longctx.evals.context import Layout
from longctx.examples import prompts
from longctx.plan.pace import Pace
from longctx.runtime import processes
from longctx.search.run import Problem, most_work

_ANSWER_TOKENS, _QUESTION_TOKENS, _NEEDLE_TOKENS, _CHARACTERS_A_TOKEN = 8, 16, 24, 4
_ADAPTED_SEEDS = 6
_LOADS_A_STAGE = 8
"""Loading, saving and checking weights, in units of one load."""
_SUSTAINED = 1.18
"""Minutes of work run slower than a few seconds of it, most of all on a shared CPU."""


@dataclass(frozen=True)
class Costs:
    pace: Pace
    base_window: int
    chat: bool = False
    """The tokenizer has a chat template."""

    def _decoding(self, rows: float, tokens: float, length: int) -> float:
        return tokens * self.pace.decode + self.pace.branches(rows * tokens, length)

    def prompts(self, count: int, length: int, scored: int = 1) -> float:
        """Each has a prefill of its own."""
        return math.ceil(count / processes.count()) * (self.pace.prefill(length) + scored * self.pace.head)

    def suite(self, gate: GateSettings, window: int) -> float:
        suite, rounds, spliced = load_suite(gate.suite), [], {}
        for length in sorted({window, *(each for each in gate.lengths if each < window)}):
            count = gate.trials or suite.trials_at(length)
            if gate.whole_trials or length <= splicing.LONGEST_WHOLE:
                # In filler, a whole trial shares its start with the one before it, up to that one's needle.
                shared = np.append(0, np.linspace(0, 1, count)[:-1]) * (gate.haystack == "filler") * length
                rounds += [self.pace.prefill(length, at) + self._decoding(1, _ANSWER_TOKENS, length) for at in shared]
            else:
                spliced[length] = count
        for _, alike in itertools.groupby(spliced, lambda length: length > self.base_window):
            lengths = list(alike)
            count = sum(spliced[each] for each in lengths)
            needles = suite.keys * suite.values * 2 * (_NEEDLE_TOKENS + splicing.MARGIN)
            asking = self._asking(count, _ANSWER_TOKENS, lengths[-1])
            rounds.append(asking + self.pace.branches(count * needles, lengths[-1]))
        short = min(window, retrieval.CONTROL_LENGTH)
        control = suite.control_trials * (self.pace.prefill(short) / 2 + self._decoding(1, _ANSWER_TOKENS, short))
        return _SUSTAINED * max(*rounds, (sum(rounds) + control) / processes.count())

    def _passes(self, count: int, gate: GateSettings, length: int) -> float:
        total, near = 0.0, min(length, self.base_window)
        for sets in (documents := passes.sets_by_document(count, length, self.base_window)):
            blocks, size = passes.tail_blocks(len(sets), length, near)
            total += self._asking(len(sets) * gate.recall.facts, _ANSWER_TOKENS, length)
            total += blocks * size * self.pace.head
            if gate.far_loss.enabled and near < length:
                total += blocks * (self.pace.prefill(near) + size * self.pace.head)
        return total / min(len(documents), processes.count())

    def _context(self, passages: int, length: int) -> float:
        layout = Layout(length, self.base_window)
        prefills = layout.haystacks(passages) * self.pace.prefill(length - layout.sequel)
        both_kinds = 2 * (prefills + self.pace.branches(2 * passages * layout.sequel, length))
        return both_kinds / min(layout.haystacks(passages), processes.count())

    def _asking(self, count: float, answer_tokens: int, length: int) -> float:
        asking = self.pace.prefill(length) + self.pace.branches(count * _QUESTION_TOKENS, length)
        return asking + self._decoding(count, answer_tokens, length)

    def _questions(self, gate: GateSettings, window: int) -> float:
        total, answer = 0.0, questions.SPARE_TOKENS[self.chat and gate.questions.chat]
        for text, asked in read_questions(gate.questions.file or "").by_document.items():
            if (size := len(text) // _CHARACTERS_A_TOKEN) <= window:
                placed = len(gate.questions.depths) * (size <= self.base_window)
                total += max(placed, 1) * self._asking(len(asked), answer, window if placed else size)
                total += self._asking(len(asked), answer, min(size, self.base_window))
        return total

    def measurements(self, gate: GateSettings, window: int) -> float:
        pace, lengths = self.pace, (window, self.base_window)
        texts = max(gate.recall.texts * gate.recall.enabled, gate.far_loss.texts * gate.far_loss.enabled)
        total = sum(self._passes(texts, gate, length) for length in lengths) if texts else 0
        if gate.context.enabled:
            total += sum(self._context(gate.context.passages, length) for length in lengths)
        if gate.questions.enabled:
            total += self._questions(gate, window)
        if gate.drift.enabled:
            length, rows = min(gate.drift.length, self.base_window), len(prompts.HELD_OUT)
            total += 2 * 3 * gate.drift.windows * (pace.prefill(length) + 1.5 * length * pace.head)
            total += 2 * self.chat * self._decoding(2 * rows, drift.CHAT_TOKENS, drift.CHAT_TOKENS)
        return _SUSTAINED * total

    def saved_by_mixing(self, gate: GateSettings, window: int, with_suite: bool = False) -> float:
        """Of `measurements`, and `with_suite` of `suite` too."""
        if not mixed.is_wanted(gate, window, self.base_window):
            return 0
        ending = self.pace.prefill(window, window - min(self.base_window, mixed_haystack.CODE_ENDING))
        return _SUSTAINED * ((2 + (with_suite and mixed.holds_suite(gate))) * self.pace.prefill(window) - ending)

    def gate(self, gate: GateSettings, window: int) -> float:
        return self.suite(gate, window) + self.measurements(gate, window) - self.saved_by_mixing(gate, window, True)

    def adapted_search(self, settings: SearchSettings, train: TrainSettings) -> float:
        """Each seed and child trains for one window, and at most half of them go on each time the windows double."""
        pace, own, (_, mutations, crossovers) = self.pace, train.distil, settings.brood
        entrants = _ADAPTED_SEEDS + settings.generations * (mutations + crossovers)
        blocks = entrants * (1 + math.log2(settings.windows) / 2) + settings.windows
        scores = blocks + (settings.generations + 1) * settings.windows + 3 * settings.select_windows
        steps = blocks * settings.adaptation_steps * (pace.step_row + pace.update)
        rows = 2 * own.text_rows + 1.5 * CALIBRATING_ROWS
        return _SUSTAINED * (steps + scores * PASSAGES_A_SCORE * pace.step_row / 2 + rows * pace.record)

    def search(self, settings: SearchSettings, span: int, train: TrainSettings) -> float:
        """An upper bound: it takes no account of early stopping or of the search's own time budget."""
        if settings.space == "YaRN":
            return 0
        if settings.adaptation_steps:
            return self.adapted_search(settings, train)
        real = settings.real_tokens(span)
        longest = span if settings.confirm else real
        fitted = settings.rows * (self.pace.prefill(real) + (settings.positions or real) * self.pace.head)
        final = self.pace.prefill(longest) + min(longest, settings.confirm_positions) * self.pace.head
        return fitted * most_work(Problem.like(settings, refines=real < longest), settings, final / fitted)

    def training(self, settings: TrainSettings, steps: float, target: int | None) -> float:
        pace, own = self.pace, settings.distil.for_window(self.base_window, target or 0)
        if settings.objective != "distil":
            row = settings.row_tokens(self.base_window, target)
            return 3 * steps * settings.batch_rows * (pace.prefill(row) + row * pace.head)
        row, window = min(settings.skip_tokens, self.base_window), settings.distil.teacher_window(self.base_window)
        haystack = haystack_tokens(row, own.haystack_scale, window) / haystack_tokens(row, 1, window)
        rows = min(own.text_rows, steps) + min(own.drill_rows, steps) * bool(own.drills) * haystack / 3
        recorded = own.rounds(int(steps)) * rows + 1.5 * min(own.text_rows, steps, CALIBRATING_ROWS)
        step_row = pace.step_row + pace.drill * own.drills / own.drill_every
        step = math.ceil(settings.batch_rows / processes.count()) * step_row + pace.update
        return _SUSTAINED * (steps * step + recorded * pace.record)

    def around_training(self, settings: TrainSettings) -> float:
        """Loading and saving, and one validation."""
        pace, facts = self.pace, settings.distil.for_window(self.base_window).drills
        row = 1.3 * pace.record + (pace.step_row + pace.drill * facts) / 2
        return _LOADS_A_STAGE * pace.load + settings.validation_rows * row

    def own_text(self, settings: TrainSettings) -> float:
        """The base writes it once a run."""
        own = settings.distil
        tokens = min(own.sample_tokens, self.base_window) * bool(own.sample_rows and own.sample_share)
        return 1.2 * self._decoding(own.sample_rows, tokens, tokens or 1)
