"""Retrieval tasks in a suite's wording, as tokens."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.config.suites import Suite
from longctx.data import chat as chats
from longctx.data.prompt_tokens import chat_head, encode_prompt
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import encode

_GATE_MODULUS = 7
"""Gates use only multiples of this as keys, and search and training never do."""


@dataclass(frozen=True)
class Task:
    """A prompt is `head`, a haystack with the `needles` in it, and `tail`."""

    head: np.ndarray
    needles: list[np.ndarray]
    asked: int
    """Which needle holds the first answer. It is the one placed at a trial's depth."""
    tail: np.ndarray
    answer: np.ndarray
    expected: list[str]

    @property
    def size(self) -> int:
        return sum(map(len, (self.head, *self.needles, self.tail, self.answer)))


def _fill(template: str, **values: str) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


class Prompter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, suite: Suite, chat: bool = False) -> None:
        self.tokenizer, self.suite = tokenizer, suite
        self.filler = encode(tokenizer, suite.filler)
        self._head = (chat_head if chat else encode_prompt)(tokenizer, suite.instruction)
        self._before_answer = chats.frame(tokenizer)[1] if chat else " "

    @cached_property
    def stops(self) -> list[int]:
        return stop_tokens(self.tokenizer)

    def _keys(self, rng: np.random.Generator, count: int, for_gate: bool) -> list[str]:
        keys: list[str] = []
        while len(keys) < count:
            key = int(rng.integers(10 ** (self.suite.digits - 1), 10**self.suite.digits))
            if (key % _GATE_MODULUS == 0) == for_gate and str(key) not in keys:
                keys.append(str(key))
        return keys

    def task(self, rng: np.random.Generator, for_gate: bool) -> Task:
        suite = self.suite
        names = [str(name) for name in rng.permutation(sorted(set(suite.names)))]
        keys = iter(self._keys(rng, suite.keys * suite.values, for_gate))
        chains: list[list[str]] = []
        expected: list[str] = []
        subject = {"name": ", ".join(names[: suite.queries])}
        for index in range(suite.keys):
            if suite.kind == "tracking":
                variables, value = names[index * suite.values : (index + 1) * suite.values], next(keys)
                links = [_fill(suite.link, name=n, source=s) for s, n in itertools.pairwise(variables)]
                chains.append([_fill(suite.needle, name=variables[0], value=value), *links])
                if index == 0:
                    expected, subject = variables, {"value": value}
            else:
                values = [next(keys) for _ in range(suite.values)]
                chains.append([_fill(suite.needle, name=names[index], value=value) for value in values])
                expected += values if index < suite.queries else []
        # The chains are shuffled together, but each keeps its own order.
        order = rng.permutation(np.repeat(np.arange(suite.keys), suite.values)).tolist()
        needles = [encode(self.tokenizer, chains[index].pop(0)) for index in order]
        question = _fill(suite.question, **subject) + self._before_answer + _fill(suite.answer_prefix, **subject)
        # The full stop is part of the answer: a model that is never taught it goes on with more digits.
        tail, answered = (encode(self.tokenizer, text) for text in (question, f"{question} {', '.join(expected)}."))
        return Task(self._head, needles, order.index(0), tail, answered[len(tail) :], expected)
