"""The rows of text that `distil` learns from. Each is a function of the seed and its number."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.batch import Batch
from longctx.config.sections.distil import DistilSettings
from longctx.config.sections.train import TrainSettings
from longctx.data import chat
from longctx.data.corpus import Corpus
from longctx.data.prompt_tokens import chat_head
from longctx.distil.needles import NeedleWriter
from longctx.distil.retrieval import LEAD_IN, Haystack
from longctx.examples.passages import MOST_COPIED, copied_share
from longctx.examples.windows import SINK_TOKENS

_SEQUEL, _BREAK, _HAYSTACK = 1 / 4, 1 / 16, 3 / 8
"""As shares of a row: a sequel, the unrelated tokens just before it, and a drill's haystack."""
_TRIES_FOR_A_SEQUEL = 4
_ROWS_AN_EXCERPT = 9
"""Among this many consecutive rows, those of the user's text all come from one excerpt of the target's length."""
_REPEATED_HAYSTACK = 0.15
_IN_CHAT = 0.5
_GOLDEN = 0.618034


def haystack_tokens(row: int, scale: int, room: int) -> int:
    """A scaled haystack leaves at least half of the `room` for facts."""
    least = max(int(_HAYSTACK * row), 4 * SINK_TOKENS)
    return max(least, min(scale * least, room // 2))


@dataclass(frozen=True)
class Row:
    batch: Batch
    """The tokens, at the positions where the base reads them."""
    ending: int = 0
    """If not 0, the row is a passage and then, after a gap, this many tokens: some unrelated ones, and the sequel."""
    sequel: int = 0
    excerpt: range | None = None
    """The part of the user's text that it was cut from. Rows that share one could lie in the same long prompt."""

    @property
    def kind(self) -> str:
        return "text" if self.excerpt else "code" if self.sequel else "the base's own"

    @property
    def holds_conversations(self) -> bool:
        """True if the row is separate short texts, which stand for nothing longer."""
        return bool(self.batch.documents.any())


@dataclass(frozen=True)
class DistillationData:
    text: Corpus
    code: Corpus
    samples: np.ndarray
    """[rows, tokens] that the base wrote itself."""
    tokenizer: PreTrainedTokenizerBase
    needles: NeedleWriter
    settings: TrainSettings
    seed: int
    base_window: int
    """As much of it as the teacher reads."""
    target: int

    def under(self, distil: DistilSettings) -> Self:
        return replace(self, settings=self.settings.model_copy(update={"distil": distil}))

    @property
    def length(self) -> int:
        return min(self.settings.skip_tokens, self.base_window)

    def _cut(self, corpus: Corpus, count: int, rng: np.random.Generator, within: range | None = None) -> np.ndarray:
        within = within or range(len(corpus))
        return corpus.ids(rng.integers(within.start, within.stop - count + 1) + np.arange(count))

    def _excerpt(self, number: int) -> range:
        size, rng = min(self.target, len(self.text)), np.random.default_rng([self.seed, 3, number // _ROWS_AN_EXCERPT])
        start = int(rng.integers(len(self.text) - size + 1))
        return range(start, start + size)

    def _own_text(self, rng: np.random.Generator) -> Row:
        width = self.samples.shape[1]
        texts = self.samples[rng.integers(len(self.samples), size=-(-self.length // width))]
        row = Batch.of(torch.from_numpy(texts.reshape(-1)[: self.length]))
        if self.tokenizer.chat_template:  # each is a conversation of its own
            row = replace(row, documents=(row.positions // width).int() + 1, positions=row.positions % width)
        return Row(row)

    def passage_row(self, corpus: Corpus, rng: np.random.Generator, excerpt: range | None = None) -> Row:
        """A passage that its sequel does not merely copy, with the sequel a random way on in the base's window."""
        head, sequel, other = self.text.start_tokens, *(max(1, int(s * self.length)) for s in (_SEQUEL, _BREAK))
        for _ in range(_TRIES_FOR_A_SEQUEL):
            ids = self._cut(corpus, self.length - len(head) - other, rng, excerpt)
            if copied_share(ids[:-sequel], ids[-sequel:]) <= MOST_COPIED:
                break
        unrelated = self._cut(self.code if rng.random() < 0.5 else self.text, other, rng)
        row = Batch.of(torch.from_numpy(np.concatenate([head, ids[:-sequel], unrelated, ids[-sequel:]])))
        row.positions[:, -other - sequel :] += int((self.base_window - self.length) * rng.uniform(0.1, 0.6))
        return Row(row, other + sequel, sequel, excerpt)

    def row(self, number: int, passage: bool = False) -> Row:
        """The base's own text, code and the user's text are interleaved, so even a few rows hold all three."""
        shares, rng = self.settings.distil, np.random.default_rng([self.seed, 0, number])
        own = shares.sample_share * (2 if self.tokenizer.chat_template else 1) if len(self.samples) else 0
        if not passage and number * _GOLDEN % 1 < own:
            return self._own_text(rng)
        if number * _GOLDEN**0.5 % 1 < shares.code_share:
            return self.passage_row(self.code, rng)
        return self.passage_row(self.text, rng, self._excerpt(number))

    def haystack(self, number: int) -> Haystack:
        rng, room = np.random.default_rng([self.seed, 1, number]), min(self.base_window, len(self.text), len(self.code))
        count = haystack_tokens(self.length, self.settings.distil.haystack_scale, room)
        lead_in = LEAD_IN * count // haystack_tokens(self.length, 1, room)
        if rng.random() < _REPEATED_HAYSTACK:
            text = np.resize(self._cut(self.text, min(count, int(rng.integers(8, 40))), rng), count)
        else:
            text = self._cut(self.code if rng.random() < self.settings.distil.code_share / 2 else self.text, count, rng)
        if self.tokenizer.chat_template and rng.random() < _IN_CHAT:
            return Haystack(chat_head(self.tokenizer), text, chat.frame(self.tokenizer)[1], lead_in)
        return Haystack(self.text.start_tokens, text, "", lead_in)
