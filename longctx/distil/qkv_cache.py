"""Every layer's queries, keys and values before RoPE, for some rows that the base has read.

From them a layer's attention can be run again at any positions, for a few queries, at a small share of a pass's cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longctx.batch import SHARED, Batch, send
from longctx.distil.dataset import Row
from longctx.distil.heads import Heads, attention_of, linear_layers
from longctx.distil.positions import PositionMap
from longctx.model.attention import AttentionArgs, AttentionInputs
from longctx.model.hooks import hooked
from longctx.model.language import LanguageModel
from longctx.rope.rotary import Rotary

PROBE_TOKENS = 16
Observer = Callable[[AttentionInputs, dict[str, Tensor], Tensor], None]
"""Called in each layer with its attention's inputs, its projections' outputs by name, and its attention's output."""


class LayerQKV(NamedTuple):
    """Each is [heads, slots, width], in half precision."""

    queries: Tensor
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class CachedRow:
    row: Row
    start: int
    """The slot of its first token."""
    features: Tensor | None = None
    """[sequel, width]: the input of the teacher's output head at the sequel's tokens."""
    gains: np.ndarray | None = None
    """[sequel]: how far the passage moves the teacher's prediction there, as a KL divergence."""


class Geometry:
    """The rotations and the attention bias of some tokens under one position map. Like layers share them."""

    def __init__(self, model: LanguageModel, rotary: Rotary, placed: PositionMap, documents: Tensor, queries: Tensor):
        assert model.stack is not None
        before = torch.arange(len(documents)) <= queries[:, None]  # [queries, keys]
        visible = before & ((documents == SHARED) | (documents == documents[queries, None]))
        distances = placed.positions[queries, None] - placed.positions
        self._layers = list(zip(model.stack.kinds, model.stack.windows, strict=True))
        self._made = {
            (kind, window): (
                torch.complex(*rotary.by_pair(send(placed.positions, model.device), kind)),
                send(
                    torch.where(visible & (distances < (window or torch.inf)), placed.log_weights, -torch.inf),
                    model.device,
                ),
            )
            for kind, window in set(self._layers)
        }

    def __getitem__(self, layer: int) -> tuple[Tensor, Tensor]:
        """Complex rotations, [tokens, pairs], and the bias, [queries, tokens]."""
        return self._made[self._layers[layer]]


def teacher_pass(model: LanguageModel, batch: Batch, observe: Observer | None = None) -> Tensor:
    """The base on one row. Returns the output head's input, [tokens, width]."""
    stack, projected = model.stack, dict[str, Tensor]()
    assert stack is not None
    placed, every = PositionMap.unweighted(batch.positions[0]), torch.arange(batch.length)
    geometry = Geometry(model, model.rotary, placed, batch.documents[0], every)

    def attend(inputs: AttentionInputs) -> Tensor:
        output = inputs.attended(geometry[inputs.layer][1])
        if observe:
            observe(inputs, projected, output)
        return output

    handles = [
        module.register_forward_hook(lambda _m, _x, output, name=name: projected.update({name: output}))
        for layer in model.decoder.layers
        for name, module in linear_layers(attention_of(layer)).items()
    ]
    batch = batch.to(model.device)
    with hooked(handles), model.running(model.rotary.geometry.window):
        hidden = stack.embed(batch.ids).requires_grad_(torch.is_grad_enabled())
        return stack.normalize(stack.run(hidden, batch, AttentionArgs(attend=attend), range(stack.depth)))[0]


@torch.no_grad()
def find_heads(model: LanguageModel, ids: np.ndarray) -> list[Heads]:
    """The few tokens are spread over the window, so that every rotary pair has turned."""
    batch, found = Batch.of(torch.from_numpy(ids)), []
    batch = replace(batch, positions=batch.positions * max(1, (model.rotary.geometry.window - 1) // len(ids)))

    def observe(inputs: AttentionInputs, projected: dict[str, Tensor], _output: Tensor) -> None:
        kind, attention = model.spec.kinds[inputs.layer], attention_of(model.decoder.layers[inputs.layer])
        rotations = torch.complex(*model.rotary.by_pair(batch.positions[0].to(model.device), kind))
        found.append(Heads.found(attention, projected, inputs, rotations))

    teacher_pass(model, batch, observe)
    return found


class QKVCache:
    @torch.no_grad()
    def __init__(self, model: LanguageModel, heads: Sequence[Heads], rows: Sequence[Row]) -> None:
        starts = np.cumsum([0, *(row.batch.length for row in rows)]).tolist()
        self._model, self._heads = model, heads
        self.layers = [
            LayerQKV(*(self._empty(count, starts[-1], each.queries.width) for count in (*each.counts, each.counts[1])))
            for each in heads
        ]
        self.rows = [self._record(row, start) for row, start in zip(rows, starts, strict=False)]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float16, device=self._model.device)

    def _record(self, row: Row, start: int) -> CachedRow:
        def store(inputs: AttentionInputs, projected: dict[str, Tensor], _output: Tensor) -> None:
            heads = self._heads[inputs.layer]
            parts = [part.of(projected[part.projection]) for part in (heads.queries, heads.keys)]
            for stored, new in zip(self.layers[inputs.layer], (*parts, inputs.value[0]), strict=True):
                stored[:, start : start + row.batch.length] = new.clamp(-6e4, 6e4)

        model = self._model
        features = teacher_pass(model, row.batch, store)
        if not row.sequel:
            return CachedRow(row, start)
        features = features[-row.sequel :].clone()
        alone = teacher_pass(model, Batch.of(torch.cat([row.batch.ids[0, :1], row.batch.ids[0, -row.ending :]])))
        with model.running(model.rotary.geometry.window):
            with_passage, without = (model.head(each).log_softmax(-1) for each in (features, alone[-row.sequel :]))
        gains = (with_passage.exp() * (with_passage - without)).sum(-1)
        return CachedRow(row, start, features, gains.double().cpu().numpy().clip(min=1e-6))
