"""A `train` table's keys for the `distil` objective."""

from typing import Annotated

from pydantic import Field

from longctx.config.sections.base import Fraction, Positive, Settings, Share, Weight, Whole


class DistilSettings(Settings):
    drills: Annotated[int, Field(ge=0, le=64)] = 12
    """Named facts in each step's recall drill. With 0 a step has no drill."""
    drill_every: Positive = 1
    """Only every this many steps have a drill."""
    drill_rate: Weight = 0.4
    """The drills' learning rate, as a share of `lr`."""
    drill_from: Fraction = 0.4
    """Drills leave this share of the layers, the lowest ones, alone."""
    long_weight: Weight = 0.15
    """The weight of a long row's attention transfer, beside a short row's. With 0 there are no long rows."""
    replays: Annotated[int, Field(ge=0, le=8)] = 1
    """Earlier rows that each step transfers from again, which needs no new pass of the base."""
    code_share: Share = 0.35
    """The share of rows that are code, from Python's standard library."""
    sample_share: Share = 0.2
    """The share that the base wrote itself. A chat model, which answers built-in prompts, gets twice this."""
    sample_rows: Whole = 32
    """Texts that the base writes. With 0, the user's data takes their share."""
    sample_tokens: Annotated[int, Field(ge=16, le=4096)] = 128
    """The length of each."""
