"""The user's own questions, with each document far back in other text, against the base with that document alone."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.config.sections.gate import GateSettings, QuestionSettings
from longctx.data.corpus import Corpus
from longctx.data.prompt_tokens import encode_questions
from longctx.data.questions import Question, QuestionSet, read_questions
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import encode
from longctx.errors import LongctxError
from longctx.evals.model import EvalContext, EvalModel, cropped
from longctx.evals.passes import Answerer
from longctx.evals.planting import sentence_start
from longctx.evals.result import Result
from longctx.evals.retrieval import tally_row
from longctx.model.decode import Report
from longctx.runtime import console
from longctx.store.figures import Figure, between, score

VERSION = 1
PROMPT = "\n\nQuestion: {}\nAnswer:"
SPARE_TOKENS = {False: 24, True: 48}
"""Room beyond the longest accepted answer. In a chat template, a model first repeats the question."""
_UNSPACED = "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
_Z_95 = 1.645


def _words(text: str) -> str:
    """Without case, punctuation and English articles, as SQuAD compares. Unspaced scripts split into characters."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKC", text).casefold())
    words = re.findall(r"\d+(?:\.\d+)+|\w+", re.sub(_UNSPACED, r" \g<0> ", text))
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def is_correct(generated: str, accepted: Sequence[str], in_chat: bool = False) -> bool:
    """An accepted answer stands, as whole words, in the reply's first line, or a chat reply's first paragraph."""
    reply = generated.strip().split("\n\n" if in_chat else "\n")[0]
    return any(f" {_words(each)} " in f" {_words(reply)} " if _words(each) else each in reply for each in accepted)


@dataclass(frozen=True)
class Prompts:
    """One document and its questions, as tokens."""

    head: np.ndarray
    document: np.ndarray
    questions: list[Question]
    tails: list[np.ndarray]
    counts: list[int]

    @property
    def length(self) -> int:
        return len(self.head) + len(self.document) + max(map(len, self.tails)) + max(self.counts)


class QuestionSuite:
    """A file's questions for one tokenizer, at one length."""

    def __init__(
        self, found: QuestionSet, tokenizer: PreTrainedTokenizerBase, settings: QuestionSettings, length: int
    ) -> None:
        self.tokenizer, self.length, self.stops = tokenizer, length, stop_tokens(tokenizer)
        self.in_chat = bool(settings.chat and tokenizer.chat_template)
        every = [self._prompts(document, asked) for document, asked in found.by_document.items()]
        self.documents = [each for each in every if each.length <= length]
        if not self.documents:
            raise LongctxError(
                f"No document of {found.path} fits in {length:,} tokens with its questions. The shortest needs "
                f"{min(each.length for each in every):,}."
            )
        self.notes = [f"{found.unanswerable} questions have no answer, and were not asked."] * bool(found.unanswerable)
        if long := [each for each in every if each.length > length]:
            self.notes.append(
                f"{sum(len(each.questions) for each in long)} questions were not asked, since their documents do not "
                f"fit in {length:,} tokens. The first is at {long[0].questions[0].where}."
            )

    def _prompts(self, document: str, questions: list[Question]) -> Prompts:
        asked = [f"\n\n{each.text}" if self.in_chat else PROMPT.format(each.text) for each in questions]
        head, text, tails = encode_questions(self.tokenizer, document, asked, self.in_chat)
        longest = [max(len(encode(self.tokenizer, answer)) for answer in each.answers) for each in questions]
        return Prompts(head, text, questions, tails, [size + SPARE_TOKENS[self.in_chat] for size in longest])

    def placements(self, depths: Sequence[float], base_window: int) -> list[tuple[int, float | None]]:
        """A document that the base can read is asked at each depth in other text. A longer one is asked as it is."""
        return [
            (number, depth)
            for number, each in enumerate(self.documents)
            for depth in (depths if depths and each.length <= base_window else [None])
        ]

    def _placed(self, number: int, depth: float, filler: Corpus, seed: int) -> np.ndarray:
        prompts, gap = self.documents[number], encode(self.tokenizer, "\n\n")
        if (count := self.length - prompts.length - 2 * len(gap)) <= 0:
            return prompts.document
        start = np.random.default_rng([seed, number, VERSION]).integers(len(filler))
        other = filler.ids((start + np.arange(count)) % len(filler))
        place = sentence_start(self.tokenizer, other, round(depth * count))
        return np.concatenate([other[:place], gap, prompts.document, gap, other[place:]])

    def ask(
        self, answerer: Answerer, number: int, depth: float | None, filler: Corpus, seed: int, most: int
    ) -> list[dict[str, Any]]:
        """All of a document's questions after one prefill, of which the model reads the last `most` tokens."""
        prompts = self.documents[number]
        ids = np.concatenate(
            [prompts.head, prompts.document if depth is None else self._placed(number, depth, filler, seed)]
        )
        total = prompts.length + len(ids) - len(prompts.head) - len(prompts.document)
        written = answerer.answers(
            cropped(ids, len(prompts.head), total - most),
            [torch.from_numpy(tail) for tail in prompts.tails],
            prompts.counts,
            self.stops,
            min(total, most),
        )
        return [
            {"length": self.length, "document": number, "depth": depth, "question": question.text}
            | {"expected": list(question.answers), "answer": answer}
            | {"correct": is_correct(answer, question.answers, self.in_chat)}
            for question, answer in zip(prompts.questions, map(self.tokenizer.decode, written), strict=True)
        ]


def ask_all(label: str, documents: Sequence[Callable[[Report], Any]]) -> list[dict[str, Any]]:
    """The trials of each document in turn, whose function tells its argument how far it has got."""
    trials = list[dict[str, Any]]()
    with console.progress(label, len(documents), None) as advance:

        def report(done: int, share: float) -> None:
            advance(done + share, f"document {done + 1} of {len(documents)}")

        for done, ask in enumerate(documents):
            trials += ask(functools.partial(report, done))
    return trials


def _trials(
    model: EvalModel, ctx: EvalContext, suite: QuestionSuite, digest: str, depths: Sequence[float]
) -> list[dict[str, Any]]:
    decoder, most = functools.cache(model.decoder), model.reads(suite.length)

    def ask(number: int, depth: float | None, report: Report) -> Any:
        def work() -> Any:
            decoder().report = report
            return suite.ask(decoder(), number, depth, ctx.text, ctx.seed, most)

        key = ["questions", VERSION, digest, suite.in_chat, number, depth, ctx.key(model, suite.length)]
        return ctx.cache.get(key, work)

    placements = suite.placements(depths, ctx.base.window)
    return ask_all(f"{model.label}: questions", [functools.partial(ask, *each) for each in placements])


def fewest_right(base_right: int, questions: int, min_ratio: float) -> int:
    """`min_ratio` of the base's count, or less where chance alone would fail an equal model over once in twenty."""
    by_chance = _Z_95 * math.sqrt(2 * base_right * (questions - base_right + 1) / (questions + 1))
    return max(0, min(math.ceil(min_ratio * base_right - 1e-9), math.floor(base_right - by_chance + 0.5)))


def measure(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    settings = gate.questions
    found = read_questions(settings.file or "")
    suite = QuestionSuite(found, model.checkpoint.tokenizer, settings, length)
    alone = _trials(ctx.base.cropping(), ctx, suite, found.digest, ())
    trials = _trials(model, ctx, suite, found.digest, settings.depths)
    # The base is counted once for each depth at which the model was asked.
    usual = {(each["document"], each["question"]): each["correct"] for each in alone}
    trials = [each | {"base_correct": usual[each["document"], each["question"]]} for each in trials]
    base = tally_row(ctx.base.window, [{"correct": each["base_correct"]} for each in trials])
    once = sum(each["correct"] for each in alone)
    least = fewest_right(once, len(alone), settings.min_ratio)
    needed = math.ceil(least * base["correct"] / max(once, 1) - 1e-9)
    depths = sorted({each["depth"] for each in trials} - {None})
    by_depth = [tally_row(length, [each for each in trials if each["depth"] == at]) | {"depth": at} for at in depths]
    row: dict[str, Any] = tally_row(length, trials) | {"questions": len(alone), "by_depth": by_depth, "base": base}
    passed, interval = row["correct"] >= needed, between(row["interval"], ".0%")
    figures = [Figure(f"Questions at {length:,}", score(row), interval, score(base), f"{needed} or more", passed)]
    if len(depths) > 1:
        figures.append(Figure(f"  at depths {', '.join(f'{at:.0%}' for at in depths)}", " ".join(map(score, by_depth))))
    failure = f"it answers {score(row)} of the questions at {length:,} tokens, and the base {score(base)} nearby"
    note = (
        f"The base answers too few questions to resolve {settings.min_ratio:.0%} of its score, so the limit is lower."
    )
    notes = [*suite.notes, *[note] * (least < settings.min_ratio * once or not once)]
    return Result("questions", [row], figures, [failure] * (not passed), notes, trials)
