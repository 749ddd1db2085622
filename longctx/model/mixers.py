"""What `distil` trains: for each attention head, a square matrix that mixes its queries or keys before RoPE.

Rescaling changes which distance each rotary pair stands for. Much of that can be undone by moving a head's content
between its pairs, which is a linear map on the head's own output. Such maps are few numbers, so little text settles
them, and they merge exactly into the projections.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longctx.model.spec import ModelSpec

_DAMPING = 0.03


def attention_modules(model: PreTrainedModel) -> list[Any]:
    name = ModelSpec.of(model.config).family.attention
    return [getattr(layer, name) for layer in model.base_model.layers]


def projections(model: PreTrainedModel) -> list[nn.Linear]:
    """Layer by layer."""
    names = ModelSpec.of(model.config).family.projections
    return [getattr(attention, name) for attention in attention_modules(model) for name in names]


@contextmanager
def hooked(handles: Iterable[Any]) -> Iterator[None]:
    held = list(handles)
    try:
        yield
    finally:
        for handle in held:
            handle.remove()


def inverse_root(moments: Tensor, damping: float, power: float) -> Tensor:
    """`R` with `R @ R.mT` the damped matrix to the power `-2 * power`, for a batch of second moments."""
    values, vectors = torch.linalg.eigh(moments)
    values = values.clamp(min=0)
    return vectors * (values + damping * values.mean(-1, keepdim=True) + 1e-30).pow(-power).unsqueeze(-2)


class Mixer(nn.Module):
    """One projection's heads. Each of the two losses has its own part, and the parts add up."""

    whitening: Tensor

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.transfer = nn.Parameter(torch.zeros(heads, width, width))
        self.drill = nn.Parameter(torch.zeros(heads, width, width))
        self.register_buffer("whitening", torch.zeros(heads, width, width))

    def calibrate(self, moments: Tensor) -> None:
        """Give the parts whitened inputs, so that a step of one size changes every head by the same share."""
        size = moments.diagonal(dim1=1, dim2=2).mean(-1).sqrt()
        self.whitening = inverse_root(moments, _DAMPING, 0.5) * size[:, None, None]

    def change(self) -> Tensor:
        return (self.transfer + self.drill) @ self.whitening.mT

    def forward(self, output: Tensor) -> Tensor:
        by_head = output.flatten(0, -2).unflatten(-1, (len(self.whitening), -1)).transpose(0, 1)
        return output + (by_head @ self.change().mT.to(output.dtype)).transpose(0, 1).reshape(output.shape)


class Mixers(nn.Module):
    """They are kept outside the model, so a snapshot holds nothing that is frozen."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        config = model.config
        self.width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.depth = config.num_hidden_layers
        self.each: Any = nn.ModuleList(Mixer(p.out_features // self.width, self.width) for p in projections(model))

    def attached(self, model: PreTrainedModel) -> Any:
        pairs = zip(projections(model), self.each, strict=True)
        return hooked(p.register_forward_hook(lambda _p, _x, out, mixer=mixer: mixer(out)) for p, mixer in pairs)

    @contextmanager
    def calibrating(self, model: PreTrainedModel) -> Iterator[None]:
        """Whiten by the second moments of what `model` computes inside the block."""
        seen: dict[nn.Module, list[Tensor]] = {projection: [] for projection in projections(model)}

        def record(projection: nn.Module, _inputs: Any, output: Tensor) -> None:
            by_head = output.flatten(0, -2).unflatten(-1, (-1, self.width)).transpose(0, 1).double()
            seen[projection].append(by_head.mT @ by_head / by_head.shape[1])

        with hooked(projection.register_forward_hook(record) for projection in seen):
            yield
        for mixer, moments in zip(self.each, seen.values(), strict=True):
            mixer.calibrate(torch.stack(moments).mean(0).float())

    def part(self, name: str, from_layer: int = 0) -> list[nn.Parameter]:
        return [getattr(mixer, name) for mixer in self.each[from_layer * len(self.each) // self.depth :]]

    def train_only(self, parameters: list[nn.Parameter]) -> None:
        self.requires_grad_(False)
        for parameter in parameters:
            parameter.requires_grad_(True)

    @torch.no_grad()
    def merge_into(self, model: PreTrainedModel) -> None:
        for projection, mixer in zip(projections(model), self.each, strict=True):
            change = mixer.change().to(projection.weight)
            for tensor in (projection.weight, projection.bias):
                if tensor is not None:
                    tensor += (change @ tensor.view(len(change), self.width, -1)).view_as(tensor)
