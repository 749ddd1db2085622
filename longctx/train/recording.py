"""A row's queries, keys and values in every layer, before RoPE.

Given those, a layer's attention can be run again at any positions, for a few queries, at a small share of a pass's
cost. So one pass through the model serves many steps.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longctx.batch import SHARED, Batch
from longctx.data.stretch import Placing
from longctx.model.attention import AttentionArgs, AttentionInputs
from longctx.model.heads import Angles, Heads, attention_of, linear_layers
from longctx.model.hooks import hooked
from longctx.model.language import LanguageModel
from longctx.model.mixers import Mixer
from longctx.rope.rotary import Rotary


@dataclass(frozen=True)
class Recorded:
    """One layer's. Each is [heads, tokens, width], in half precision."""

    queries: Tensor
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Recording:
    row: Batch
    layers: list[Recorded]


@dataclass(frozen=True)
class View:
    """Some of a row's queries, and the keys up to the last of them, under one placing and one set of factors."""

    model: LanguageModel
    rotary: Rotary
    row: Batch
    placing: Placing
    queries: Tensor

    @functools.cached_property
    def length(self) -> int:
        return int(self.queries[-1]) + 1

    @functools.cached_property
    def _made(self) -> dict[Any, tuple[Tensor, Angles, Tensor]]:
        return {}

    def at(self, layer: int) -> tuple[Tensor, Angles, Tensor]:
        """The keys' positions and angles, and the [queries, keys] bias on the logits."""
        stack = self.model.stack
        assert stack is not None
        key = (stack.kinds[layer], stack.windows[layer])
        if key not in self._made:
            index, documents = torch.arange(self.length), self.row.documents[0, : self.length]
            # A layer with a RoPE of its own slides, and at true length never sees across a gap.
            positions = (self.row.positions[0] if stack.local[layer] else self.placing.positions)[: self.length]
            visible = (index <= self.queries[:, None]) & (
                (documents == SHARED) | (documents == documents[self.queries, None])
            )
            visible &= positions[self.queries, None] - positions < (stack.windows[layer] or torch.inf)
            weights = self.placing.log_weights[: self.length] * (not stack.local[layer])
            if (pieces := self.placing.pieces) is not None:
                weights = weights * (pieces[: self.length] < pieces[self.queries, None])
            positions, bias = (x.to(self.model.device) for x in (positions, torch.where(visible, weights, -torch.inf)))
            self._made[key] = positions, self.rotary.by_pair(positions, stack.kinds[layer]), bias
        return self._made[key]

    def through(self, layer: int, hidden: Tensor, attend: Callable[[AttentionInputs], Tensor]) -> Tensor:
        """The stock layer on the queries' `hidden` states, with `attend` in place of its attention."""
        assert self.model.stack is not None
        positions = self.at(layer)[0][None, self.queries]
        return self.model.stack.layer(layer, hidden, positions, AttentionArgs(attend=attend), self.rotary)


def _halved(x: Tensor) -> Tensor:
    return x.clamp(-6e4, 6e4).to(torch.float16).contiguous()


def _layers(
    view: View, mixed: Sequence[tuple[Mixer, Tensor]] = ()
) -> Iterator[tuple[dict[str, Tensor], AttentionInputs]]:
    """For each layer in turn: its projections' plain outputs, and what its attention was given."""
    model = view.model
    assert model.stack is not None
    hidden, projected, seen = (
        model.stack.embed(view.row.ids.to(model.device)),
        dict[str, Tensor](),
        list[AttentionInputs](),
    )

    def attend(given: AttentionInputs, bias: Tensor) -> Tensor:
        seen.append(given)
        return given.attended(bias)

    for index, layer in enumerate(model.decoder.layers):
        handles = [
            module.register_forward_hook(lambda _m, _x, output, name=name: projected.update({name: output}))
            for name, module in linear_layers(attention_of(layer)).items()
        ]
        handles += Mixer.hooks(*mixed[index]) if mixed else []
        with hooked(handles):
            hidden = view.through(index, hidden, functools.partial(attend, bias=view.at(index)[2]))
        yield projected, seen.pop()


@torch.no_grad()
def find_heads(view: View) -> list[Heads]:
    return [
        Heads.found(attention_of(view.model.decoder.layers[index]), projected, seen, view.at(index)[1])
        for index, (projected, seen) in enumerate(_layers(view))
    ]


@torch.no_grad()
def record(view: View, mixers: Sequence[Mixer], matrices: Sequence[Tensor]) -> Recording:
    """A pass under each layer's `matrices`, or with none, of the base as it is."""
    layers, mixed = [], list(zip(mixers, matrices, strict=False))
    for mixer, (projected, seen) in zip(mixers, _layers(view, mixed), strict=True):
        queries, keys = (part.of(projected[part.projection]) for part in (mixer.heads.queries, mixer.heads.keys))
        layers.append(Recorded(_halved(queries), _halved(keys), _halved(seen.value[0])))
    return Recording(view.row, layers)
