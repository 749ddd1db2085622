"""One rescale factor for each rotary pair."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import isotonic_regression

from longctx.errors import LongctxError


@dataclass(frozen=True)
class RopeFactors:
    """Pair i turns at the base's frequency over `factors[i]`, and cos and sin grow by `attention_scale`."""

    factors: tuple[float, ...]
    attention_scale: float = 1.0
    start_tokens: int = 0
    """Positions below this keep the base's frequencies."""
    portable: tuple[float, int] | None = None
    """The `factor` and `original_max_position_embeddings` of the stock config that gives them, if one was asked for."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(map(float, self.factors)))
        if not self.factors:
            raise LongctxError("There are no factors.")
        for index, factor in enumerate(self.factors):
            if not (math.isfinite(factor) and factor >= 1):
                raise LongctxError(f"Factor {index} is {factor}; factors must be finite and at least 1.")
        if any(low > high for low, high in itertools.pairwise(self.factors)):
            raise LongctxError("Factors must not decrease from one rotary pair to the next.")
        if not (math.isfinite(self.attention_scale) and self.attention_scale > 0):
            raise LongctxError(f"The attention scale is {self.attention_scale}; it must be finite and positive.")
        if self.start_tokens < 0:
            raise LongctxError(f"The start-token threshold is {self.start_tokens}; it cannot be negative.")

    @classmethod
    def identity(cls, pairs: int) -> Self:
        return cls((1.0,) * pairs)

    @classmethod
    def nearest(cls, log_factors: Iterable[float], attention_scale: float, highest: float = math.inf) -> Self:
        """The closest valid factors, by isotonic regression. A running maximum would drift upward."""
        fitted = np.exp(isotonic_regression(np.fromiter(log_factors, float)).x)
        return cls(tuple(np.clip(fitted, 1, highest).round(5)), round(float(attention_scale), 5))

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        portable = tuple(record["portable"]) if record.get("portable") else None
        return cls(tuple(record["factors"]), record["attention_scale"], record["start_tokens"], portable)

    def to_dict(self) -> dict[str, Any]:
        record = {"factors": list(self.factors), "attention_scale": self.attention_scale}
        return record | {"start_tokens": self.start_tokens} | ({"portable": [*self.portable]} if self.portable else {})

    @property
    def is_identity(self) -> bool:
        return self.factors[-1] == 1 and self.attention_scale == 1
