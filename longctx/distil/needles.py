"""The needles of a recall drill: named facts to hide in text, and a question on each.

The wordings are put together from parts, so that a model learns to look a fact up and not one sentence. None of them
shares a phrase or a name with a suite in `eval/`; a test holds that.
"""

import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

ATTRIBUTES = (
    "account", "badge", "batch", "entry", "extension", "ID", "index", "invoice", "label", "licence", "locker", "lot",
    "permit", "PIN", "rating", "record", "reference", "score", "tag", "ticket", "token", "total", "volume", "voucher",
    "booking number", "case number", "order number", "phone number", "room number", "postcode", "barcode",
)  # fmt: skip
STATEMENTS = (
    "The {attribute} of {name} is {value}.",
    "The {attribute} assigned to {name} is {value}.",
    "A new {attribute} went to {name}: {value}.",
    "Our {attribute} for {name} was {value}.",
    "{name}'s {attribute} is {value}.",
    "{name} has {attribute} {value}.",
    "{name} was given the {attribute} {value}.",
    "For {name}, use {attribute} {value}.",
    "Note that the {name} {attribute} is {value}.",
    "They listed {name} under {value}.",
    "The {attribute} that belongs to {name} reads {value}.",
    "{name} {attribute}: {value};",
    '{attribute}["{name}"] = {value};',
    "({name} -> {value})",
)
QUESTIONS = (
    "Which {attribute} goes with {name}? ",
    "Q: {name}'s {attribute}?\nA: ",
    "Tell me about {name}.\n",
    "Look up {name} above. ",
    "What was {name}'s {attribute}? ",
)
LEAD_INS = ("", "", "", "As stated earlier: ", "To repeat: ", "From memory: ", "\nChecking once more. ")
_ASKED = 0.3
"""The share of drills that have a question before the reply. The others have a lead-in, which their branches share."""
_PARAPHRASED, _WITH_A_DECOY = 0.15, 0.5
_SYLLABLES = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]
_FEWEST_WORDS = 200


@dataclass(frozen=True)
class Needle:
    fact: str
    question: str
    lead: str
    """The reply, up to its value."""
    answer: str
    """The value and the mark that ends it: a model that is never taught the mark goes on with more digits."""
    decoy: str = ""
    """The fact with stray words in place of its value. It is planted too, and never asked for."""
    private: bool = False
    """No other question sees the fact or its decoy."""


def _pick(rng: np.random.Generator, items: "list[str] | tuple[str, ...] | str") -> str:
    return items[rng.integers(len(items))]


class NeedleWriter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Iterable[str] = ()) -> None:
        """Names are the tokenizer's own words, but for the `reserved` ones."""
        taken = {word.lower() for word in reserved}
        found = {match[1] for token in tokenizer.get_vocab() if (match := re.fullmatch("[Ġ▁]([a-z]{4,})", token))}
        if len(found) < _FEWEST_WORDS:
            found |= {first + second for first in _SYLLABLES for second in _SYLLABLES}
        self.words = sorted(found - taken)

    def _names(self, rng: np.random.Generator) -> Callable[[], str]:
        def word() -> str:
            return _pick(rng, self.words)

        kinds: list[Callable[[], str]] = [
            word,
            word,
            lambda: f"the {word()}",
            lambda: word().title(),
            lambda: f"{word()}-{word()}",
            lambda: f"{word().title()} {word().title()}",
            lambda: "".join(_pick(rng, _SYLLABLES) for _ in range(3)).title(),
        ]
        return kinds[rng.integers(len(kinds))]

    def _values(self, rng: np.random.Generator) -> Callable[[], str]:
        size = int(rng.integers(3, 8))

        def number() -> str:
            return str(rng.integers(10 ** (size - 1), 10**size))

        kinds: list[Callable[[], str]] = [
            *[number] * 5,
            lambda: "".join(_pick(rng, string.hexdigits[:16]) for _ in range(size + 1)),
            lambda: f"{_pick(rng, string.ascii_uppercase)}{_pick(rng, string.ascii_uppercase)}-{number()[:4]}",
            lambda: _pick(rng, self.words),
        ]
        return kinds[rng.integers(len(kinds))]

    def draw(
        self, rng: np.random.Generator, count: int, lone_share: float = 0, private_share: float = 0
    ) -> list[Needle]:
        """Facts that are all alike or, in `lone_share` of the draws, each in a wording of its own.

        Alike facts show by their number that a value comes next. A model that has met only those finds a fact that is
        stated once, but often goes on with a definition or a guess. To a capable model even unlike facts show that,
        so `private_share` of the draws are of private facts. Those are half as many, which leaves room for decoys.
        """
        if private_share and rng.random() < private_share:
            return [self._private(rng) for _ in range(-(-count // 2))]
        if rng.random() < lone_share:
            return [self._alike(rng, 1)[0] for _ in range(count)]
        return self._alike(rng, count)

    def _private(self, rng: np.random.Generator) -> Needle:
        """Only a value with a digit can get a decoy, since nothing would tell a word from one."""
        needle = replace(self._alike(rng, 1)[0], private=True)
        value = needle.answer.split()[0].rstrip(".;)")
        if not re.search(r"\d", value) or rng.random() >= _WITH_A_DECOY:
            return needle
        before, _, after = needle.fact.rpartition(value)
        return replace(needle, decoy=f"{before}{_pick(rng, self.words)} {_pick(rng, self.words)}{after}")

    def _alike(self, rng: np.random.Generator, count: int) -> list[Needle]:
        """Facts of one kind and in one wording, so that only the name tells them apart."""
        name, value = self._names(rng), self._values(rng)
        attribute, statement = _pick(rng, ATTRIBUTES), _pick(rng, STATEMENTS)
        question = _pick(rng, QUESTIONS if rng.random() < _ASKED else LEAD_INS)
        reply = _pick(rng, STATEMENTS) if rng.random() < _PARAPHRASED else statement
        lead, _, end = reply.partition(" {value}")
        texts = (statement, question, lead, " {value}" + end)
        values = {name(): value() for _ in range(count)}
        filled = (
            [text.format(name=key, attribute=attribute, value=each) for text in texts] for key, each in values.items()
        )
        return [Needle(fact, asked, start, answer) for fact, asked, start, answer in filled]
