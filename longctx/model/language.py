"""A transformers causal LM, scored in memory that is linear in length."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from longctx.batch import SHARED, Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model import footprint, recurrent
from longctx.model.attention import IMPLEMENTATION, Call, Crowding
from longctx.model.loss import Smoothing, Targets, capped, head_forward, score_logits
from longctx.model.spec import ModelSpec, geometry_of
from longctx.model.stack import Stack
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import rescaled_parameters
from longctx.rope.rotary import Rotary
from longctx.runtime import devices


class Scores(NamedTuple):
    loss: Tensor
    """The objective, summed with the batch's weights."""
    nll: Tensor
    """[rows, tokens]: the plain negative log-likelihood of each scored token, and 0 elsewhere."""
    correct: Tensor
    """[rows, tokens]: whether a scored token was the model's first choice."""


def next_tokens(values: Tensor) -> Tensor:
    """The one place where labels are shifted: column t now describes the token that t predicts."""
    return F.pad(values[:, 1:], (0, 1))


class LanguageModel(nn.Module):
    """Takes over `model`, whose config must state the base's RoPE; factors are then installed here."""

    def __init__(self, model: PreTrainedModel, settings: RuntimeSettings | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.config = model.config
        self.settings = settings or RuntimeSettings()
        self.smoothing = Smoothing()
        self.carry_window: int | None = None
        """Run rows in pieces of this length, carrying a recurrent state from each to the next."""
        self.query_block: int | None = None
        """Queries that a masked attention takes at a time, if not the usual number."""
        self._no_split_modules = model._no_split_modules  # the units that FSDP shards
        self._dtype = devices.DTYPES[devices.precision(self.settings)]
        flash = devices.flash_attention(self.settings)
        self._flash = None if isinstance(flash, str) or devices.context_parallel_size() > 1 else flash
        self._softcap = getattr(self.config, "final_logit_softcapping", None)
        self._stock_recomputes = False
        self.eval()
        self.spec = ModelSpec.of(self.config)
        self.extensible = self.spec.extensible
        self.stack: Stack | None = None
        if self.extensible:
            if not isinstance(self.rotary, Rotary):
                local = getattr(self.rotary, "sliding_attention_inv_freq", None)
                model.base_model.rotary_emb = Rotary(
                    geometry_of(self.config), None if local is None else local.double()
                )
            self.config._attn_implementation = IMPLEMENTATION
            if self.spec.layerwise:
                self.stack = Stack(model, self.rotary, self.settings)
        if self.settings.mlp_tile and self.stack is None:
            raise LongctxError(f"runtime.mlp_tile is not available for {self.config.model_type} models.")
        self._plain_head = self.extensible or self._head_is_plain()
        if self._plain_head:
            head = model.get_output_embeddings()
            head.forward = functools.partial(head_forward, head)

    @property
    def rotary(self) -> Rotary:
        return self.model.base_model.rotary_emb

    @property
    def device(self) -> torch.device:
        return self.model.device

    def install(self, factors: RopeFactors, short: RopeFactors | None = None) -> None:
        self.rotary.install(factors, short)

    def share_weights(self, other: "LanguageModel") -> None:
        """Hold only once the frozen weights that are the same in both models."""
        theirs = dict(other.named_parameters())
        for name, parameter in self.named_parameters():
            if name in theirs and torch.equal(parameter, theirs[name]):
                parameter.data = theirs[name].data

    @torch.no_grad()
    def _head_is_plain(self) -> bool:
        """Some families scale or transform the logits, and only their own forward pass knows how."""
        head, ids = self.model.get_output_embeddings(), torch.arange(4, device=self.device)[None]
        if type(head) is not nn.Linear or self.model.base_model is self.model:
            return False
        hidden = self.model.base_model(input_ids=ids, use_cache=False)[0]
        stock = self.model(input_ids=ids, use_cache=False).logits.float()
        if hidden.shape[-1] != head.in_features:
            return False
        return torch.allclose(capped(head(hidden.to(head.weight.dtype)).float(), self._softcap), stock, atol=1e-6)

    @contextmanager
    def running(self, span: int) -> Iterator[None]:
        """Set the precision, and the factor set for a sequence of `span` positions."""
        limit = getattr(self.config, "max_position_embeddings", None)
        unbounded = rescaled_parameters(self.config) or self.spec.recurrent
        if limit and span > limit and not unbounded:
            raise LongctxError(
                f"This {self.config.model_type} model has {limit:,} positions, so it cannot read {span:,}."
            )
        if self.extensible:
            self.rotary.sequence_length = span
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            yield

    def call_for(self, batch: Batch) -> Call:
        call = Call(
            crowding=Crowding.of(batch),
            documents=batch.documents if batch.documents.any() else None,
            branches=bool((batch.documents == SHARED).any()),
            query_block=self.query_block,
            flash=self._flash,
        )
        if (call.crowding and not self.extensible) or (call.documents is not None and self.stack is None):
            raise LongctxError(f"Weighted skips and document isolation do not work in {self.config.model_type} models.")
        return call

    def recomputes(self, tokens: int) -> bool:
        """Whether a backward pass over this many tokens uses activation checkpointing."""
        return footprint.recomputes(self.config, self.settings, tokens, self._dtype.itemsize, devices.total_memory())

    @torch.no_grad()
    def below_rescaled(self, batch: Batch) -> Tensor | None:
        """The output of the layers that no factor touches, to pass as `below` for every candidate."""
        if self.stack is None or not self.stack.first_rescaled:
            return None
        batch = batch.to(self.device)
        with self.running(batch.length):
            return self.stack.run(
                self.stack.embed(batch.ids), batch, self.call_for(batch), range(self.stack.first_rescaled)
            )

    def _features(self, batch: Batch, wanted: Tensor | None, below: Tensor | None = None) -> Tensor:
        """The head's input at the `wanted` columns, or the logits themselves if the head is not plain."""
        call = self.call_for(batch)
        recompute = torch.is_grad_enabled() and self.recomputes(batch.ids.numel())
        if self.stack is not None:
            hidden = self.stack.embed(batch.ids) if below is None else below.clone()
            layers = range(0 if below is None else self.stack.first_rescaled, self.stack.depth)
            return self.stack.normalize(self.stack.run(hidden, batch, call, layers, wanted=wanted, recompute=recompute))
        module = self.model.base_model if self._plain_head else self.model
        if self.carry_window and batch.length > self.carry_window:
            features = recurrent.carried(module, batch.ids, self.carry_window)
        else:
            if recompute and self.model.supports_gradient_checkpointing and not self._stock_recomputes:
                self._stock_recomputes = True
                # transformers renamed this method during version 5.
                getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()
            extra: dict[str, Any] = {"longctx": call, "position_ids": batch.positions} if self.extensible else {}
            features = module(input_ids=batch.ids, use_cache=False, **extra)[0]
        return features if wanted is None else features[:, wanted]

    def forward(
        self, batch: Batch, below: Tensor | None = None, shard_of: tuple[int, Tensor, Tensor] | None = None
    ) -> Scores:
        """Score the weighted tokens.

        A context-parallel shard comes with `shard_of`: the whole sequence's span, and its labels and
        weights, which were shifted before it was cut.
        """
        batch = batch.to(self.device)
        span, labels, weights = shard_of or (
            int(batch.positions.max()) + 1,
            next_tokens(batch.ids),
            next_tokens(batch.weights),
        )
        scored = weights > 0
        # In training every process must call each layer once, whatever its rows score.
        wanted = None if self.training or not scored.any() else scored.any(0).nonzero()[:, 0]
        with self.running(span):
            features = self._features(batch, wanted, below)[scored if wanted is None else scored[:, wanted]]
            if self._plain_head:
                targets = Targets(labels[scored], weights[scored], self.smoothing, self._softcap)
                loss, nll, correct = self.model.get_output_embeddings()(features, targets)
            else:
                loss, nll, correct = score_logits(features, Targets(labels[scored], weights[scored], self.smoothing))
        nll, correct = (x.new_zeros(scored.shape).masked_scatter(scored, x).roll(1, 1) for x in (nll, correct))
        return Scores(loss, nll, correct)

    def hidden_states(self, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        """What `head` turns into logits."""
        batch = batch.to(self.device)
        with self.running(int(batch.positions.max()) + 1):
            return self._features(batch, wanted)

    def head(self, features: Tensor) -> Tensor:
        if not self._plain_head:
            return features.float()
        layer = self.model.get_output_embeddings()
        return capped(layer(features.to(layer.weight.dtype)).float(), self._softcap)

    def logits(self, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        """[rows, columns, vocabulary]. On a long batch, ask for few columns."""
        features = self.hidden_states(batch, wanted)
        with self.running(int(batch.positions.max()) + 1):
            return self.head(features)
