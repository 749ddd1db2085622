"""The three losses. Each runs a sample's queries against the cached keys and values of its other tokens."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.batch import Batch, send
from longctx.distil.adapters import QKAdapters
from longctx.distil.heads import interleaved
from longctx.distil.qkv_cache import CachedRow, Geometry, QKVCache
from longctx.distil.samples import AttentionSample
from longctx.model.attention import AttentionArgs, AttentionInputs
from longctx.model.language import LanguageModel
from longctx.model.loss import Smoothing, Targets
from longctx.rope.factors import RopeFactors

HEADS_AT_ONCE = 288
"""A GPU replays this many query heads together, since launching one layer's kernels takes longer than running them."""
MOST_KEPT_PAIRS = 2**18
"""With more pairs of a query and a key, the backward pass computes a layer's attention weights again."""


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]


class Student:
    """The teacher is `model` as it is. The student is the same weights under `factors` and the `adapters`."""

    def __init__(self, model: LanguageModel, adapters: QKAdapters, factors: RopeFactors, target: int) -> None:
        assert model.stack is not None
        self.model, self.stack, self.adapters, self.target = model, model.stack, adapters, target
        self.teacher_rotary, self.student_rotary = copy.copy(model.rotary), copy.copy(model.rotary)
        self.teacher_rotary.sequence_length = model.rotary.geometry.window
        self.student_rotary.sequence_length = target
        self.student_rotary.install(factors)
        self.rescaled = [layer for layer, local in enumerate(model.stack.local) if not local]
        self.groups = self.like_layers(HEADS_AT_ONCE if model.device.type == "cuda" else 1)

    def like_layers(self, most_heads: int) -> list[list[int]]:
        """The rescaled layers, in groups that are replayed together."""
        alike = defaultdict(list)
        for layer in self.rescaled:
            alike[self.adapters.each[layer].heads.form, self.stack.kinds[layer], self.stack.windows[layer]].append(
                layer
            )
        sizes = (max(1, most_heads // self.adapters.each[layers[0]].heads.counts[0]) for layers in alike.values())
        return [
            layers[start : start + size]
            for layers, size in zip(alike.values(), sizes, strict=True)
            for start in range(0, len(layers), size)
        ]

    def transfer_loss(self, cache: QKVCache, sample: AttentionSample, weight: float = 0) -> Tensor:
        """Match each head's output to the teacher's on the same cached input. It is about the KL that the errors cause.

        With a `weight`, the gradient is added group by group, so that only one group's logits are ever held.
        """
        student = Geometry(self.model, self.student_rotary, sample.student, sample.documents, sample.queries)
        teacher = Geometry(self.model, self.teacher_rotary, sample.teacher, sample.documents, sample.queries)
        slots, at = (send(each, self.model.device) for each in (sample.slots, sample.queries))
        picks, total = (slots[at], slots, slots), torch.zeros((), device=self.model.device)
        for group in self.groups:
            adapters = [self.adapters.each[layer] for layer in group]
            cached = (map(torch.index_select, cache.layers[layer], (1, 1, 1), picks) for layer in group)
            queries, keys, values = (_joined(each).float() for each in zip(*cached, strict=True))
            heads, every = adapters[0].heads, [each.heads for each in adapters]
            outputs = []  # each [heads, queries, width]
            with torch.set_grad_enabled(bool(weight)):
                own = tuple(map(_joined, zip(*(each.matrices.split(heads.counts) for each in adapters), strict=True)))
                for geometry, matrices in ((student, own), (teacher, (None, None))):
                    rotations, bias = geometry[group[0]]
                    query = heads.rotated([each.queries for each in every], queries, rotations[at], matrices[0])
                    key = heads.rotated([each.keys for each in every], keys, rotations, matrices[1])
                    outputs.append(heads.attend(query, key, values, bias))
                error = outputs[0] - outputs[1]
            slope = error.detach() @ _joined([each.fisher for each in adapters]) / len(at)
            if weight:
                error.backward(slope * weight)
            total += (slope * error.detach()).sum() / 2
        return total

    def features(self, cache: QKVCache, sample: AttentionSample, ids: Tensor) -> Tensor:
        """Run the queries, whose tokens are `ids`, through the whole model. The adapters' hooks must be on."""
        device, context = self.model.device, sample.slots >= 0
        context[sample.queries] = False
        given = context.nonzero()[:, 0]
        slots, columns = send(sample.slots[given], device), send(torch.cat([given, sample.queries]), device)
        geometry = Geometry(self.model, self.student_rotary, sample.student, sample.documents, sample.queries)

        def attend(inputs: AttentionInputs) -> Tensor:
            adapter, cached = self.adapters.each[inputs.layer], cache.layers[inputs.layer]
            rotations, bias = geometry[inputs.layer]
            heads, matrices = adapter.heads, adapter.matrices[adapter.heads.counts[0] :]
            matrices = matrices if inputs.query.requires_grad else matrices.detach()
            query, key = (
                interleaved(x[0].float(), rotations.shape[-1], heads.pairing) for x in (inputs.query, inputs.key)
            )
            keys = heads.rotated(
                [heads.keys], cached.keys.index_select(1, slots), rotations[columns[: len(slots)]], matrices
            )
            values = torch.cat([cached.values.index_select(1, slots).float(), inputs.value[0].float()], 1)

            def attended(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                return heads.attend(query, key, value, bias[:, columns]).transpose(0, 1)[None]

            parts = query, torch.cat([keys, key], 1), values
            if torch.is_grad_enabled() and bias.numel() > MOST_KEPT_PAIRS:
                return checkpoint(attended, *parts, use_reentrant=False, preserve_rng_state=False)
            return attended(*parts)

        batch = replace(Batch.of(ids), positions=sample.student.positions[None, sample.queries]).to(device)
        args = AttentionArgs(attend=attend, rotary=self.student_rotary)
        hidden = self.stack.run(self.stack.embed(batch.ids), batch, args, range(self.stack.depth))
        return self.stack.normalize(hidden)[0]

    def sequel_loss(self, cache: QKVCache, sample: AttentionSample, cached: CachedRow) -> Tensor:
        """The KL divergence from the teacher, which read the passage in its window, at some of a sequel's tokens."""
        assert cached.features is not None
        from_the_end = sample.queries - len(sample.slots)
        with self.model.running(self.target):
            own = self.model.head(self.features(cache, sample, cached.row.batch.ids[0, from_the_end])).log_softmax(-1)
            expected = self.model.head(cached.features[send(from_the_end, self.model.device)]).log_softmax(-1)
        return (expected.exp() * (expected - own)).sum(-1).mean()

    def drill_loss(self, cache: QKVCache, sample: AttentionSample, row: Batch) -> tuple[Tensor, Tensor]:
        """An answer's mean loss, and the share of the answers that are right."""
        scored = row.answer[0, sample.queries + 1].nonzero()[:, 0]
        answers = sample.queries[scored] + 1
        in_question = row.documents[0, answers] == row.documents[0, answers].unique()[:, None]  # [questions, tokens]
        scored, in_question, labels, weights = (
            send(x, self.model.device) for x in (scored, in_question, row.ids[0, answers], row.weights[0, answers])
        )
        with self.model.running(self.target):
            features = self.features(cache, sample, row.ids[0, sample.queries])
            loss, _, correct = self.model.scored(features[scored], Targets(labels, weights, Smoothing()))
        return loss, 1 - (in_question & ~correct).any(1).float().mean()
