"""Runs a known family's stock layers one at a time, doing only the work that is asked for."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.model.attention import Call, KeysStored
from longctx.model.cache import KeyValues
from longctx.model.spec import ModelSpec
from longctx.rope.geometry import GLOBAL
from longctx.rope.rotary import Rotary


def _tiled(mlp: Callable[[Tensor], Tensor], tile: int, hidden: Tensor) -> Tensor:
    if hidden.shape[1] <= tile or not torch.is_grad_enabled():
        return mlp(hidden)
    return torch.cat([checkpoint(mlp, part, use_reentrant=False) for part in hidden.split(tile, 1)], 1)


class Stack:
    def __init__(self, model: PreTrainedModel, rotary: Rotary, settings: RuntimeSettings) -> None:
        self.base: Any = model.base_model
        self.rotary, self.settings = rotary, settings
        self.windows = ModelSpec.of(model.config).windows
        # Gemma 3's sliding layers have a RoPE of their own, which factors leave alone.
        self.local = [window is not None and rotary.local_frequencies is not None for window in self.windows]
        self.first_rescaled = self.local.index(False) if False in self.local else 0
        self.depth = len(self.windows)
        self.close_gaps = True
        """At true length a local layer never sees across a skip, so it is given positions without gaps."""
        if settings.mlp_tile:
            for layer in self.base.layers:
                layer.mlp.forward = functools.partial(_tiled, layer.mlp.forward, settings.mlp_tile)

    def embed(self, ids: Tensor) -> Tensor:
        hidden = self.base.get_input_embeddings()(ids)
        return self.base.emb_dropout(hidden) if hasattr(self.base, "emb_dropout") else hidden

    def normalize(self, hidden: Tensor) -> Tensor:
        norm: nn.Module = self.base.norm if hasattr(self.base, "norm") else self.base.final_layer_norm
        return norm(hidden)

    def run(
        self,
        hidden: Tensor,
        batch: Batch,
        call: Call,
        layers: range,
        *,
        wanted: Tensor | None = None,
        caches: list[KeyValues] | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """Pass `hidden`, which may be overwritten, through `layers`. Return its `wanted` columns, or all."""
        for index in layers:
            positions, own = self._as_seen_by(index, batch, call)
            window = own.window
            cache = caches[index] if caches else None
            if cache and cache.window:  # in a replay the other caches are only read, but this one is filled
                own = replace(own, queries=None)
            if cache and self.settings.offload_cache:
                cache.move(hidden.device)
            # Skipping the other queries costs a second projection, so it pays only when they are many.
            is_last = index == self.depth - 1 and not (cache and window)
            if is_last and wanted is not None and 2 * len(wanted) < batch.length:
                hidden, wanted = self._at(index, hidden, positions, own, cache, wanted), None
            elif recompute:
                with torch.autograd.graph.save_on_cpu(True) if self.settings.offload_activations else nullcontext():
                    hidden = checkpoint(self._layer, index, hidden, positions, own, use_reentrant=False)
            else:
                hidden = self._chunked(index, hidden, positions, replace(own, cache=cache))
            if cache and self.settings.offload_cache:
                cache.move(torch.device("cpu"))
        return hidden if wanted is None else hidden[:, wanted]

    def _as_seen_by(self, index: int, batch: Batch, call: Call) -> tuple[Tensor, Call]:
        positions, window = batch.positions, self.windows[index]
        if self.local[index] and self.close_gaps:
            positions = positions[:, :1] + torch.arange(batch.length, device=positions.device)
        return positions, replace(call, window=window, crowding=None if window else call.crowding)

    def _keywords(self, index: int, hidden: Tensor, positions: Tensor, call: Call) -> dict[str, Any]:
        angles = self.rotary(hidden, positions, "sliding_attention" if self.local[index] else GLOBAL)
        return {"attention_mask": None, "position_embeddings": angles, "longctx": call}

    def arguments(self, index: int, hidden: Tensor, batch: Batch, call: Call) -> dict[str, Any]:
        """The keywords with which to call one layer's attention module on its own."""
        return self._keywords(index, hidden, *self._as_seen_by(index, batch, call))

    def _layer(self, index: int, hidden: Tensor, positions: Tensor, call: Call) -> Tensor:
        return self.base.layers[index](hidden, **self._keywords(index, hidden, positions, call))

    def _chunked(self, index: int, hidden: Tensor, positions: Tensor, call: Call) -> Tensor:
        """Without gradients, a layer takes a long sequence in chunks and overwrites it in place."""
        length, size = hidden.shape[1], self.settings.prefill_chunk
        if (
            length <= size
            or torch.is_grad_enabled()
            or self.base.training
            or call.crowding
            or call.documents is not None
        ):
            with suppress(KeysStored):
                return self._layer(index, hidden, positions, call)
            return hidden
        call = replace(call, cache=call.cache or KeyValues(length, call.window))
        for part, at in zip(hidden.split(size, 1), positions.split(size, 1), strict=True):
            with suppress(KeysStored):
                part.copy_(self._layer(index, part, at, call))
        return hidden

    def _at(
        self, index: int, hidden: Tensor, positions: Tensor, call: Call, cache: KeyValues | None, wanted: Tensor
    ) -> Tensor:
        """The last layer: keys and values everywhere, but queries and the MLP only at `wanted`."""
        call = replace(call, cache=cache or KeyValues(hidden.shape[1]))
        assert call.cache is not None
        queries = wanted + call.cache.length
        self._chunked(index, hidden, positions, replace(call, keys_only=True))
        return self._layer(index, hidden[:, wanted], positions[:, wanted], replace(call, queries=queries))
