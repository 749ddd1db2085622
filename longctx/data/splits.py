"""Training, validation and test text from any sources, each prepared when it is first needed."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from longctx.config.sections.data import DataSettings
from longctx.data import combine
from longctx.data.corpus import Corpus, prepare
from longctx.data.sources import Source, open_sources
from longctx.errors import LongctxError
from longctx.runtime import console

_SLACK = 0.6
"""Whole documents are held out if they miss the share by no more than this part of it."""
_CAUSES = {"empty": "empty", "no_column": "without the column {!r}", "either": "empty or without the column {!r}"}


@dataclass
class SourceSplits:
    """A split that the source lacks is taken, by document, from the one nearest to it in purpose."""

    source: Source
    settings: DataSettings
    tokenizer: PreTrainedTokenizerBase
    chat: bool
    notes: list[str] = field(default_factory=list)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            console.say(note)

    def given(self, role: str, budget: int | None = None) -> Corpus:
        usual = self.settings.train_tokens if role == "train" else self.settings.eval_tokens
        corpus = prepare(self.source.splits[role], self.tokenizer, self.settings, budget or usual, self.chat)
        if counts := [f"{count:,} {_CAUSES[cause]}" for cause, count in corpus.left_out.items()]:
            self._note(f"Left out of {corpus.name}: {'; '.join(counts).format(self.settings.column)}.")
        return corpus

    def _divide(self, corpus: Corpus, share: float, names: tuple[str, str], keep: int = 1) -> tuple[Corpus, Corpus]:
        if self.chat and self.settings.rules > 1 and len(corpus.sizes) <= keep:
            self._note(f"{corpus.name} has too few conversations to hold any out, so all serve as {names[1]} too.")
            return corpus, corpus
        first, second = corpus.divide(share, names, keep, math.inf if self.chat or self.settings.rules == 1 else _SLACK)
        if second.offsets[0] not in corpus.offsets:
            self._note(f"{corpus.name} has too few documents to hold out whole ones, so its {names[1]} part cuts one.")
        return first, second

    @cached_property
    def _from_train(self) -> dict[str, Corpus]:
        named = self.source.splits
        if "train" not in named:
            raise LongctxError(f"{self.source.name} has no train split; it has {', '.join(named)}.")
        whole = rest = self.given("train")
        # Conversations are only validated on, so they give up no test part.
        wanted = ("validation",) if self.chat and self.settings.rules > 1 else ("test", "validation")
        missing = [] if "validation" in named else [role for role in wanted if role not in named]
        parts, size = {}, min(self.settings.validation_share * len(whole), self.settings.eval_tokens)
        for index, role in enumerate(missing):
            rest, parts[role] = self._divide(rest, size / len(rest), ("training", role), keep=len(missing) - index)
        return {**parts, "train": rest}

    @cached_property
    def _from_validation(self) -> tuple[Corpus, Corpus]:
        return self._divide(self.given("validation"), 0.5, ("validation", "test"))

    @cached_property
    def train(self) -> Corpus:
        corpus = self._from_train["train"]
        if self.settings.rules == 1 or corpus is self.validation:
            return corpus
        tested = "test" in self.source.splits or not self.chat
        repeated = combine.duplicates(corpus, [self.validation, *([self.test] if tested else [])])
        if not repeated.any():
            return corpus
        found = (
            f"{repeated.sum():,} of the {len(repeated):,} documents of {corpus.name} are duplicates of held-out ones"
        )
        if len(self.source.splits) == 1 and repeated.mean() > 0.5:
            self._note(
                f"{found}. The source repeats itself, so they stay, and held-out figures will flatter the model."
            )
            return corpus
        if repeated.all():
            raise LongctxError(f"{found}, which leaves nothing to train on. Give each split its own text.")
        self._note(f"{found}, and are not trained on.")
        return combine.without(corpus, repeated)

    @cached_property
    def validation(self) -> Corpus:
        if "validation" not in self.source.splits:
            return self._from_train["validation"]
        whole = "test" in self.source.splits or (self.chat and self.settings.rules > 1)
        return self.given("validation") if whole else self._from_validation[0]

    @cached_property
    def test(self) -> Corpus:
        if "test" in self.source.splits:
            return self.given("test")
        return self._from_validation[1] if "validation" in self.source.splits else self._from_train["test"]


class Splits:
    def __init__(self, settings: DataSettings, tokenizer: PreTrainedTokenizerBase, chat: bool = False) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.each = [SourceSplits(source, settings, tokenizer, chat) for source in open_sources(settings, chat)]

    def _mixed(self, role: str) -> Corpus:
        parts, trains = [getattr(each, role) for each in self.each], role == "train"
        budget = self.settings.train_tokens if trains else self.settings.eval_tokens
        return parts[0] if len(parts) == 1 else combine.mixed(parts, self.settings.weights, budget, repeat=trains)

    @cached_property
    def train(self) -> Corpus:
        corpus = self._mixed("train")
        if (
            len(self.each) > 1
            and 0 < (repeated := combine.duplicates(corpus, [self.validation, self.test])).mean() < 0.5
        ):
            console.say(f"{repeated.sum():,} documents are duplicates of another source's held-out ones, and left out.")
            return combine.without(corpus, repeated)
        return corpus

    @cached_property
    def validation(self) -> Corpus:
        return self._mixed("validation")

    @cached_property
    def test(self) -> Corpus:
        return self._mixed("test")

    def for_evaluation(self) -> list[Corpus]:
        """Of each source, the test split if there is one, else everything."""
        return [
            each.given(role, self.settings.eval_tokens)
            for each in self.each
            for role in (["test"] if "test" in each.source.splits else each.source.splits)
        ]

    def _made(self, trained_with: dict[str, Any]) -> bool:
        """These are the very sources that a model was made with."""
        theirs = [trained_with["source"], *trained_with.get("more", ())] if trained_with else []
        return [Path(each).resolve() for each in theirs] == [
            Path(s).expanduser().resolve() for s in self.settings.sources
        ]

    def scores_training_text(self, trained_with: dict[str, Any]) -> bool:
        return self._made(trained_with) and any("test" not in each.source.splits for each in self.each)

    def for_evaluation_of(self, trained_with: dict[str, Any]) -> list[Corpus]:
        """Longest first. Of the very sources that a model was made with, only the part that was held out for tests."""
        if self._made(trained_with):
            return [Splits(self.settings.model_copy(update=trained_with), self.tokenizer).test]
        return sorted(self.for_evaluation(), key=len, reverse=True)
