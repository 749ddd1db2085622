"""What each training step sees. It is a function of the seed and the step, so the loader's state is one integer."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from longctx.batch import Batch
from longctx.config.sections.train import USUAL_STEPS, TrainSettings
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.examples.conversations import Conversations
from longctx.examples.needles import Prompter
from longctx.examples.windows import FULL, cut_window, repeat_row

_WARM_UP_LENGTH = 48


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)


@dataclass(frozen=True)
class Mixture:
    """A step has `batch_rows` slots of equal size. A slot holds one long window or several shorter ones."""

    corpus: Corpus
    prompter: Prompter
    settings: TrainSettings
    seed: int
    base_window: int
    target: int | None = None
    """The span of long windows. Pretraining has none."""
    chat: Corpus | None = None
    """Conversations take the short windows' place, and long windows then score only their answers."""
    whole: Conversations | None = None
    """The same conversations, each to be a row of its own. Without this they are cut into windows, like text."""

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(n * self.settings.carry_windows for n in self.settings.lengths or (self.base_window,))

    @property
    def short_share(self) -> float:
        if self.target is None:
            return 1.0
        return 1 - self.settings.needle_share if self.chat else self.settings.short_share

    @property
    def window_kind(self) -> str:
        return self.settings.kind(self.target) if self.target else "full"

    @property
    def slot_tokens(self) -> int:
        long = self.settings.real_tokens(self.target) if self.target and self.short_share < 1 else 0
        return max(long, *self.lengths) if self.short_share else long

    def _windows(self, corpus: Corpus) -> tuple[int, int]:
        """How many slots the corpus fills, and the step from one to the next."""
        if self.whole and corpus is self.chat:
            return len(self.whole.slots(self.slot_tokens)), 1
        size = self.slot_tokens - len(corpus.start_tokens)
        if self.settings.overlap >= size:
            raise LongctxError(f"overlap ({self.settings.overlap:,}) must be shorter than the window ({size:,}).")
        corpus.require(size, f"a training window of {self.slot_tokens:,}")
        return (len(corpus) - size) // (size - self.settings.overlap) + 1, size - self.settings.overlap

    @property
    def steps(self) -> int:
        settings = self.settings
        if settings.tokens:
            return math.ceil(settings.tokens / (self.slot_tokens * settings.batch_rows))
        if settings.epochs:
            slots = (
                settings.epochs
                * self._windows(self.chat or self.corpus)[0]
                / (self.short_share or 1 if self.chat else 1)
            )
            return settings.repeat_steps + math.ceil(slots / settings.batch_rows)
        return settings.steps or USUAL_STEPS

    def _start(self, corpus: Corpus, sample: int) -> int:
        count, stride = self._windows(corpus)
        start = int(_order(self.seed, sample // count, count)[sample % count]) * stride
        if self.settings.carry_windows > 1:  # keep the carried windows inside one document, where it is long enough
            document = corpus.documents(np.array(start))
            start = int(max(corpus.starts[document - 1], min(start, corpus.starts[document] - self.slot_tokens)))
        return start

    def _row(self, corpus: Corpus, start: int, span: int, long: bool, needle: bool, rng: np.random.Generator) -> Batch:
        settings, task = self.settings, self.prompter.task(rng, for_gate=False) if needle else None
        shape, weight = settings if long else FULL, settings.answer_weight
        row = cut_window(
            corpus, start, span, rng, shape, task, answer_weight=weight, isolate=settings.isolate_documents
        )
        return replace(row, weights=row.weights * row.answer) if long and self.chat else row

    def _long_rows(self, sample: int, rng: np.random.Generator) -> list[Batch]:
        assert self.target is not None
        tokens, start, rows = self.settings.real_tokens(self.target), self._start(self.corpus, sample), []
        for index in range(self.slot_tokens // tokens):
            whole = rng.random() < self.settings.full_span_share
            span = self.target if whole else round(math.exp(rng.uniform(math.log(tokens), math.log(self.target))))
            # Wrapped, since clamping would start most long spans at the same token.
            first = (
                (start + index * tokens) % max(len(self.corpus) - span + 1, 1)
                if span > tokens
                else start + index * tokens
            )
            needle = self.chat is not None or rng.random() < self.settings.needle_share
            rows.append(self._row(self.corpus, first, span, True, needle, rng))
        return rows

    def _short_rows(self, sample: int, length: int, rng: np.random.Generator) -> list[Batch]:
        settings, corpus, rows = self.settings, self.chat or self.corpus, []
        needle_share = 0 if self.chat else settings.short_needle_share if self.target else settings.needle_share
        start = self._start(corpus, sample)
        if self.whole:
            return [self.whole.row(index) for index in self.whole.slots(self.slot_tokens)[start]]
        for index in range(self.slot_tokens // length):
            draw = rng.random()
            if draw >= 1 - settings.repeat_share and not self.chat:
                rows.append(repeat_row(corpus, length, len(self.prompter.tokenizer), rng))
            else:
                rows.append(self._row(corpus, start + index * length, length, False, draw < needle_share, rng))
        return rows

    def check(self, validation: Corpus) -> None:
        """Raise now if any window would lack text, or room for its prompt."""
        self._windows(self.corpus)
        self._windows(self.chat or self.corpus)
        long = [self.settings.real_tokens(self.target)] if self.target and self.short_share < 1 else []
        validation.require(max(long or self.lengths), "a validation window")
        short_needles = self.settings.short_needle_share if self.target else self.settings.needle_share
        for length in [*(long if self.settings.needle_share else ()), *(self.lengths if short_needles else ())]:
            self._row(self.corpus, 0, length, False, True, np.random.default_rng(0))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> list[Batch]:
        """The rows of one step, for all processes together."""
        settings, rng = self.settings, np.random.default_rng([self.seed, step])
        if step < settings.repeat_steps:
            count = max(1, settings.batch_rows * self.slot_tokens // _WARM_UP_LENGTH)
            return [repeat_row(self.corpus, _WARM_UP_LENGTH, len(self.prompter.tokenizer), rng) for _ in range(count)]
        length, rows = int(rng.choice(self.lengths)), []
        first = (step - settings.repeat_steps) * settings.batch_rows
        for sample in range(first, first + settings.batch_rows):
            shorts = math.floor(sample * self.short_share)  # short slots come at an even pace, not by chance
            if math.floor((sample + 1) * self.short_share) > shorts:
                rows += self._short_rows(shorts if self.chat else sample, length, rng)
            else:
                rows += self._long_rows(sample, rng)
        return rows

    def validation(self, corpus: Corpus, chat: Corpus | Conversations | None = None) -> tuple[list[Batch], list[Batch]]:
        """Held-out text windows, and passkey windows if training has any, cut as the longest training ones are."""
        settings, rng = self.settings, np.random.default_rng([self.seed, 2**32])
        long = self.target is not None and self.short_share < 1
        span = self.target if self.target and long else max(self.lengths)
        places = np.linspace(0, 1, settings.validation_rows, endpoint=False)

        def rows(source: Corpus, span: int, long: bool, needle: bool) -> list[Batch]:
            return [self._row(source, int(at * max(len(source) - span, 0)), span, long, needle, rng) for at in places]

        if isinstance(chat, Conversations):
            text = [chat.row(index) for index in dict.fromkeys(chat.usable[(places * len(chat.usable)).astype(int)])]
        else:
            text = rows(chat, max(self.lengths), False, False) if chat else rows(corpus, span, long, False)
        return text, rows(corpus, span, long, True) if settings.needle_share or settings.short_needle_share else []
