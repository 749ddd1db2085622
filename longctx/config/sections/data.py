"""`[data]`: the text."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from longctx.config.lengths import Count
from longctx.config.sections.base import Settings


class DataSettings(Settings):
    source: str = "builtin"
    """A file, a folder, a hub data set, `pg19` or `builtin`."""
    more: tuple[str, ...] = ()
    """Further sources, as a repeated `--data` names them."""
    weights: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = ()
    """Each source's share of the tokens, `source` first. Without them, each counts by its size."""
    revision: str | None = None
    """A hub data set's branch, tag or commit."""
    subset: str | None = None
    """A hub data set's configuration."""
    split: str | None = None
    """Read only this split of a hub data set, and hold documents out of it."""
    column: str = "text"
    """The column that holds each document."""
    encoding: str = "utf-8"
    """The encoding of text, JSON and CSV files."""
    validation_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """The share of tokens held out, by document, for each of validation and test where the source has none."""
    train_tokens: Count = 200_000_000
    """Stop reading the training split after this many tokens."""
    eval_tokens: Count = 20_000_000
    """The same for each of the validation and test splits."""
    rules: Literal[1, 2] = 2
    """With 1, files are divided into splits as release 003f614 divided them. Its runs set this themselves."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source, *self.more)

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.sources):
            raise ValueError(f"there are {len(self.weights)} weights for {len(self.sources)} sources")
        return self

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; try utf-8, latin-1, cp1252 or utf-16") from None
