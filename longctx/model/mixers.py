"""What `distil` trains: for each attention head, a square matrix that mixes its queries or keys before RoPE.

Rescaling changes which distance each rotary pair stands for. Much of that can be undone by moving a head's content
between its pairs, which is a linear map on the head's own output. Such maps are few numbers, so little text settles
them, and they merge exactly into the projections.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longctx.model.build import decoder_of
from longctx.model.heads import Heads, Part, attention_of, linear_layers

Projections = list[dict[str, nn.Linear]]


class Mixer(nn.Module):
    """One layer's matrices, those of the queries first. A head's row vector is multiplied by its own."""

    anchor: Tensor
    """The matrices as they were when the rows in use were recorded, so that a resume records the same."""
    whitening: Tensor
    """Of each head's input. The optimizer steps in these coordinates."""
    sensitivity: Tensor
    """For each query head, what an error in its output costs the predictions."""

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads
        identity = torch.eye(heads.queries.width).repeat(sum(heads.counts), 1, 1)
        self.matrices = nn.Parameter(identity.clone())
        self.register_buffer("anchor", identity.clone())
        self.register_buffer("sensitivity", identity[: heads.counts[0]].clone())
        self.register_buffer("whitening", identity)

    @property
    def untrained(self) -> bool:
        """As of the anchor."""
        return bool((self.anchor == torch.eye(self.anchor.shape[-1], device=self.anchor.device)).all())

    def parts(self, matrices: Tensor) -> Iterator[tuple[Part, Tensor]]:
        return zip((self.heads.queries, self.heads.keys), matrices.split(self.heads.counts), strict=True)

    def hooks(self, matrices: Tensor) -> list[Any]:
        """Until they are removed, the layer computes under these matrices."""

        def hook(part: Part, own: Tensor) -> Any:
            def mix(_projection: Any, _inputs: Any, output: Tensor) -> Tensor:
                mixed = output.clone()
                with torch.autocast(output.device.type, enabled=False):
                    part.of(mixed).copy_(part.of(output).float() @ own)
                return mixed

            return getattr(self.heads.attention, part.projection).register_forward_hook(mix)

        return [hook(part, own) for part, own in self.parts(matrices)]


class Mixers(nn.Module):
    """They are kept outside the model, so a snapshot holds nothing that is frozen."""

    def __init__(self, heads: Sequence[Heads]) -> None:
        super().__init__()
        self.each: Any = nn.ModuleList(map(Mixer, heads))

    @torch.no_grad()
    def continue_from(self, base: Projections, merged: Projections) -> None:
        """Take the matrices that an earlier stage merged into `base`."""
        for mixer, *layers in zip(self.each, base, merged, strict=True):
            for part, own in mixer.parts(mixer.matrices.data):
                before, after = (torch.cat(_rows(layer, part), -1).double() for layer in layers)
                own += torch.linalg.solve(_steadied(before @ before.mT), before @ (after - before).mT).to(own)

    @torch.no_grad()
    def merge_into(self, base: Projections) -> None:
        for mixer, layer in zip(self.each, base, strict=True):
            for part, own in mixer.parts(mixer.matrices.cpu()):
                for rows in _rows(layer, part):
                    rows.copy_(own.mT @ rows.float())


def projections(model: PreTrainedModel) -> Projections:
    """Those that may give queries or keys."""
    layers = (linear_layers(attention_of(layer)) for layer in decoder_of(model).layers)
    return [{name: each for name, each in layer.items() if name[0] in "qk"} for layer in layers]


def _rows(layer: dict[str, nn.Linear], part: Part) -> list[Tensor]:
    """Views of the part's weights, and of any bias, as [heads, width, inputs]."""
    tensors = (each.data for each in (layer[part.projection].weight, layer[part.projection].bias) if each is not None)
    return [tensor.view(len(tensor) // part.width, part.width, -1)[part.heads] for tensor in tensors]


def _steadied(gram: Tensor) -> Tensor:
    """A head wider than its input has directions that no weight reaches."""
    return gram + 1e-9 * gram.diagonal(dim1=1, dim2=2).mean() * torch.eye(gram.shape[-1])
