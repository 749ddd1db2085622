"""What `data` makes and `model` consumes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

SHARED = -1
"""The document number of a context that every document after it sees."""


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. On the way to a GPU, the host does not wait for the kernels that are queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Batch:
    """Rows of one length. Every tensor is [rows, tokens]."""

    ids: Tensor
    weights: Tensor
    """The loss weight of predicting each token from those before it. The first column is 0."""
    positions: Tensor
    stands_in: Tensor
    """True for a haystack token that, seen from afar, also stands for skipped ones."""
    documents: Tensor
    """A token attends only to those with the same number, and to `SHARED` ones."""
    answer: Tensor
    """True on a planted passkey's answer."""

    @classmethod
    def of(cls, ids: Tensor) -> Self:
        """Plain text: every token but the first is scored."""
        ids = torch.atleast_2d(ids).long()
        weights = torch.ones(ids.shape)
        weights[:, 0] = 0
        no = torch.zeros(ids.shape, dtype=torch.bool)
        return cls(ids, weights, torch.arange(ids.shape[1]).repeat(len(ids), 1), no, no.int(), no.clone())

    @classmethod
    def stack(cls, batches: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(change(getattr(self, field.name)) for field in fields(self)))

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: send(tensor, device))

    def pin_memory(self) -> Self:
        return self.map(Tensor.pin_memory)

    def sampled(self, count: int | None) -> Self:
        """Score only `count` evenly spread text tokens of each row, and any answer."""
        if count is None or count >= self.length - 1:
            return self
        keep = self.answer.clone()
        keep[:, 1 + ((torch.arange(count, dtype=torch.float64) + 0.5) * (self.length - 1) / count).long()] = True
        return replace(self, weights=self.weights * keep)
