"""One layer's keys and values."""

import torch
from torch import Tensor


class KeyValues:
    """Filled in place up to `capacity` tokens, or trimmed to a sliding `window`."""

    def __init__(self, capacity: int, window: int | None = None) -> None:
        self.capacity, self.window = capacity, window if window and window < capacity else None
        self.length = 0
        self._tensors: list[Tensor] = []

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add tokens, and return all that they can attend to."""
        added = key.shape[2]
        if self.window:
            if self._tensors:
                key, value = torch.cat((self._tensors[0], key), 2), torch.cat((self._tensors[1], value), 2)
            self._tensors = [x[:, :, -self.window :].clone() for x in (key, value)]
            return key, value
        if added == self.capacity:
            self._tensors = [key, value]
        else:
            self._tensors = self._tensors or [
                x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (key, value)
            ]
            for stored, new in zip(self._tensors, (key, value), strict=True):
                stored[:, :, self.length : self.length + added] = new
        self.length += added
        return self.contents()

    def contents(self) -> tuple[Tensor, Tensor]:
        end = None if self.window else self.length
        return self._tensors[0][:, :, :end], self._tensors[1][:, :, :end]

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens. A sliding window no longer has them, and is emptied."""
        self.length, self._tensors = (0, []) if self.window else (length, self._tensors)

    def move(self, device: torch.device) -> None:
        self._tensors = [x.to(device) for x in self._tensors]
