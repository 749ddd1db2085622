"""The one place where factors are installed."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from longctx.batch import send
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import GLOBAL, Geometry


def _by_layer_type(stock: nn.Module) -> bool:
    return "layer_type" in inspect.signature(stock.forward).parameters and hasattr(stock, f"{GLOBAL}_inv_freq")


@dataclass(frozen=True)
class Layout:
    """How a family hands its angles to its layers."""

    pairs: tuple[int, ...]
    """The rotary pair of each column."""
    is_complex: bool = False
    keeps_float32: bool = False

    @classmethod
    def of(cls, stock: nn.Module, geometry: Geometry) -> Self | None:
        """Read from the angles at position 1, which are the frequencies. None if those are not the config's."""
        arguments = (torch.ones(1, 1, dtype=torch.long), *[GLOBAL] * _by_layer_type(stock))
        exact, half = (stock(torch.zeros(1, 1, 1, dtype=each), *arguments) for each in (torch.float32, torch.bfloat16))
        turned = (exact if isinstance(exact, Tensor) else torch.complex(*exact)).flatten()
        stated = torch.from_numpy(geometry.plain_frequencies() / geometry.short_base)
        errors, pairs = (turned.angle()[:, None] / stated - 1).abs().min(1)
        if not (errors.max() < 0.01 and (turned.abs() / geometry.base_scale - 1).abs().max() < 0.01):
            return None
        return cls(tuple(pairs.tolist()), isinstance(exact, Tensor), half[0].dtype != torch.bfloat16)


class Rotary(nn.Module):
    """Takes the place of a model's rotary embedding.

    The frequencies are plain float64 attributes, not buffers: casting a model or sharding it rounds
    its buffers, and a bf16 frequency is 160 radians off at 128k. For the same reason `stock` is no submodule.
    """

    stock: Any

    def __init__(self, geometry: Geometry, layout: Layout | None = None, stock: nn.Module | None = None) -> None:
        super().__init__()
        self.geometry = geometry
        self.layout = layout or Layout((*range(geometry.pairs),) * 2)
        vars(self)["stock"] = stock
        self.config = getattr(stock, "config", None)  # some families read it from here
        self.by_layer_type = stock is not None and _by_layer_type(stock)
        """Other kinds of layer have a RoPE of their own, which factors leave alone."""
        self.sequence_length = 0
        """The whole sequence's span, which picks the set: a chunk or shard must not pick its own."""
        self._columns = torch.tensor(self.layout.pairs)
        self._plain = torch.from_numpy(geometry.plain_frequencies())
        self._base = self._plain / torch.tensor(geometry.long_base, dtype=torch.float64)
        self.install(RopeFactors.identity(geometry.pairs))

    def install(self, factors: RopeFactors, short: RopeFactors | None = None) -> None:
        self._long, self._short = (self._plain / torch.from_numpy(f) for f in self.geometry.compose(factors, short))
        self._scale = torch.tensor(self.geometry.base_scale * factors.attention_scale, dtype=torch.float64)
        self.factors = factors

    @contextmanager
    def spanning(self, span: int) -> Iterator[None]:
        """For stock layers, which cannot be given the span as an argument."""
        before, self.sequence_length = self.sequence_length, span
        try:
            yield
        finally:
            self.sequence_length = before

    def install_genes(self, factors: RopeFactors) -> Tensor:
        """Install one set, and return the log-factors and log-scale as a leaf to differentiate by."""
        self.install(factors)
        genes = torch.tensor([*factors.factors, factors.attention_scale], dtype=torch.float64).log().requires_grad_()
        self._long = self._short = self._base / genes[:-1].exp()
        self._scale = self.geometry.base_scale * genes[-1].exp()
        return genes

    def by_pair(self, positions: Tensor, layer_type: str) -> tuple[Tensor, Tensor]:
        """The cosines and sines at one row's positions, each [tokens, pairs] in fp32."""
        found = self(torch.zeros(1, device=positions.device), positions[None], layer_type)
        cos, sin = (found.real, found.imag) if self.layout.is_complex else found
        if self.by_layer_type and layer_type != GLOBAL:
            return cos[0, :, : cos.shape[-1] // 2], sin[0, :, : cos.shape[-1] // 2]
        columns = send(torch.tensor([self.layout.pairs.index(pair) for pair in range(self.geometry.pairs)]), cos.device)
        return cos[0][:, columns], sin[0][:, columns]

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = GLOBAL, span: int = 0, **_: Any) -> Any:
        if self.by_layer_type and layer_type != GLOBAL:
            return self.stock(x, position_ids, layer_type)
        # A model that also reads images gives three planes of positions, which for text are the same.
        positions = (position_ids[0] if position_ids.ndim == 3 else position_ids)[..., None].double()
        is_long = (span or self.sequence_length or int(position_ids.max()) + 1) > self.geometry.switch
        angles = positions * send(self._long if is_long else self._short, x.device)
        if self.factors.start_tokens:
            angles = torch.where(positions < self.factors.start_tokens, positions * send(self._base, x.device), angles)
        dtype, columns = torch.float32 if self.layout.keeps_float32 else x.dtype, send(self._columns, x.device)
        cos, sin = (
            (wave * send(self._scale, x.device)).to(dtype)[..., columns] for wave in (angles.cos(), angles.sin())
        )
        return torch.complex(cos, sin) if self.layout.is_complex else (cos, sin)
