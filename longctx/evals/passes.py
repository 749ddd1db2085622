"""One pass over a long real text that serves two measurements: questions on facts in it, and its last tokens' loss."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longctx.data.corpus import Corpus
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import encode
from longctx.errors import LongctxError
from longctx.evals.model import EvalContext, EvalModel, cropped, cropped_spans
from longctx.evals.planting import planted, sentence_start
from longctx.model.branches import Branch, Spans
from longctx.model.decode import Decoder, Report, Stop
from longctx.runtime import console

VERSION = 3
FACT = " The serial number of the {name} is {value}."
QUESTION = "\n\nAccording to the text above, the serial number of the {name} is"
NAMES = (
    "barometer", "canoe", "cello", "chisel", "compass", "easel", "helmet", "kiln", "ladder", "loom", "piano", "rifle",
    "saddle", "sofa", "stove", "telescope", "tractor", "trumpet", "violin", "wagon", "anvil", "banjo", "camera",
    "furnace", "hammock", "kayak", "mirror", "printer", "radio", "sledge", "toaster", "yacht",
    "accordion", "bicycle", "blender", "boiler", "cabinet", "cannon", "carriage", "clarinet", "crane", "drill", "drum",
    "elevator", "flute", "freezer", "generator", "glider", "guitar", "harp", "heater", "lathe", "microscope", "oven",
    "plough", "projector", "pump", "scooter", "sword", "trailer", "tripod", "turbine", "typewriter", "wardrobe",
    "ambulance", "amplifier", "barge", "bulldozer", "calculator", "chandelier", "crossbow", "dishwasher", "ferry",
    "grinder", "harpoon", "helicopter", "jukebox", "laptop", "locomotive", "mandolin", "mower", "oboe", "parachute",
    "pistol", "raft", "robot", "rocket", "scanner", "shovel", "submarine", "tent", "thermostat", "trombone", "tuba",
    "winch", "wrench", "airship", "axe", "bagpipe", "bathtub", "bugle", "caravan", "catapult", "compressor", "cradle",
    "crowbar", "drone", "dynamo", "forklift", "gondola", "gramophone", "incubator", "jeep", "keyboard", "limousine",
    "microphone", "motorcycle", "musket", "radiator", "saxophone", "sextant", "stapler", "sundial", "tram",
    "treadmill", "trolley", "wheelchair", "xylophone",
)  # fmt: skip
SETS = 4
"""The names make this many sets, of which no two have one in common. So many can share a text."""
_TOKENS_A_SET = 8000
"""A text holds one set for each so many of its tokens."""
_FEWEST_FACTS = 8
_DIGITS = 7
_SPARE_TOKENS = 1
"""Room beyond the answer, so that a number which runs on is seen to be wrong."""
_BLOCK, _BLOCKS_A_SET, _TAIL_SHARE = 512, 2, 1 / 8


class Answerer(Protocol):
    """A local `Decoder`, or an `Endpoint`."""

    report: Report

    def answers(
        self, document: Tensor, questions: Sequence[Any], counts: Sequence[int], stop: Stop, total: int
    ) -> list[list[int]]: ...


@dataclass(frozen=True)
class Question:
    ids: np.ndarray
    expected: str
    depth: float
    room: int
    set: int = 0
    masked: Spans = ()
    """The facts of the other sets in its document."""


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


def sets_by_document(count: int, length: int, base_window: int, text_tokens: float = math.inf) -> list[range]:
    """Which of `count` sets of facts each document holds. No two have text in common, so some sets may be left out."""
    room, distinct = max(1, min(length // base_window, SETS)), int(max(1, min(count, text_tokens / length)))
    count = min(count, distinct * room)
    size = min(room, max(length // _TOKENS_A_SET, math.ceil(count / distinct)))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def tail_blocks(sets: int, length: int, near: int) -> tuple[int, int]:
    """The count and the size of the last blocks of tokens, which are scored after `length` and after `near` tokens."""
    size = min(_BLOCK, near // 4)
    return max(1, min(_BLOCKS_A_SET * sets, int(_TAIL_SHARE * length / size))) if near < length else 1, size


def draw_facts(
    tokenizer: PreTrainedTokenizerBase, seed: int, index: int, facts: int
) -> Iterator[tuple[np.ndarray, Question]]:
    """They depend on `index` and not on the length, so a base and its extension are asked the same things."""
    rng = np.random.default_rng([seed, index, VERSION])
    names = rng.permutation(NAMES[index % SETS :: SETS])[:facts]
    values = rng.integers(10 ** (_DIGITS - 1), 10**_DIGITS, facts).astype(str).tolist()
    depths = (np.arange(facts) + rng.random(facts)) / facts
    for name, value, depth in zip(names, values, depths.tolist(), strict=True):
        room = len(encode(tokenizer, f" {value}")) + _SPARE_TOKENS
        question = Question(encode(tokenizer, QUESTION.format(name=name)), value, round(depth, 4), room, index)
        yield encode(tokenizer, FACT.format(name=name, value=value)), question


def recall_document(
    tokenizer: PreTrainedTokenizerBase,
    text: Corpus,
    length: int,
    seed: int,
    index: int,
    facts: int,
    sets: Sequence[int] = (),
) -> RecallDocument:
    """Text number `index`, with that set of facts or with the given `sets`."""
    every = (fact for each in sets or [index] for fact in draw_facts(tokenizer, seed, each, facts))
    needles, questions = zip(*sorted(every, key=lambda fact: fact[1].depth), strict=True)
    head = text.start_tokens
    count = length - len(head) - sum(map(len, needles)) - max(len(each.ids) + each.room for each in questions)
    if count < facts:
        raise LongctxError(f"{length:,} tokens are too few for recall, which needs {length - count + facts}.")
    text.require(count, f"a document of {length:,} tokens, which never repeats text,")
    slots = np.random.default_rng([seed, VERSION]).permutation(max(1, len(text) // length))
    end = (int(slots[index % len(slots)]) + 1) * len(text) // len(slots)
    haystack = text.ids(np.arange(end - count, end))
    places = [sentence_start(tokenizer, haystack, round(each.depth * count)) for each in questions]
    ids, spans = planted(head, haystack, needles, places)
    is_text = np.arange(len(ids)) >= len(head)
    for low, high in spans:
        is_text[low:high] = False
    return RecallDocument(ids, is_text, by_set(questions, spans))


def by_set(questions: Sequence[Question], spans: Spans) -> list[Question]:
    """Each with the other sets' facts masked. The `spans` are those of their facts."""
    return [
        replace(each, masked=tuple(span for span, other in zip(spans, questions, strict=True) if other.set != each.set))
        for each in sorted(questions, key=lambda each: each.set)
    ]


def ask(
    answerer: Answerer, tokenizer: PreTrainedTokenizerBase, ids: Tensor, questions: Sequence[Question], total: int
) -> list[dict[str, Any]]:
    plain, counts = [torch.from_numpy(each.ids) for each in questions], [each.room for each in questions]
    prompts = [Branch(ids, each.masked) if each.masked else ids for ids, each in zip(plain, questions, strict=True)]
    answers = map(tokenizer.decode, answerer.answers(ids, prompts, counts, stop_tokens(tokenizer), total))
    return [
        {"depth": question.depth, "expected": question.expected, "answer": answer}
        | {"correct": re.findall(r"\d+", answer)[:1] == [question.expected]}
        for question, answer in zip(questions, answers, strict=True)
    ]


def recall_trials(
    model: EvalModel, decoder: Decoder, ids: Tensor, questions: Sequence[Question], length: int
) -> list[dict[str, Any]]:
    answers = ask(decoder, model.checkpoint.tokenizer, ids, questions, model.reads(length))
    return [{"length": length, "text": each.set, **found} for each, found in zip(questions, answers, strict=True)]


@dataclass(frozen=True)
class Reading:
    """One text as a model is given it. Its last `blocks` of `size` tokens are scored."""

    document: RecallDocument
    head: int
    """The first tokens, which cropping keeps."""
    total: int
    """How much of its length the model reads."""
    blocks: int
    size: int

    @property
    def scored(self) -> Tensor:
        return torch.from_numpy(self.document.is_text[-self.blocks * self.size :])


def each_text(
    name: str,
    read: Callable[[Decoder, Reading], Any],
    model: EvalModel,
    ctx: EvalContext,
    length: int,
    count: int,
    facts: int,
) -> list[Any]:
    """What `read` finds in each text that `count` sets need. It is cached under `name`."""
    decoder, documents = functools.cache(model.decoder), sets_by_document(count, length, ctx.base.window, len(ctx.text))
    tokenizer, total = model.checkpoint.tokenizer, model.reads(length)
    facts = fact_count(tokenizer, facts, ctx.base.window)
    with console.progress(f"{model.label}: {name} at {length:,}", len(documents), None) as advance:

        def work(index: int) -> Any:
            remark, sets = f"text {index + 1} of {len(documents)}", documents[index]
            decoder().report = lambda share: advance(index + share, remark)
            document = recall_document(tokenizer, ctx.text, length, ctx.seed, index, facts, sets)
            tail = tail_blocks(len(sets), total, min(total, ctx.base.window))
            return read(decoder(), Reading(document, len(ctx.text.start_tokens), total, *tail))

        key = [name, VERSION, FACT, QUESTION, facts, list(map(len, documents)), ctx.key(model, length)]
        return ctx.cache.each(key, range(len(documents)), work)


def passes(model: EvalModel, ctx: EvalContext, length: int, count: int, facts: int) -> list[dict[str, Any]]:
    """For each text that `count` sets need: its `trials`, and its last tokens' losses after the `whole` of it."""

    def read(decoder: Decoder, text: Reading) -> dict[str, Any]:
        cut = length - text.total
        ids = cropped(text.document.ids, text.head, cut)
        whole = decoder.read(ids, text.blocks * text.size, text.total)[text.scored]
        asked = [replace(each, masked=cropped_spans(each.masked, text.head, cut)) for each in text.document.questions]
        return {"trials": recall_trials(model, decoder, ids, asked, length), "whole": whole.tolist()}

    return each_text("recall", read, model, ctx, length, count, facts)
