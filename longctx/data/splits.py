"""Training, validation and test text from any source, each prepared when it is first needed."""

from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from longctx.config.sections.data import DataSettings
from longctx.data.corpus import Corpus, prepare
from longctx.data.sources import open_source
from longctx.errors import LongctxError
from longctx.runtime import console


class Splits:
    """A split that the source lacks is taken, by document, from the one nearest to it in purpose."""

    def __init__(self, settings: DataSettings, tokenizer: PreTrainedTokenizerBase, chat: bool = False) -> None:
        self.settings, self.tokenizer, self.chat = settings, tokenizer, chat
        self.source = open_source(settings)

    def _given(self, role: str, budget: int | None = None) -> Corpus:
        usual = self.settings.train_tokens if role == "train" else self.settings.eval_tokens
        return prepare(self.source[role], self.tokenizer, self.settings, budget or usual, self.chat)

    @cached_property
    def _from_train(self) -> dict[str, Corpus]:
        if "train" not in self.source:
            raise LongctxError(f"{self.settings.source} has no train split; it has {', '.join(self.source)}.")
        whole = rest = self._given("train")
        missing = [] if "validation" in self.source else [r for r in ("test", "validation") if r not in self.source]
        if len(whole.offsets) - 1 <= len(missing):
            console.say(f"{whole.name} has too few documents to hold any out, so its last tokens are held out instead.")
        parts, size = {}, min(self.settings.validation_share * len(whole), self.settings.eval_tokens)
        for index, role in enumerate(missing):
            rest, parts[role] = rest.divide(size / len(rest), ("training", role), keep=len(missing) - index)
        return {**parts, "train": rest}

    @cached_property
    def _from_validation(self) -> tuple[Corpus, Corpus]:
        return self._given("validation").divide(0.5, ("validation", "test"))

    @property
    def train(self) -> Corpus:
        return self._from_train["train"]

    @cached_property
    def validation(self) -> Corpus:
        if "validation" not in self.source:
            return self._from_train["validation"]
        return self._given("validation") if "test" in self.source else self._from_validation[0]

    @cached_property
    def test(self) -> Corpus:
        if "test" in self.source:
            return self._given("test")
        return self._from_validation[1] if "validation" in self.source else self._from_train["test"]

    def for_evaluation(self) -> list[Corpus]:
        """The test split if there is one, else everything."""
        roles = ["test"] if "test" in self.source else list(self.source)
        return [self._given(role, self.settings.eval_tokens) for role in roles]

    def for_evaluation_of(self, trained_with: dict[str, Any] | None) -> list[Corpus]:
        """Longest first. Of the very source that a model was made with, only the part that was held out for tests."""
        source = Path(self.settings.source).expanduser().resolve()
        if trained_with and Path(trained_with["source"]).resolve() == source:
            return [Splits(self.settings.model_copy(update=trained_with), self.tokenizer).test]
        return sorted(self.for_evaluation(), key=len, reverse=True)
