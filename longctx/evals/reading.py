"""One pass over a long real text that serves two measurements: questions on facts in it, and its last tokens' loss."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.data.corpus import Corpus
from longctx.data.tokenizer import encode
from longctx.errors import LongctxError
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.retrieval import sentence_start
from longctx.model.decode import Decoder
from longctx.runtime import console

VERSION = 1
FACTS = 8
FACT = " The serial number of the {name} is {value}."
QUESTION = "\n\nAccording to the text above, the serial number of the {name} is"
NAMES = (
    "barometer", "canoe", "cello", "chisel", "compass", "easel", "helmet", "kiln", "ladder", "loom", "piano", "rifle",
    "saddle", "sofa", "stove", "telescope", "tractor", "trumpet", "violin", "wagon",
)  # fmt: skip
_DIGITS = 7
_SPARE_TOKENS = 1
"""Room beyond the answer, so that a number which runs on is seen to be wrong."""
MOST_TAIL = 512


@dataclass(frozen=True)
class Question:
    ids: np.ndarray
    expected: str
    depth: float
    room: int


@dataclass(frozen=True)
class Paper:
    """With its longest question and that one's answer, the document is exactly the stated length."""

    document: np.ndarray
    is_text: np.ndarray
    questions: list[Question]


def set_paper(tokenizer: PreTrainedTokenizerBase, text: Corpus, length: int, seed: int, index: int) -> Paper:
    """The facts depend on `index` and not on the length, so a base and its extension are asked the same things."""
    rng = np.random.default_rng([seed, index, VERSION])
    names = rng.permutation(NAMES)[:FACTS]
    values = [str(value) for value in rng.integers(10 ** (_DIGITS - 1), 10**_DIGITS, FACTS)]
    depths = (np.arange(FACTS) + rng.random(FACTS)) / FACTS
    facts = [encode(tokenizer, FACT.format(name=n, value=v)) for n, v in zip(names, values, strict=True)]
    questions = []
    for name, value, depth in zip(names, values, depths.tolist(), strict=True):
        room = len(encode(tokenizer, f" {value}")) + _SPARE_TOKENS
        questions.append(Question(encode(tokenizer, QUESTION.format(name=name)), value, round(depth, 4), room))
    head = text.start_tokens
    count = length - len(head) - sum(map(len, facts)) - max(len(each.ids) + each.room for each in questions)
    if count < FACTS:
        raise LongctxError(f"{length:,} tokens are too few for recall, which needs {length - count + FACTS}.")
    text.require(count, f"a reading of {length:,} tokens, which never repeats text,")
    end = max(count, int(rng.uniform(0.05, 1) * len(text)))
    haystack = text.ids(np.arange(end - count, end))
    pieces = np.split(haystack, sorted(sentence_start(tokenizer, haystack, round(depth * count)) for depth in depths))
    parts = [head, pieces[0], *(part for pair in zip(facts, pieces[1:], strict=True) for part in pair)]
    is_text = np.concatenate([np.full(len(part), bool(at % 2)) for at, part in enumerate(parts)])
    return Paper(np.concatenate(parts), is_text, questions)


def _cropped(paper: Paper, head: np.ndarray, tokens: int) -> torch.Tensor:
    """The document without its first `tokens` tokens, but for any BOS."""
    return torch.from_numpy(np.concatenate([head, paper.document[len(head) + max(tokens, 0) :]]))


def ask(
    generate: Callable[..., list[int]],
    tokenizer: PreTrainedTokenizerBase,
    document: np.ndarray,
    paper: Paper,
    total: int,
) -> list[dict[str, Any]]:
    trials = []
    for question in paper.questions:
        prompt = torch.from_numpy(np.concatenate([document, question.ids]))
        answer = tokenizer.decode(generate(prompt, question.room, tokenizer.eos_token_id, total))
        correct = re.findall(r"\d+", answer)[:1] == [question.expected]
        trials.append({"depth": question.depth, "expected": question.expected, "answer": answer, "correct": correct})
    return trials


def _read(subject: EvalModel, decoder: Decoder, ctx: EvalContext, length: int, index: int) -> dict[str, Any]:
    tokenizer, head = subject.checkpoint.tokenizer, ctx.text.start_tokens
    paper = set_paper(tokenizer, ctx.text, length, ctx.seed, index)
    total = min(length, subject.window) if subject.crops else length
    near = min(total, ctx.base.window)
    tail = min(MOST_TAIL, near // 4)
    scored = torch.from_numpy(paper.is_text[-tail:])
    document = _cropped(paper, head, length - total)
    cropped = decoder.read(_cropped(paper, head, length - near), tail, near)[scored] if near < total else None
    whole = decoder.read(document, tail, total)[scored]
    trials = [
        {"length": length, "text": index, **each} for each in ask(decoder, tokenizer, document.numpy(), paper, total)
    ]
    return {"trials": trials, "whole": whole.tolist(), "cropped": (whole if cropped is None else cropped).tolist()}


def readings(subject: EvalModel, ctx: EvalContext, length: int, count: int) -> list[dict[str, Any]]:
    """For each of `count` texts: its `trials`, and its last tokens' losses when read `whole` and `cropped`."""
    decoder = functools.cache(lambda: Decoder(subject.load()))
    crop = subject.crops and subject.window < length
    key = ["reading", VERSION, FACT, QUESTION, subject.identity, crop, ctx.base.window]
    key += [ctx.text.fingerprint, len(ctx.text)]
    with console.progress(f"{subject.label}: reading {length:,} tokens", count) as advance:

        def read(index: int) -> dict[str, Any]:
            found = _read(subject, decoder(), ctx, length, index)
            advance(index + 1, f"text {index + 1} of {count}")
            return found

        return ctx.cache.each([*key, ctx.seed, length], range(count), read)
