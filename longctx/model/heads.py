"""One attention module's way from its projections to its queries and keys, so that it can be replayed from them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from longctx.model.attention import AttentionInputs, Unsupported

Pairing = Literal["halves", "neighbours", "none"]
Angles = tuple[Tensor, Tensor]


def attention_of(layer: nn.Module) -> Any:
    if (found := getattr(layer, "self_attn", None) or getattr(layer, "attention", None)) is None:
        raise Unsupported("its layers hold their attention under an unusual name")
    return found


def linear_layers(attention: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in attention.named_children() if isinstance(module, nn.Linear)}


@dataclass(frozen=True)
class Part:
    """The queries or the keys."""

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
        over_all_heads = self.norm.weight.shape == (by_token[0].numel(),)
        return self.norm(by_token.flatten(1) if over_all_heads else by_token).view(by_token.shape).transpose(0, 1)


def apply_rope(x: Tensor, angles: Angles, pairing: Pairing) -> Tensor:
    """`angles` are the cosines and sines, each [tokens, pairs]."""
    if pairing == "none":
        return x
    (cos, sin), pairs = angles, angles[0].shape[-1]
    if pairing == "halves":
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    first, second = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    both = torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)
    return torch.cat([both, x[..., 2 * pairs :]], -1)


def _places(names: list[str], queries: int, keys: int) -> Iterator[tuple[tuple[str, slice], tuple[str, slice]]]:
    if "q_proj" in names and "k_proj" in names:
        yield ("q_proj", slice(None)), ("k_proj", slice(None))
    for name in names:
        yield (name, slice(queries)), (name, slice(queries, queries + keys))
        yield (name, slice(0, None, 3)), (name, slice(1, None, 3))


@dataclass(frozen=True)
class Heads:
    attention: Any
    queries: Part
    keys: Part
    pairing: Pairing
    scale: float
    counts: tuple[int, int]
    """The heads of queries and of keys."""

    @classmethod
    def found(cls, attention: Any, projected: dict[str, Tensor], seen: AttentionInputs, angles: Angles) -> Self:
        """Try each usual way, and keep the one that gives what the module itself gave."""
        counts, width = (seen.query.shape[1], seen.key.shape[1]), seen.query.shape[-1]
        norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        norms = [norm if getattr(norm, "weight", None) is not None else None for norm in norms]
        names = [name for name, output in projected.items() if name[0] in "qk" and output.shape[-1] % width == 0]
        errors: dict[float, Self] = {}
        pairings: tuple[Pairing, ...] = ("halves", "neighbours", "none")
        for places, pairing in itertools.product(_places(names, *counts), pairings):
            parts = [Part(name, heads, width, norm) for (name, heads), norm in zip(places, norms, strict=True)]
            raw = [part.of(projected[part.projection]).float() for part in parts]
            if tuple(map(len, raw)) == counts:
                ours = torch.cat(
                    [apply_rope(part.normed(x), angles, pairing) for part, x in zip(parts, raw, strict=True)]
                )
                theirs = torch.cat([seen.query[0], seen.key[0]]).float()
                errors[float((ours - theirs).norm() / theirs.norm())] = cls(
                    attention, parts[0], parts[1], pairing, seen.scale, counts
                )
        if not min(errors, default=1) < 0.02 or seen.value.shape[-1] != width:
            raise Unsupported("its queries and keys are more than a projection, a norm and RoPE")
        return errors[min(errors)]

    def without_modules(self) -> Self:
        """Enough to merge by, and it keeps no model alive."""
        return replace(
            self, attention=None, queries=replace(self.queries, norm=None), keys=replace(self.keys, norm=None)
        )

    def ready(self, part: Part, x: Tensor, angles: Angles) -> Tensor:
        return apply_rope(part.normed(x), angles, self.pairing)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """From ready [heads, tokens, width] to the heads' outputs. A group's heads share one product with its keys."""
        groups = len(query) // len(key)
        with torch.autocast(query.device.type, enabled=False):
            logits = torch.baddbmm(
                bias.repeat(groups, 1), query.reshape(len(key), -1, query.shape[-1]), key.mT, alpha=self.scale
            )
            return (logits.softmax(-1) @ value).view(query.shape)
