"""Runs a model's stock layers one at a time, doing only the work that is asked for."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model.attention import AttentionArgs, KeysStored
from longctx.model.cache import KeyValues
from longctx.model.spec import ModelSpec
from longctx.rope.geometry import GLOBAL
from longctx.rope.rotary import Rotary

_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm", "layer_norm")


def _tiled(mlp: Callable[[Tensor], Tensor], tile: int, hidden: Tensor) -> Tensor:
    if hidden.shape[1] <= tile or not torch.is_grad_enabled():
        return mlp(hidden)
    return torch.cat([checkpoint(mlp, part, use_reentrant=False) for part in hidden.split(tile, 1)], 1)


class Stack:
    def __init__(self, decoder: Any, spec: ModelSpec, rotary: Rotary, settings: RuntimeSettings) -> None:
        self.base, self.rotary, self.settings = decoder, rotary, settings
        self.windows, self.kinds = spec.windows, spec.kinds
        self.local = [rotary.by_layer_type and kind != GLOBAL for kind in spec.kinds]
        self.first_rescaled = self.local.index(False) if False in self.local else 0
        self.depth = len(self.windows)
        self.close_gaps = True
        """At true length a local layer never sees across a skip, so it is given positions without gaps."""
        if settings.mlp_tile:
            if not all(hasattr(layer, "mlp") for layer in self.base.layers):
                raise LongctxError(f"runtime.mlp_tile is not available for {decoder.config.model_type} models.")
            for layer in self.base.layers:
                layer.mlp.forward = functools.partial(_tiled, layer.mlp.forward, settings.mlp_tile)

    def embed(self, ids: Tensor) -> Tensor:
        hidden = self.base.get_input_embeddings()(ids)
        if (multiplier := getattr(self.base, "embedding_multiplier", 1)) != 1:
            hidden = hidden * multiplier
        return self.base.emb_dropout(hidden) if hasattr(self.base, "emb_dropout") else hidden

    def normalize(self, hidden: Tensor) -> Tensor:
        norm: nn.Module = next(getattr(self.base, name) for name in _FINAL_NORMS if hasattr(self.base, name))
        return norm(hidden)

    def run(
        self,
        hidden: Tensor,
        batch: Batch,
        args: AttentionArgs,
        layers: range,
        *,
        wanted: Tensor | None = None,
        caches: list[KeyValues] | None = None,
        recompute: bool = False,
        after_layer: Callable[[int], None] = lambda _: None,
    ) -> Tensor:
        """Pass `hidden`, which may be overwritten, through `layers`. Return its `wanted` columns, or all."""
        for index in layers:
            positions, own = self._as_seen_by(index, batch, args)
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
                    hidden = checkpoint(self.layer, index, hidden, positions, own, use_reentrant=False)
            else:
                hidden = self._chunked(index, hidden, positions, replace(own, cache=cache))
            if cache and self.settings.offload_cache:
                cache.move(torch.device("cpu"))
            after_layer(index)
        return hidden if wanted is None else hidden[:, wanted]

    def _as_seen_by(self, index: int, batch: Batch, args: AttentionArgs) -> tuple[Tensor, AttentionArgs]:
        positions, window = batch.positions, self.windows[index]
        if self.local[index] and self.close_gaps and args.attend is None:
            positions = positions[:, :1] + torch.arange(batch.length, device=positions.device)
        span = self.rotary.sequence_length
        skip_bias = None if window is not None and window < span else args.skip_bias
        return positions, replace(args, layer=index, window=window, span=span, skip_bias=skip_bias)

    def layer(self, index: int, hidden: Tensor, positions: Tensor, args: AttentionArgs) -> Tensor:
        kind = self.kinds[index] if self.local[index] else GLOBAL
        angles = (args.rotary or self.rotary)(hidden, positions, kind, args.span)
        named = {"attention_mask": None, "position_embeddings": angles, "position_ids": positions, "longctx": args}
        output = self.base.layers[index](hidden, **named)
        return output[0] if isinstance(output, tuple) else output

    def _chunked(self, index: int, hidden: Tensor, positions: Tensor, args: AttentionArgs) -> Tensor:
        """Without gradients, a layer takes a long sequence in chunks and overwrites it in place."""
        length, size = hidden.shape[1], self.settings.prefill_chunk
        if (
            length <= size
            or torch.is_grad_enabled()
            or self.base.training
            or args.attend
            or args.skip_bias
            or args.documents is not None
        ):
            with suppress(KeysStored):
                return self.layer(index, hidden, positions, args)
            return hidden
        args = replace(args, cache=args.cache or KeyValues(length, args.window))
        for part, at in zip(hidden.split(size, 1), positions.split(size, 1), strict=True):
            with suppress(KeysStored):
                part.copy_(self.layer(index, part, at, args))
        return hidden

    def _at(
        self,
        index: int,
        hidden: Tensor,
        positions: Tensor,
        args: AttentionArgs,
        cache: KeyValues | None,
        wanted: Tensor,
    ) -> Tensor:
        """The last layer: keys and values everywhere, but queries and the MLP only at `wanted`."""
        args = replace(args, cache=cache or KeyValues(hidden.shape[1]))
        assert args.cache is not None
        queries = wanted + args.cache.length
        self._chunked(index, hidden, positions, replace(args, keys_only=True))
        return self.layer(index, hidden[:, wanted], positions[:, wanted], replace(args, queries=queries))
