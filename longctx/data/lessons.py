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
from longctx.data.tokenizer import encode, encode_text
from longctx.data.windows import SINK_TOKENS

_DRILL_TEXT = 0.25
"""Haystack tokens in a drill, as a share of a row."""
_DRILL_CHUNKS = 6
_REPEATED_HAYSTACK = 0.15
_FACT_AT_THE_START = 0.25
_IN_CHAT = 0.5


@dataclass(frozen=True)
class Lesson:
    """The same tokens as the student and as the teacher see them."""

    student: Batch
    teacher: Batch
    long: bool = False


def shrunk(gaps: np.ndarray, room: int) -> np.ndarray:
    """The gaps cut to a common ceiling, so that together they fit `room`. Small ones stay as they are."""
    ordered = np.sort(gaps)
    ceilings = (room - (np.cumsum(ordered) - ordered)) // np.arange(len(gaps), 0, -1)
    return np.minimum(gaps, ceilings.max())


def _gaps(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.diff(np.sort(np.append(rng.integers(0, total + 1, count - 1), [0, total])))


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

    def _tokens(self, rng: np.random.Generator, whole_row: bool) -> np.ndarray:
        """[rows, tokens] of the user's text, of code, or of the base's own."""
        shares, head, draw = self.settings.distil, self.text.start_tokens, rng.random()
        sampled = shares.sample_share * (2 if self.tokenizer.chat_template else 1) if len(self.samples) else 0
        if draw < sampled:
            rows = self.samples[rng.integers(len(self.samples), size=-(-self.length // self.samples.shape[1]))]
            return rows.reshape(1, -1)[:, : self.length] if whole_row else rows
        corpus = self.code if draw < sampled + (1 - sampled) * shares.code_share else self.text
        return np.concatenate([head, self._cut(corpus, self.length - len(head), rng)])[None]

    def _spread(self, row: Batch, cuts: np.ndarray, gaps: np.ndarray, text: torch.Tensor | None = None) -> Batch:
        """Open `gaps` before the tokens at `cuts`. The `text` tokens stand in for what was skipped."""
        index = np.arange(row.length)
        skipped = np.append(0, np.cumsum(gaps))[np.searchsorted(cuts, index, "right")]
        stands_in = torch.from_numpy((index >= SINK_TOKENS) & (self.settings.window == "weighted"))[None]
        positions = torch.from_numpy(index + skipped)[None]
        return replace(row, positions=positions, stands_in=stands_in if text is None else stands_in & text)

    def _span(self, rng: np.random.Generator) -> int:
        whole = rng.random() < self.settings.full_span_share
        return self.target if whole else int(rng.integers(self.base_window, self.target + 1))

    def lesson(self, number: int) -> Lesson:
        """In turn: an unbroken short row, one spread over the base's window, and one spread over the target."""
        rng = np.random.default_rng([self.seed, 0, number])
        long = number % 3 == 2 and self.settings.distil.long_weight > 0
        unbroken = number % 3 != 1 and not long
        row = Batch.of(torch.from_numpy(self._tokens(rng, whole_row=not unbroken)))
        if unbroken:
            return Lesson(row, row)
        span = self._span(rng) if long else int(rng.integers(self.length, self.base_window + 1))
        cuts = np.sort(rng.integers(1, row.length, self.settings.skip_chunks - 1))
        gaps = _gaps(span - row.length, len(cuts), rng)
        teacher = self._spread(row, cuts, shrunk(gaps, self.base_window - row.length))
        return Lesson(self._spread(row, cuts, gaps), teacher, long)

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

    def drill(self, number: int) -> Batch:
        """Facts in text that spans the target, then a question on each. No question sees another."""
        rng = np.random.default_rng([self.seed, 1, number])
        head, turn = self._frame(rng)
        haystack = self._haystack(max(int(_DRILL_TEXT * self.length), 2 * SINK_TOKENS), rng)
        room = self.target - len(head) - len(haystack)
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
        row = replace(row, weights=answer / len(replies), answer=answer, documents=documents)
        cuts = np.sort(rng.choice(np.flatnonzero(is_text)[1:], _DRILL_CHUNKS - 1))
        gaps = _gaps(max(self._span(rng) - row.length, 0), len(cuts), rng)
        return self._spread(row, cuts, gaps, torch.from_numpy(is_text)[None])
