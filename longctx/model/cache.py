"""One layer's keys and values."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor


class KeyValues:
    """Filled in place up to `capacity` tokens, or trimmed to a sliding `window`.

    A sliding cache also keeps the window before each of the `marks`, which are positions that a branch starts from.
    """

    def __init__(self, capacity: int, window: int | None = None, marks: Collection[int] = ()) -> None:
        self.capacity, self.window = capacity, window if window and window < capacity else None
        self.length, self._marks = 0, marks
        self._tensors: list[Tensor] = []
        self._marked: dict[int, list[Tensor]] = {}

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add tokens, and return all that they can attend to."""
        start, self.length = self.length, self.length + key.shape[2]
        if self.window:
            if self._tensors:
                key, value = torch.cat((self._tensors[0], key), 2), torch.cat((self._tensors[1], value), 2)
            for mark in (each for each in self._marks if start < each <= self.length):
                end = key.shape[2] - (self.length - mark)
                self._marked[mark] = [x[:, :, max(0, end - self.window) : end].clone() for x in (key, value)]
            self._tensors = [x[:, :, -self.window :].clone() for x in (key, value)]
            return key, value
        if key.shape[2] == self.capacity:
            self._tensors = [key, value]
        else:
            self._tensors = self._tensors or [
                x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (key, value)
            ]
            for stored, new in zip(self._tensors, (key, value), strict=True):
                stored[:, :, start : self.length] = new
        return self.contents()

    def contents(self) -> tuple[Tensor, Tensor]:
        end = None if self.window else self.length
        return self._tensors[0][:, :, :end], self._tensors[1][:, :, :end]

    def contents_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """An offloaded cache is copied there, and stays where it is."""
        keys, values = (x.to(device)[:, :, : self.length] for x in self._tensors)
        return keys, values

    def window_before(self, position: int) -> list[Tensor]:
        """Of a sliding cache, at its end or at a mark."""
        return self._tensors if position == self.length else self._marked[position]

    def rewind(self, length: int) -> None:
        """Go on from token `length`. A sliding window no longer has the tokens before it, and is emptied."""
        self.length, self._tensors = length, [] if self.window else self._tensors

    def undoer(self) -> Callable[[], None]:
        """A function that takes back the tokens added from now on. Unlike `rewind`, it restores a sliding window."""
        length, marked, window = self.length, dict(self._marked), self._tensors if self.window else None

        def undo() -> None:
            self.length, self._marked, self._tensors = length, marked, self._tensors if window is None else window

        return undo

    def move(self, device: torch.device) -> None:
        self._tensors = [x.to(device) for x in self._tensors]

    def added_since(self, start: int) -> dict[int, list[Tensor]]:
        """What `restore` needs to get here from `start` tokens: keys and values, by the position where they end."""
        if not self.window:
            return {self.length: [x[:, :, start:].clone() for x in self.contents()]}
        return {mark: each for mark, each in self._marked.items() if mark > start} | {self.length: self._tensors}

    def restore(self, added: dict[int, list[Tensor]]) -> None:
        if self.window:
            self._marked |= {mark: each for mark, each in added.items() if mark in self._marks}
            self.length, self._tensors = max(added), added[max(added)]
        else:
            self.extend(*added[max(added)])
