"""Retrieval trials at true length: the model generates, and only what it generates is scored."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longctx.config.sections.gate import GateSettings
from longctx.config.suites import Suite
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.evals.intervals import proportion_interval
from longctx.evals.planting import planted, sentence_start
from longctx.evals.result import right_by_depth
from longctx.examples.needles import Prompter, Task
from longctx.model.branches import Spans
from longctx.model.decode import Decoder
from longctx.runtime import console, processes

Generate = Callable[[torch.Tensor, int, list[int]], list[int]]
"""From a prompt, a count and the stop tokens to the new tokens."""

EFFECTIVE_SHARE = 0.85
CONTROL_LENGTH = 512
WHOLE, SPLICED = "whole", "spliced"


@dataclass(frozen=True)
class Trial:
    length: int
    index: int
    depth: float
    control: bool = False
    """The needles are left out, so a right answer would mean that the test leaks."""


def plan_trials(suite: Suite, lengths: Sequence[int], trials: int | None = None) -> list[Trial]:
    planned = [Trial(min(*lengths, CONTROL_LENGTH), index, 0.0, control=True) for index in range(suite.control_trials)]
    for length in sorted(set(lengths)):
        count = trials or suite.trials_at(length)
        depths = np.linspace(*suite.depths, count).tolist() if count > 1 else [sum(suite.depths) / 2]
        planned += [Trial(length, index, depth) for index, depth in enumerate(depths)]
    return planned


def gate_trials(suite: Suite, gate: GateSettings, window: int) -> list[Trial]:
    return plan_trials(suite, [window, *(length for length in gate.lengths if length < window)], gate.trials)


def is_correct(suite: Suite, generated: str, expected: Sequence[str]) -> bool:
    """The first things named must be exactly the expected ones: listing every candidate earns nothing."""
    names = "|".join(map(re.escape, sorted(suite.names, key=len, reverse=True)))
    found = re.findall(rf"\b(?:{names})\b" if suite.kind == "tracking" else r"\d+", generated)
    return sorted(found[: len(expected)]) == sorted(expected)


@dataclass(frozen=True)
class Draw:
    """A trial's random choices."""

    task: Task
    needles: list[np.ndarray]
    offsets: list[int]
    """The haystack tokens before each needle."""
    count: int
    """The haystack tokens in all."""
    start: int
    """Where a haystack of real text begins."""


@dataclass(frozen=True)
class Evaluator:
    """It gives every trial a whole prompt of its own."""

    prompter: Prompter
    seed: int
    haystack: Corpus | None = None
    """Real text to hide the needles in, repeated if need be. Otherwise the suite's filler is used."""

    def draw(self, trial: Trial) -> Draw:
        """The prompt leaves just the room for the answer: together they are exactly `trial.length` tokens."""
        suite, rng = self.prompter.suite, np.random.default_rng([self.seed, trial.length, trial.index, trial.control])
        task = self.prompter.task(rng, for_gate=True)
        needles = [] if trial.control else task.needles
        count = trial.length - suite.spare_tokens - task.size + sum(map(len, task.needles)) - sum(map(len, needles))
        if count < 0:
            raise LongctxError(
                f"{trial.length} tokens are too few for {suite.name}, which needs {trial.length - count}."
            )
        start = 0 if self.haystack is None else int(rng.integers(len(self.haystack)))
        depths = [*np.sort(rng.uniform(0, trial.depth, task.asked)), trial.depth]
        depths += [*np.sort(rng.uniform(trial.depth, 1, len(task.needles) - len(depths)))]
        return Draw(task, needles, [round(depth * count) for depth in depths[: len(needles)]], count, start)

    def filler(self, start: int, count: int) -> np.ndarray:
        if self.haystack is None:
            return np.resize(self.prompter.filler, count)
        return self.haystack.ids((start + np.arange(count)) % len(self.haystack))

    def document(self, draw: Draw, extra: int = 0) -> tuple[np.ndarray, Spans]:
        """All that comes before the question, with `extra` tokens more of the haystack, and the needles' spans."""
        haystack = self.filler(draw.start, draw.count + extra)
        places = [sentence_start(self.prompter.tokenizer, haystack[: draw.count], at) for at in draw.offsets]
        return planted(draw.task.head, haystack, draw.needles, places)

    def prompt(self, trial: Trial) -> tuple[np.ndarray, Task]:
        draw = self.draw(trial)
        return np.concatenate([self.document(draw)[0], draw.task.tail]), draw.task

    def scored(self, trial: Trial, task: Task, tokens: list[int], kind: str = WHOLE) -> dict[str, Any]:
        answer = self.prompter.tokenizer.decode(tokens)
        correct = is_correct(self.prompter.suite, answer, task.expected)
        return {**vars(trial), "kind": kind, "expected": task.expected, "answer": answer, "correct": correct}

    def run(self, generate: Generate, trial: Trial) -> dict[str, Any]:
        (prompt, task), stop = self.prompt(trial), self.prompter.stops
        return self.scored(trial, task, generate(torch.from_numpy(prompt), trial.length - len(prompt), stop))

    def groups(self, generate: Generate, trials: Sequence[Trial]) -> list[list[Trial]]:
        """The trials in order, divided into those that share a prefill."""
        return [[trial] for trial in trials]

    def run_group(self, generate: Generate, group: Sequence[Trial]) -> list[dict[str, Any]]:
        return [self.run(generate, trial) for trial in group]

    def run_all(
        self,
        generate: Generate,
        trials: Sequence[Trial],
        done: list[dict[str, Any]],
        after_round: Callable[[], None] = lambda: None,
    ) -> None:
        """Append to `done` the results of the trials that it lacks, sharing them among the processes."""
        groups, read = self.groups(generate, trials[len(done) :]), 0

        def report(share: float) -> None:
            advance(read + share * tokens, f"reading {batch[0][-1].length:,} tokens")

        if isinstance(generate, Decoder):
            generate.report = report
        with console.progress(self.prompter.suite.name, sum(group[-1].length for group in groups)) as advance:
            for at in range(0, len(groups), processes.count()):
                batch = groups[at : at + processes.count()]
                tokens, length = sum(group[-1].length for group in batch), batch[-1][-1].length
                done += itertools.chain(*processes.share(functools.partial(self.run_group, generate), batch))
                right = [row["correct"] for row in done if row["length"] == length and not row["control"]]
                advance(read := read + tokens, f"{sum(right)}/{len(right)} at {length:,}")
                after_round()


def tally_row(length: int, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    correct = sum(row["correct"] for row in rows)
    interval = proportion_interval(correct, len(rows))
    return {
        "length": length,
        "trials": len(rows),
        "correct": correct,
        "accuracy": correct / len(rows),
        "interval": interval,
    }


def tally(trials: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A row for each length, and one for the control."""
    real, controls = [t for t in trials if not t["control"]], [t for t in trials if t["control"]]
    rows = []
    for length in sorted({t["length"] for t in real}):
        own = [t for t in real if t["length"] == length]
        spliced = sum(t.get("kind") == SPLICED for t in own)
        rows.append(tally_row(length, own) | {"by_depth": right_by_depth(own), "spliced": spliced})
    return rows, tally_row(controls[0]["length"], controls)


def failures(results: Sequence[dict[str, Any]], control: dict[str, Any], min_accuracy: float) -> list[str]:
    found = [
        f"accuracy at {row['length']:,} tokens is {row['correct']}/{row['trials']}, below {min_accuracy:g}"
        for row in results
        if row["accuracy"] < min_accuracy
    ]
    return [*found, "the control was answered without its needle"] if control["correct"] else found


def fails_by_splicing(trials: Sequence[dict[str, Any]], min_accuracy: float) -> bool:
    """Whether the suite fails, and would pass if whole prompts found the keys that the spliced ones missed."""
    at_best = [trial | {"correct": True} if trial.get("kind") == SPLICED else trial for trial in trials]
    return bool(failures(*tally(trials), min_accuracy)) and not failures(*tally(at_best), min_accuracy)


def effective_length(results: Sequence[dict[str, Any]]) -> int | None:
    """The length up to which all keep 85% of the shortest's score. One length, or a score under half, gives none."""
    if len(results) < 2 or results[0]["accuracy"] < 1 / 2:
        return None
    least = EFFECTIVE_SHARE * results[0]["accuracy"] - 1e-9
    return max(row["length"] for row in itertools.takewhile(lambda row: row["accuracy"] >= least, results))
