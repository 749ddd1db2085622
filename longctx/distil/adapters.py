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

from longctx.distil.heads import Heads, Projection, attention_of, linear_layers
from longctx.model.build import decoder_of
from longctx.runtime import console

LinearLayers = list[dict[str, nn.Linear]]


class QKAdapter(nn.Module):
    """One layer's matrices, those of the queries first. A head's row vector is multiplied by its own."""

    whitening: Tensor
    """The inverse square root of each head's input covariance. The optimizer steps in these coordinates."""
    fisher: Tensor
    """For each query head, what an error in its output costs the predictions."""

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads
        identity = torch.eye(heads.queries.width).repeat(sum(heads.counts), 1, 1)
        self.matrices = nn.Parameter(identity.clone())
        self.register_buffer("fisher", identity[: heads.counts[0]].clone())
        self.register_buffer("whitening", identity)

    def parts(self, matrices: Tensor) -> Iterator[tuple[Projection, Tensor]]:
        return zip((self.heads.queries, self.heads.keys), matrices.split(self.heads.counts), strict=True)

    def hooks(self, matrices: Tensor) -> list[Any]:
        def hook(part: Projection, own: Tensor) -> Any:
            def mix(_projection: Any, _inputs: Any, output: Tensor) -> Tensor:
                mixed = output.clone()
                with torch.autocast(output.device.type, enabled=False):
                    part.of(mixed).copy_(part.of(output).float() @ own)
                return mixed

            return getattr(self.heads.attention, part.projection).register_forward_hook(mix)

        return [hook(part, own) for part, own in self.parts(matrices)]


def _from_release_71a20cf(_module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    """Its snapshots have another name for the Fisher matrices, and a copy of the matrices that is not needed."""
    if anchors := [name for name in state if name.endswith(".anchor")]:
        console.say(
            "An earlier release began this training. It goes on under today's teacher, which reads far passages."
        )
    for name in anchors:
        del state[name]
        state[name.replace(".anchor", ".fisher")] = state.pop(name.replace(".anchor", ".sensitivity"))


class QKAdapters(nn.Module):
    """Every layer's adapter. They are kept outside the model, so a snapshot holds nothing that is frozen."""

    def __init__(self, heads: Sequence[Heads]) -> None:
        super().__init__()
        self.each: Any = nn.ModuleList(map(QKAdapter, heads))
        self.register_load_state_dict_pre_hook(_from_release_71a20cf)

    def matrices(self) -> dict[str, Tensor]:
        """What a checkpoint stores, so that the next stage goes on from them unrounded."""
        return {
            f"each.{layer}.matrices": each.matrices.data.to("cpu", copy=True) for layer, each in enumerate(self.each)
        }

    def hooks(self, first_trained: int) -> list[Any]:
        """Until they are removed, the model is the student. Layers below `first_trained` pass no gradient."""
        return [
            handle
            for layer, each in enumerate(self.each)
            for handle in each.hooks(each.matrices if layer >= first_trained else each.matrices.detach())
        ]

    @torch.no_grad()
    def continue_from(self, base: LinearLayers, merged: LinearLayers) -> None:
        """For a checkpoint that stores no matrices: recover by least squares those that were merged into `base`."""
        for adapter, *layers in zip(self.each, base, merged, strict=True):
            for part, own in adapter.parts(adapter.matrices.data):
                before, after = (torch.cat(_rows(layer, part), -1).double() for layer in layers)
                own += torch.linalg.solve(_steadied(before @ before.mT), before @ (after - before).mT).to(own)

    @torch.no_grad()
    def merge_into(self, base: LinearLayers) -> None:
        for adapter, layer in zip(self.each, base, strict=True):
            for part, own in adapter.parts(adapter.matrices.cpu()):
                for rows in _rows(layer, part):
                    rows.copy_(own.mT @ rows.float())


def projections(model: PreTrainedModel) -> LinearLayers:
    """Each layer's linear maps that may give queries or keys."""
    layers = (linear_layers(attention_of(layer)) for layer in decoder_of(model).layers)
    return [{name: each for name, each in layer.items() if name[0] in "qk"} for layer in layers]


def _rows(layer: dict[str, nn.Linear], part: Projection) -> list[Tensor]:
    """Views of the part's weights, and of any bias, as [heads, width, inputs]."""
    tensors = (each.data for each in (layer[part.projection].weight, layer[part.projection].bias) if each is not None)
    return [tensor.view(len(tensor) // part.width, part.width, -1)[part.heads] for tensor in tensors]


def _steadied(gram: Tensor) -> Tensor:
    """Add a small ridge, since a head wider than its input has directions that no weight reaches."""
    return gram + 1e-9 * gram.diagonal(dim1=1, dim2=2).mean() * torch.eye(gram.shape[-1])
