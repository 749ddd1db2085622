"""How an attention module turns its projections into queries and keys, so that it can be replayed from a cache."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from longctx.model.attention import AttentionInputs, Unsupported

Pairing = Literal["halves", "neighbours", "none"]


def attention_of(layer: nn.Module) -> Any:
    if (found := getattr(layer, "self_attn", None) or getattr(layer, "attention", None)) is None:
        raise Unsupported("its layers hold their attention under an unusual name")
    return found


def linear_layers(attention: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in attention.named_children() if isinstance(module, nn.Linear)}


@dataclass(frozen=True)
class Projection:
    """Where a layer's queries, or its keys, come from."""

    projection: str
    heads: slice
    """Which of the projection's heads they are. A fused projection gives all three kinds."""
    width: int
    norm: Any

    def of(self, projected: Tensor) -> Tensor:
        """From [..., tokens, features] to a view that is [heads, tokens, width]."""
        return projected.flatten(0, -2).unflatten(-1, (-1, self.width))[:, self.heads].transpose(0, 1)

    def normed(self, x: Tensor) -> Tensor:
        if self.norm is None:
            return x
        by_token = x.transpose(0, 1)
        over_all_heads = self.norm.weight.shape == (by_token.shape[1:].numel(),)
        return self.norm(by_token.flatten(1) if over_all_heads else by_token).view(by_token.shape).transpose(0, 1)


def interleaved(x: Tensor, pairs: int, pairing: Pairing) -> Tensor:
    """Reorder a head's width so that each rotary pair is two neighbours. That leaves every dot product as it is."""
    if pairing != "halves":
        return x
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return _joined(torch.complex(first, second), rest)


def _joined(rotary: Tensor, rest: Tensor) -> Tensor:
    both = torch.view_as_real(rotary).flatten(-2)
    return torch.cat([both, rest], -1) if rest.shape[-1] else both


def apply_rope(x: Tensor, rotations: Tensor, pairing: Pairing) -> Tensor:
    """Rotate [heads, tokens, width] by complex [tokens, pairs]. The result is `interleaved`."""
    if pairing == "none":
        return x
    pairs = rotations.shape[-1]
    if pairing == "halves":
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    else:
        first, second, rest = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]
    return _joined(torch.complex(first, second) * rotations, rest)


def _places(names: list[str], queries: int, keys: int) -> Iterator[tuple[tuple[str, slice], tuple[str, slice]]]:
    if "q_proj" in names and "k_proj" in names:
        yield ("q_proj", slice(None)), ("k_proj", slice(None))
    for name in names:
        yield (name, slice(queries)), (name, slice(queries, queries + keys))
        yield (name, slice(0, None, 3)), (name, slice(1, None, 3))


@dataclass(frozen=True)
class Heads:
    attention: Any
    queries: Projection
    keys: Projection
    pairing: Pairing
    scale: float
    counts: tuple[int, int]
    """The numbers of query heads and of key heads."""

    @classmethod
    def found(cls, attention: Any, projected: dict[str, Tensor], inputs: AttentionInputs, rotations: Tensor) -> Self:
        """Try each usual way, and keep the one that gives what the module itself gave."""
        counts, width = (inputs.query.shape[1], inputs.key.shape[1]), inputs.query.shape[-1]
        norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        norms = [norm if getattr(norm, "weight", None) is not None else None for norm in norms]
        names = [name for name, output in projected.items() if name[0] in "qk" and output.shape[-1] % width == 0]
        errors: dict[float, Self] = {}
        pairings: tuple[Pairing, ...] = ("halves", "neighbours", "none")
        for places, pairing in itertools.product(_places(names, *counts), pairings):
            parts = [Projection(name, heads, width, norm) for (name, heads), norm in zip(places, norms, strict=True)]
            raw = [part.of(projected[part.projection]).float() for part in parts]
            if tuple(map(len, raw)) == counts:
                ours = torch.cat(
                    [apply_rope(part.normed(x), rotations, pairing) for part, x in zip(parts, raw, strict=True)]
                )
                theirs = interleaved(torch.cat([inputs.query[0], inputs.key[0]]).float(), rotations.shape[-1], pairing)
                errors[float((ours - theirs).norm() / theirs.norm())] = cls(
                    attention, parts[0], parts[1], pairing, inputs.scale, counts
                )
        if not min(errors, default=1) < 0.02 or inputs.value.shape[-1] != width:
            raise Unsupported("its queries and keys are more than a projection, a norm and RoPE")
        return errors[min(errors)]

    @property
    def form(self) -> tuple[object, ...]:
        """Layers of one form can be replayed together, as if they were one layer with more heads."""
        return self.pairing, self.scale, self.counts, self.queries.width, self.queries.norm is None

    def without_modules(self) -> Self:
        """A copy that is enough to merge adapters by, and keeps no model alive."""
        return replace(
            self, attention=None, queries=replace(self.queries, norm=None), keys=replace(self.keys, norm=None)
        )

    def rotated(
        self, parts: Sequence[Projection], x: Tensor, rotations: Tensor, adapter: Tensor | None = None
    ) -> Tensor:
        """Take cached [heads, tokens, width] through any adapter, the heads' norm and RoPE.

        The heads may be those of several like layers, one after the other, each with its own of the `parts`.
        """
        with torch.autocast(x.device.type, enabled=False):
            x = x.float() if adapter is None else x.float() @ adapter
            if parts[0].norm is not None:
                x = torch.cat([part.normed(own) for part, own in zip(parts, x.chunk(len(parts)), strict=True)])
            return apply_rope(x, rotations, self.pairing)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """The heads' outputs, from rotated [heads, tokens, width] and a [queries, keys] bias."""
        with torch.autocast(query.device.type, enabled=False):
            grouped = query.reshape(len(key), -1, query.shape[-1])  # a group's heads share one product with its keys
            logits = torch.baddbmm(bias.repeat(len(query) // len(key), 1), grouped, key.mT, alpha=self.scale)
            return (logits.softmax(-1) @ value.float()).view(query.shape)
