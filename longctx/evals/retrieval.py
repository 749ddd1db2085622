"""Retrieval trials at true length: the model generates, and only what it generates is scored."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.config.suites import Suite
from longctx.data.corpus import Corpus
from longctx.data.stops import stop_tokens
from longctx.errors import LongctxError
from longctx.evals.intervals import proportion_interval
from longctx.examples.needles import Prompter, Task
from longctx.runtime import console, processes

Generate = Callable[[torch.Tensor, int, list[int]], list[int]]
"""From a prompt, a count and the stop tokens to the new tokens."""

EFFECTIVE_SHARE = 0.85
CONTROL_LENGTH = 512
_SENTENCE_TOKENS = 32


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


def is_correct(suite: Suite, generated: str, expected: Sequence[str]) -> bool:
    """The first things named must be exactly the expected ones: listing every candidate earns nothing."""
    names = "|".join(map(re.escape, sorted(suite.names, key=len, reverse=True)))
    found = re.findall(rf"\b(?:{names})\b" if suite.kind == "tracking" else r"\d+", generated)
    return sorted(found[: len(expected)]) == sorted(expected)


def sentence_start(tokenizer: PreTrainedTokenizerBase, haystack: np.ndarray, place: int) -> int:
    """Back up to the end of a sentence, if one is near."""
    for at in range(place, max(place - min(_SENTENCE_TOKENS, len(haystack) // 8), 0), -1):
        if tokenizer.decode(haystack[at - 1 : at]).endswith("."):
            return at
    return place


@dataclass(frozen=True)
class Evaluator:
    prompter: Prompter
    seed: int
    haystack: Corpus | None = None
    """Real text to hide the needles in, repeated if need be. Otherwise the suite's filler is used."""

    def prompt(self, trial: Trial) -> tuple[np.ndarray, Task]:
        """The prompt leaves just the room for the answer: together they are exactly `trial.length` tokens."""
        suite, rng = self.prompter.suite, np.random.default_rng([self.seed, trial.length, trial.index, trial.control])
        task = self.prompter.task(rng, for_gate=True)
        needles = [] if trial.control else task.needles
        count = trial.length - suite.spare_tokens - task.size + sum(map(len, task.needles)) - sum(map(len, needles))
        if count < 0:
            raise LongctxError(
                f"{trial.length} tokens are too few for {suite.name}, which needs {trial.length - count}."
            )
        if self.haystack is None:
            haystack = np.resize(self.prompter.filler, count)
        else:
            haystack = self.haystack.ids((rng.integers(len(self.haystack)) + np.arange(count)) % len(self.haystack))
        depths = [*np.sort(rng.uniform(0, trial.depth, task.asked)), trial.depth]
        depths += [*np.sort(rng.uniform(trial.depth, 1, len(task.needles) - len(depths)))]
        places = sorted(
            sentence_start(self.prompter.tokenizer, haystack, round(depth * count)) for depth in depths[: len(needles)]
        )
        pieces = np.split(haystack, places)
        middle = [part for pair in zip(needles, pieces[1:], strict=True) for part in pair]
        return np.concatenate([task.head, pieces[0], *middle, task.tail]), task

    def run(self, generate: Generate, trial: Trial) -> dict[str, Any]:
        (prompt, task), tokenizer = self.prompt(trial), self.prompter.tokenizer
        tokens = generate(torch.from_numpy(prompt), trial.length - len(prompt), stop_tokens(tokenizer))
        answer = tokenizer.decode(tokens)
        correct = is_correct(self.prompter.suite, answer, task.expected)
        return {**vars(trial), "expected": task.expected, "answer": answer, "correct": correct}

    def run_all(
        self,
        generate: Generate,
        trials: Sequence[Trial],
        done: list[dict[str, Any]],
        after_round: Callable[[], None] = lambda: None,
    ) -> None:
        """Append to `done` the results of the trials that it lacks, sharing them among the processes."""

        def tokens_done() -> int:
            return sum(trial.length for trial in trials[: len(done)])

        with console.progress(
            self.prompter.suite.name, sum(trial.length for trial in trials), tokens_done()
        ) as advance:
            while batch := trials[len(done) : len(done) + processes.count()]:
                done += processes.share(lambda trial: self.run(generate, trial), batch)
                right = [row["correct"] for row in done if row["length"] == batch[-1].length and not row["control"]]
                advance(tokens_done(), f"{sum(right)}/{len(right)} at {batch[-1].length:,}")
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
    rows = [tally_row(n, [t for t in real if t["length"] == n]) for n in sorted({t["length"] for t in real})]
    return rows, tally_row(controls[0]["length"], controls)


def failures(results: Sequence[dict[str, Any]], control: dict[str, Any], min_accuracy: float) -> list[str]:
    found = [
        f"accuracy at {row['length']:,} tokens is {row['correct']}/{row['trials']}, below {min_accuracy:g}"
        for row in results
        if row["accuracy"] < min_accuracy
    ]
    return [*found, "the control was answered without its needle"] if control["correct"] else found


def effective_length(results: Sequence[dict[str, Any]]) -> int | None:
    """The longest length that keeps 85% of the shortest one's score. One length, or a score of 0, gives none."""
    if len(results) < 2 or not results[0]["accuracy"]:
        return None
    return max(row["length"] for row in results if row["accuracy"] >= EFFECTIVE_SHARE * results[0]["accuracy"] - 1e-9)
