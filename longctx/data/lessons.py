"""The rows that `distil` learns from. Each is a function of the seed and its number."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.batch import Batch
from longctx.config.sections.train import TrainSettings
from longctx.data import chat
from longctx.data.corpus import Corpus
from longctx.data.drills import Drills
from longctx.data.quizzes import Backdrop, Quiz, set_quiz
from longctx.data.stretch import Placing, in_pieces, stretched
from longctx.data.tokenizer import encode
from longctx.data.windows import SINK_TOKENS

_DRILL_TEXT = 3 / 8
"""Haystack tokens in a drill, as a share of a row."""
_REPEATED_HAYSTACK = 0.15
_IN_CHAT = 0.5
_PIECES = 5
_GOLDEN = 0.618034
_QUERIES = 1 / 8
_ASKING = 1 / 4
_UNBROKEN = 3 / 8
"""As shares of a row: a stretched row's queries lie in its last quarter, and its end keeps its own positions."""
KINDS = {"short": 0.15, "within": 0.15, "long": 0.4}
"""An exercise is unbroken, stretched within the base's window, or stretched beyond. This share of each is on a drill's
row, since numbers and names are rare in other text."""


@dataclass(frozen=True)
class Exercise:
    """Some of a row's queries, and where the student and the teacher find the keys."""

    queries: torch.Tensor
    student: Placing
    teacher: Placing


def holds_conversations(row: Batch) -> bool:
    """Such a row is of separate short texts, so it stands for nothing longer."""
    return bool((row.positions == 0).sum() > 1)


def _free_places(row: Batch) -> np.ndarray:
    """For each of a row's positions, whether its token may stand for skipped ones."""
    return np.bincount(row.positions[0], row.stands_in[0]) > 0


@dataclass(frozen=True)
class Lessons:
    text: Corpus
    code: Corpus
    samples: np.ndarray
    """[rows, tokens] that the base wrote itself."""
    tokenizer: PreTrainedTokenizerBase
    drills: Drills
    settings: TrainSettings
    seed: int
    base_window: int
    target: int

    @property
    def length(self) -> int:
        return min(self.settings.skip_tokens, self.base_window)

    def _cut(self, corpus: Corpus, count: int, rng: np.random.Generator) -> np.ndarray:
        return corpus.ids(rng.integers(len(corpus) - count + 1) + np.arange(count))

    def _text(self, number: int, rng: np.random.Generator) -> Batch:
        """The user's text, code, or the base's own. They come at an even pace, so that few rows have each."""
        shares, head, draw = self.settings.distil, self.text.start_tokens, number * _GOLDEN % 1
        sampled = shares.sample_share * (2 if self.tokenizer.chat_template else 1) if len(self.samples) else 0
        if draw >= sampled:
            corpus = self.code if draw < sampled + (1 - sampled) * shares.code_share else self.text
            return Batch.of(torch.from_numpy(np.concatenate([head, self._cut(corpus, self.length - len(head), rng)])))
        width = self.samples.shape[1]
        texts = self.samples[rng.integers(len(self.samples), size=-(-self.length // width))]
        row = Batch.of(torch.from_numpy(texts.reshape(-1)[: self.length]))
        if self.tokenizer.chat_template:  # each is a conversation of its own
            return replace(row, documents=(row.positions // width).int(), positions=row.positions % width)
        return row

    def _in_pieces(self, row: Batch, reach: int, rng: np.random.Generator) -> tuple[Batch, Placing]:
        span = int(rng.integers(reach * 5 // 8, reach + 1))
        return row, in_pieces(_free_places(row), span, _PIECES).at(row.positions[0])

    def text_row(self, number: int, beyond: bool) -> tuple[Batch, Placing]:
        """In turn unbroken, spread over the base's window, and spread over the target if it may go `beyond`."""
        rng = np.random.default_rng([self.seed, 0, number])
        row = self._text(number, rng)
        reach = (0, self.base_window, self.target if beyond else self.base_window)[number % 3]
        row = replace(row, stands_in=row.positions >= SINK_TOKENS)
        return self._in_pieces(row, 0 if holds_conversations(row) else reach, rng)

    def probe(self) -> tuple[Batch, Placing]:
        """A few tokens with wide gaps, at which every rotary pair has turned."""
        row = Batch.of(torch.from_numpy(self.text.ids(np.arange(4 * SINK_TOKENS))))
        return row, in_pieces(np.ones(row.length, bool), self.base_window, _PIECES)

    def _stretched(
        self, row: Batch, queries: np.ndarray, free: np.ndarray, span: int, rng: np.random.Generator
    ) -> Exercise:
        """`free` has an entry for each position. No query sees a token that lies beyond those."""
        placings = stretched(free, span, self.base_window, self.settings.distil.far_share, rng)
        if self.settings.window == "plain":
            placings = (
                replace(placings[0], log_weights=0 * placings[0].log_weights),
                replace(placings[1], log_weights=0 * placings[1].log_weights),
            )
        places = row.positions[0, : queries[-1] + 1].clamp(max=len(free) - 1)
        return Exercise(torch.from_numpy(queries), placings[0].at(places), placings[1].at(places))

    def _long_span(self, whole_share: float, rng: np.random.Generator) -> int:
        return self.target if rng.random() < whole_share else int(rng.integers(self.base_window, self.target + 1))

    def exercise(self, row: Batch, kind: str, rng: np.random.Generator) -> Exercise:
        """On a random start of the row."""
        places = row.positions[0].numpy()
        most = min(int(places.max()) + 1, self.base_window)
        size = most if holds_conversations(row) else int(rng.integers(most // (4 if kind == "short" else 2), most + 1))
        among = np.flatnonzero(
            (places >= (1 if kind == "short" else max(1, size - int(_ASKING * most)))) & (places < size)
        )
        queries = np.sort(rng.permutation(among)[: max(1, int(_QUERIES * self.length))])
        free = (np.arange(size) >= SINK_TOKENS) & (np.arange(size) < size - int(_UNBROKEN * most))
        # A wide window's short distances would be rare under an even draw.
        within = (
            size * (self.base_window / size) ** rng.random()
            if rng.random() < 0.3
            else rng.integers(size, self.base_window + 1)
        )
        spans = {"short": size, "within": int(within), "long": self._long_span(self.settings.full_span_share / 2, rng)}
        return self._stretched(row, queries, free, spans[kind], rng)

    def answering(self, quiz: Quiz, rng: np.random.Generator) -> Exercise:
        """A quiz at long distances. Its queries are its own tokens, but for the last of each answer."""
        row, span = quiz.row, self._long_span(self.settings.full_span_share, rng)
        last = row.answer[0] & ~row.answer[0].roll(-1)
        return self._stretched(row, np.flatnonzero(~quiz.backdrop & ~last), _free_places(row), span, rng)

    def _haystack(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < _REPEATED_HAYSTACK:
            return np.resize(self._cut(self.text, min(count, int(rng.integers(8, 40))), rng), count)
        return self._cut(self.code if rng.random() < self.settings.distil.code_share / 2 else self.text, count, rng)

    def _backdrop(self, number: int) -> Backdrop:
        rng = np.random.default_rng([self.seed, 1, number])
        haystack = self._haystack(max(int(_DRILL_TEXT * self.length), 4 * SINK_TOKENS), rng)
        if self.tokenizer.chat_template and rng.random() < _IN_CHAT:
            before, after = chat.frame(self.tokenizer)
            return Backdrop(encode(self.tokenizer, before), haystack, after)
        return Backdrop(self.text.start_tokens, haystack, "")

    def quiz(self, number: int, rng: np.random.Generator | None = None) -> Quiz:
        """New facts in the backdrop of that `number`, or without `rng` those that it is recorded with."""
        rng = rng or np.random.default_rng([self.seed, 3, number])
        drills = self.drills.draw(rng, self.settings.distil.drills)
        return set_quiz(self.tokenizer, self._backdrop(number), drills, self.base_window, rng)

    def drill_row(self, number: int, beyond: bool) -> tuple[Batch, Placing]:
        rng = np.random.default_rng([self.seed, 4, number])
        return self._in_pieces(self.quiz(number).row, self.target if beyond else self.base_window, rng)
