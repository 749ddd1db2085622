"""The one place where factors are installed."""

from typing import Any

import torch
from torch import Tensor, nn

from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import GLOBAL, Geometry


class Rotary(nn.Module):
    """Takes the place of a model's rotary embedding.

    The frequencies are plain float64 attributes, not buffers: casting a model or sharding it rounds
    its buffers, and a bf16 frequency is 160 radians off at 128k.
    """

    def __init__(self, geometry: Geometry, local_frequencies: Tensor | None = None) -> None:
        super().__init__()
        self.geometry = geometry
        self.local_frequencies = local_frequencies
        self.sequence_length = 0
        """The whole sequence's span, which picks the set: a chunk or shard must not pick its own."""
        self._plain = torch.from_numpy(geometry.plain_frequencies())
        self._base = self._plain / torch.tensor(geometry.long_base, dtype=torch.float64)
        self.install(RopeFactors.identity(geometry.pairs))

    def install(self, factors: RopeFactors, short: RopeFactors | None = None) -> None:
        self._long, self._short = (self._plain / torch.from_numpy(f) for f in self.geometry.compose(factors, short))
        self._scale = torch.tensor(self.geometry.base_scale * factors.attention_scale, dtype=torch.float64)
        self.factors = factors

    def install_genes(self, factors: RopeFactors) -> Tensor:
        """Install one set, and return the log-factors and log-scale as a leaf to differentiate by."""
        self.install(factors)
        genes = torch.tensor([*factors.factors, factors.attention_scale], dtype=torch.float64).log().requires_grad_()
        self._long = self._short = self._base / genes[:-1].exp()
        self._scale = self.geometry.base_scale * genes[-1].exp()
        return genes

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str = GLOBAL, **_: Any) -> tuple[Tensor, Tensor]:
        positions = position_ids[..., None].double()
        if layer_type != GLOBAL and self.local_frequencies is not None:
            angles, scale = positions * self.local_frequencies.to(x.device), torch.ones(())
        else:
            is_long = (self.sequence_length or int(position_ids.max()) + 1) > self.geometry.switch
            angles, scale = positions * (self._long if is_long else self._short).to(x.device), self._scale
            if self.factors.start_tokens:
                angles = torch.where(positions < self.factors.start_tokens, positions * self._base.to(x.device), angles)
        cos, sin = ((wave * scale.to(x.device)).to(x.dtype) for wave in (angles.cos(), angles.sin()))
        return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
