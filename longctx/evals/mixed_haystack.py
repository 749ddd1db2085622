"""One haystack for a whole gate: sections of code and of test text in turn, with every test's material in them.

It ends in test text alone, for far-token loss. Code's sequels get an ending of code in place of the last tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.evals import context
from longctx.evals.context import Passages
from longctx.evals.passes import Question
from longctx.evals.planting import planted, sentence_start
from longctx.model.branches import Spans

CODE_ENDING = 3072
"""Tokens, or the base's window if that is less. They are a second prefill, on the first one's cache."""
_SECTIONS = 16
"""Of each kind."""
_LEAST_ROOM = 9 / 8
"""For a passage and its filler, in passages."""
_TEXT, _OTHER, _FIRST_ITEM = range(3)
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Body:
    """Tokens, each with a label: filler of test text, other filler, or the number of a passage or a fact."""

    ids: np.ndarray
    labels: np.ndarray
    items: Mapping[str, range]
    """The labels of `code` and `text` passages, and of `facts`."""
    questions: list[Question]
    """In the order of their facts."""
    code_ending: np.ndarray

    @property
    def is_text(self) -> np.ndarray:
        return self.labels == _TEXT

    def spans(self, kind: str) -> Spans:
        places = (np.flatnonzero(self.labels == label) for label in self.items[kind])
        return tuple((int(each[0]), int(each[-1]) + 1) for each in places)

    def within(self, document: np.ndarray, added: Spans) -> "Body":
        """As part of a `document`, which is these tokens with others in the `added` spans, and may end sooner."""
        labels, is_own = np.full(len(document), _OTHER), np.ones(len(document), bool)
        for low, high in added:
            is_own[low:high] = False
        labels[is_own] = self.labels[: is_own.sum()]
        return replace(self, ids=document, labels=labels)


def _sections(
    ids: np.ndarray, filler: int, drawn: Passages, labels: range, gap: np.ndarray, woven: int, count: int
) -> list[np.ndarray]:
    """[2, tokens] each: `count` parts of the first `woven` tokens, with the passages in them, and then the rest."""
    rows = np.stack([ids, np.full(len(ids), filler)])
    for label, (low, high) in zip(labels, context.plant(rows[0], drawn.pairs, gap, 0, woven), strict=True):
        rows[1, low - len(gap) : low], rows[1, low:high] = _OTHER, label
    cuts = np.arange(1, count + 1) * len(labels) // count * woven // len(labels)
    return np.split(rows, cuts, axis=1)


def build(
    tokenizer: PreTrainedTokenizerBase,
    passages: Mapping[str, Passages],
    facts: Sequence[tuple[np.ndarray, Question]],
    gap: np.ndarray,
    *,
    length: int,
    near: int,
    beyond: int,
    ending: int,
) -> Body | str:
    """`length` tokens, of which the last `near` are test text, and `beyond` more of that; or why they cannot be had."""
    code, text, facts = passages["code"], passages["text"], sorted(facts, key=lambda fact: fact[1].depth)
    plain = length - sum(len(needle) for needle, _ in facts)
    half = (plain - near) // 2
    if not (code.pairs and text.pairs):
        return "the text gives no passages for the gain"
    if half < max(len(each.pairs) for each in (code, text)) * (len(gap) + _LEAST_ROOM * len(text.pairs[0].passage)):
        return "it is too short to hold the passages beyond the base's window"
    if len(text.filler) < (needed := plain - half + beyond):
        return f"it needs {needed:,} tokens of filler, and {text.source} gives {len(text.filler):,}"

    ends = np.cumsum([_FIRST_ITEM, len(code.pairs), len(text.pairs), len(facts)]).tolist()
    items = dict(zip(("code", "text", "facts"), map(range, ends, ends[1:]), strict=True))
    count = min(_SECTIONS, len(code.pairs), len(text.pairs))
    code_ids, text_ids = (
        context.filler_ids(code.filler, half + ending),
        context.filler_ids(text.filler, plain - half, beyond),
    )
    *code_parts, code_ending = _sections(code_ids, _OTHER, code, items["code"], gap, half, count)
    *text_parts, text_ending = _sections(text_ids, _TEXT, text, items["text"], gap, half, count)
    ids, labels = np.concatenate(
        [*(x for pair in zip(code_parts, text_parts, strict=True) for x in pair), text_ending], 1
    )

    # Facts go into the test text, at even depths of the whole, though the ending has more than its share of that text.
    free = np.flatnonzero(labels[:plain] == _TEXT)
    prose = ids[free]
    depths = [question.depth * plain for _, question in facts]
    wanted = np.interp(depths, [0, 2 * half, plain], [0, int(np.searchsorted(free, 2 * half)), len(free) - 1])
    places = sorted(int(free[sentence_start(tokenizer, prose, round(at))]) for at in wanted)
    needles = [needle for needle, _ in facts]
    marks = [np.full(len(needle), label) for needle, label in zip(needles, items["facts"], strict=True)]
    questions = [replace(each, depth=round(at / plain, 4)) for (_, each), at in zip(facts, places, strict=True)]
    ids, labels = planted(_NONE, ids, needles, places)[0], planted(_NONE, labels, marks, places)[0]
    return Body(ids, labels, items, questions, code_ending[0])
