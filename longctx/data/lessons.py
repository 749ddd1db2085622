"""The rows that `distil` learns from. Each is a function of the seed and its number."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.batch import SHARED, Batch
from longctx.config.sections.train import TrainSettings
from longctx.data import chat
from longctx.data.corpus import Corpus
from longctx.data.drills import Drills
from longctx.data.stretch import Placing, in_pieces, stretched
from longctx.data.tokenizer import encode, encode_text
from longctx.data.windows import SINK_TOKENS

_DRILL_TEXT = 0.25
"""Haystack tokens in a drill, as a share of a row."""
_REPEATED_HAYSTACK = 0.15
_FACT_AT_THE_START = 0.25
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

    def _tokens(self, number: int, rng: np.random.Generator) -> np.ndarray:
        """The user's text, code, or the base's own. They come at an even pace, so that few rows have each."""
        shares, head, draw = self.settings.distil, self.text.start_tokens, number * _GOLDEN % 1
        sampled = shares.sample_share * (2 if self.tokenizer.chat_template else 1) if len(self.samples) else 0
        if draw < sampled:
            rows = self.samples[rng.integers(len(self.samples), size=-(-self.length // self.samples.shape[1]))]
            return rows.reshape(-1)[: self.length]
        corpus = self.code if draw < sampled + (1 - sampled) * shares.code_share else self.text
        return np.concatenate([head, self._cut(corpus, self.length - len(head), rng)])

    def _in_pieces(self, row: Batch, reach: int, rng: np.random.Generator) -> tuple[Batch, Placing]:
        return row, in_pieces(row.stands_in[0].numpy(), int(rng.integers(reach * 5 // 8, reach + 1)), _PIECES)

    def text_row(self, number: int, beyond: bool) -> tuple[Batch, Placing]:
        """In turn unbroken, spread over the base's window, and spread over the target if it may go `beyond`."""
        rng = np.random.default_rng([self.seed, 0, number])
        row = Batch.of(torch.from_numpy(self._tokens(number, rng)))
        reach = (0, self.base_window, self.target if beyond else self.base_window)[number % 3]
        return self._in_pieces(replace(row, stands_in=row.positions >= SINK_TOKENS), reach, rng)

    def probe(self) -> tuple[Batch, Placing]:
        """A few tokens with wide gaps, at which every rotary pair has turned."""
        row = Batch.of(torch.from_numpy(self.text.ids(np.arange(4 * SINK_TOKENS))))
        return row, in_pieces(np.ones(row.length, bool), self.base_window, _PIECES)

    def _stretched(self, queries: np.ndarray, free: np.ndarray, span: int, rng: np.random.Generator) -> Exercise:
        placings = stretched(free, span, self.base_window, self.settings.distil.far_share, rng)
        if self.settings.window == "plain":
            placings = (
                replace(placings[0], log_weights=0 * placings[0].log_weights),
                replace(placings[1], log_weights=0 * placings[1].log_weights),
            )
        return Exercise(torch.from_numpy(queries), *placings)

    def _long_span(self, whole_share: float, rng: np.random.Generator) -> int:
        return self.target if rng.random() < whole_share else int(rng.integers(self.base_window, self.target + 1))

    def exercise(self, row: Batch, kind: str, rng: np.random.Generator) -> Exercise:
        """On a random start of the row."""
        most = min(row.length, self.base_window)
        size = int(rng.integers(most // (4 if kind == "short" else 2), most + 1))
        among = np.arange(1 if kind == "short" else max(1, size - int(_ASKING * most)), size)
        queries = np.sort(rng.permutation(among)[: max(1, int(_QUERIES * self.length))])
        free = (np.arange(size) >= SINK_TOKENS) & (np.arange(size) < size - int(_UNBROKEN * most))
        # A wide window's short distances would be rare under an even draw.
        within = (
            size * (self.base_window / size) ** rng.random()
            if rng.random() < 0.3
            else rng.integers(size, self.base_window + 1)
        )
        span = {"short": size, "within": int(within), "long": self._long_span(self.settings.full_span_share / 2, rng)}[
            kind
        ]
        return self._stretched(queries, free, span, rng)

    def answering(self, row: Batch, rng: np.random.Generator) -> Exercise:
        """A drill's row at new distances. Its queries are the tokens that predict an answer's."""
        span = self._long_span(self.settings.full_span_share, rng)
        return self._stretched(np.flatnonzero(row.answer[0]) - 1, row.stands_in[0].numpy(), span, rng)

    def _frame(self, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        """What comes before the text, and between a question and its reply."""
        if self.tokenizer.chat_template and rng.random() < _IN_CHAT:
            before, after = chat.frame(self.tokenizer)
            return encode(self.tokenizer, before), after
        return self.text.start_tokens, ""

    def _haystack(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < _REPEATED_HAYSTACK:
            return np.resize(self._cut(self.text, min(count, int(rng.integers(8, 40))), rng), count)
        return self._cut(self.code if rng.random() < self.settings.distil.code_share / 2 else self.text, count, rng)

    def drill_row(self, number: int, beyond: bool) -> tuple[Batch, Placing]:
        """Facts in text, then a question on each. No question sees another."""
        rng = np.random.default_rng([self.seed, 1, number])
        head, turn = self._frame(rng)
        haystack = self._haystack(max(int(_DRILL_TEXT * self.length), 2 * SINK_TOKENS), rng)
        room = self.base_window - len(head) - len(haystack)
        facts: list[np.ndarray] = []
        replies: list[tuple[np.ndarray, int]] = []
        for drill in self.drills.draw(rng, self.settings.distil.drills):
            asking = f"\n{drill.question.rstrip() if turn else drill.question}{turn}{drill.lead}"
            question, reply = encode(self.tokenizer, asking), encode(self.tokenizer, asking + drill.answer)
            (fact,) = encode_text(self.tokenizer, [f" {drill.fact}"])
            room -= len(fact) + len(reply)
            if room < 0 and facts:
                break
            facts.append(np.array(fact))
            replies.append((reply, len(question)))
        places = np.sort(rng.integers(0, len(haystack), len(facts)))
        places[0] *= rng.random() >= _FACT_AT_THE_START
        texts = np.split(haystack, places)
        pieces = [(head, False), (texts[0], True)]
        pieces += [
            piece for fact, text in zip(facts, texts[1:], strict=True) for piece in ((fact, False), (text, True))
        ]
        context = sum(len(ids) for ids, _ in pieces)
        pieces += [(reply, False) for reply, _ in replies]
        row = Batch.of(torch.from_numpy(np.concatenate([ids for ids, _ in pieces])))
        is_text = np.concatenate([np.full(len(ids), text) for ids, text in pieces])
        branches = [np.full(context, SHARED), *(np.full(len(reply), at) for at, (reply, _) in enumerate(replies))]
        answers = [np.zeros(context, bool), *(np.arange(len(reply)) >= asked for reply, asked in replies)]
        answer = torch.from_numpy(np.concatenate(answers))[None]
        documents = torch.from_numpy(np.concatenate(branches)).int()[None]
        stands_in = torch.from_numpy(is_text)[None] & (row.positions >= SINK_TOKENS)
        row = replace(row, weights=answer / len(replies), answer=answer, documents=documents, stands_in=stands_in)
        return self._in_pieces(row, self.target if beyond else self.base_window, rng)
