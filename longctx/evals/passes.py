"""One pass over a long real text that serves two measurements: questions on facts in it, and its last tokens' loss."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longctx.data.corpus import Corpus
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import encode
from longctx.errors import LongctxError
from longctx.evals.model import EvalContext, EvalModel, cropped
from longctx.evals.retrieval import sentence_start
from longctx.model.decode import Decoder, Stop
from longctx.runtime import console

VERSION = 2
FACT = " The serial number of the {name} is {value}."
QUESTION = "\n\nAccording to the text above, the serial number of the {name} is"
NAMES = (
    "barometer", "canoe", "cello", "chisel", "compass", "easel", "helmet", "kiln", "ladder", "loom", "piano", "rifle",
    "saddle", "sofa", "stove", "telescope", "tractor", "trumpet", "violin", "wagon", "anvil", "banjo", "camera",
    "furnace", "hammock", "kayak", "mirror", "printer", "radio", "sledge", "toaster", "yacht",
)  # fmt: skip
_FEWEST_FACTS = 8
_DIGITS = 7
_SPARE_TOKENS = 1
"""Room beyond the answer, so that a number which runs on is seen to be wrong."""
MOST_TAIL = 512


class Answerer(Protocol):
    """A local `Decoder`, or an `Endpoint`."""

    def answers(
        self, document: Tensor, questions: Sequence[Tensor], counts: Sequence[int], stop: Stop, total: int
    ) -> list[list[int]]: ...


@dataclass(frozen=True)
class Question:
    ids: np.ndarray
    expected: str
    depth: float
    room: int


@dataclass(frozen=True)
class RecallDocument:
    """With its longest question and that one's answer, the document is exactly the stated length."""

    ids: np.ndarray
    is_text: np.ndarray
    questions: list[Question]


def fact_count(tokenizer: PreTrainedTokenizerBase, wanted: int, base_window: int) -> int:
    """Beyond the first eight, facts may fill a third of the base's window."""
    size = len(encode(tokenizer, FACT.format(name=NAMES[0], value="9" * _DIGITS)))
    return min(wanted, max(_FEWEST_FACTS, base_window // (3 * size)))


def recall_document(
    tokenizer: PreTrainedTokenizerBase, text: Corpus, length: int, seed: int, index: int, facts: int
) -> RecallDocument:
    """The facts depend on `index` and not on the length, so a base and its extension are asked the same things."""
    rng = np.random.default_rng([seed, index, VERSION])
    names = rng.permutation(NAMES)[:facts]
    values = [str(value) for value in rng.integers(10 ** (_DIGITS - 1), 10**_DIGITS, facts)]
    depths = (np.arange(facts) + rng.random(facts)) / facts
    needles = [encode(tokenizer, FACT.format(name=n, value=v)) for n, v in zip(names, values, strict=True)]
    questions = []
    for name, value, depth in zip(names, values, depths.tolist(), strict=True):
        room = len(encode(tokenizer, f" {value}")) + _SPARE_TOKENS
        questions.append(Question(encode(tokenizer, QUESTION.format(name=name)), value, round(depth, 4), room))
    head = text.start_tokens
    count = length - len(head) - sum(map(len, needles)) - max(len(each.ids) + each.room for each in questions)
    if count < facts:
        raise LongctxError(f"{length:,} tokens are too few for recall, which needs {length - count + facts}.")
    text.require(count, f"a document of {length:,} tokens, which never repeats text,")
    end = max(count, int(rng.uniform(0.05, 1) * len(text)))
    haystack = text.ids(np.arange(end - count, end))
    pieces = np.split(haystack, sorted(sentence_start(tokenizer, haystack, round(depth * count)) for depth in depths))
    parts = [head, pieces[0], *(part for pair in zip(needles, pieces[1:], strict=True) for part in pair)]
    is_text = np.concatenate([np.full(len(part), bool(at % 2)) for at, part in enumerate(parts)])
    return RecallDocument(np.concatenate(parts), is_text, questions)


def ask(
    answerer: Answerer, tokenizer: PreTrainedTokenizerBase, ids: Tensor, questions: Sequence[Question], total: int
) -> list[dict[str, Any]]:
    prompts, counts = [torch.from_numpy(each.ids) for each in questions], [each.room for each in questions]
    answers = map(tokenizer.decode, answerer.answers(ids, prompts, counts, stop_tokens(tokenizer), total))
    return [
        {"depth": question.depth, "expected": question.expected, "answer": answer}
        | {"correct": re.findall(r"\d+", answer)[:1] == [question.expected]}
        for question, answer in zip(questions, answers, strict=True)
    ]


def _read(model: EvalModel, decoder: Decoder, ctx: EvalContext, length: int, index: int, facts: int) -> dict[str, Any]:
    tokenizer, head = model.checkpoint.tokenizer, len(ctx.text.start_tokens)
    document = recall_document(tokenizer, ctx.text, length, ctx.seed, index, facts)
    total = model.reads(length)
    near = min(total, ctx.base.window)
    tail = min(MOST_TAIL, near // 4)
    scored, ids = torch.from_numpy(document.is_text[-tail:]), cropped(document.ids, head, length - total)
    short = decoder.read(cropped(document.ids, head, length - near), tail, near)[scored] if near < total else None
    whole = decoder.read(ids, tail, total)[scored]
    trials = [
        {"length": length, "text": index, **each} for each in ask(decoder, tokenizer, ids, document.questions, total)
    ]
    return {"trials": trials, "whole": whole.tolist(), "cropped": (whole if short is None else short).tolist()}


def passes(model: EvalModel, ctx: EvalContext, length: int, count: int, facts: int) -> list[dict[str, Any]]:
    """For each of `count` texts: its `trials`, and its last tokens' losses when read `whole` and `cropped`."""
    decoder = functools.cache(lambda: Decoder(model.load()))
    facts = fact_count(model.checkpoint.tokenizer, facts, ctx.base.window)
    with console.progress(f"{model.label}: recall at {length:,}", count) as advance:

        def read(index: int) -> dict[str, Any]:
            found = _read(model, decoder(), ctx, length, index, facts)
            advance(index + 1, f"text {index + 1} of {count}")
            return found

        return ctx.cache.each(["recall", VERSION, FACT, QUESTION, facts, ctx.key(model, length)], range(count), read)
