"""A transformers causal LM, scored in memory that is linear in length."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from longctx import kernels
from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model import proof
from longctx.model.attention import Unsupported
from longctx.model.backbone import Backbone
from longctx.model.loss import Smoothing, Targets, head_forward, score_logits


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


class LanguageModel(Backbone):
    """It runs by the fastest path that gives stock transformers' logits."""

    def __init__(self, model: PreTrainedModel, settings: RuntimeSettings | None = None) -> None:
        super().__init__(model, settings)
        self.smoothing = Smoothing()
        kernels.reroute_linear_layers(model)
        if self.spec.extensible:
            try:
                path, reason = proof.choose_path(self)
                self.spec = replace(self.spec, reason=reason)
            except Unsupported as error:
                path, self.spec = "stock", replace(self.spec, refusal=str(error))
                self._restore_rotary()
            self.take(path)
        if self.settings.mlp_tile and self.stack is None:
            raise LongctxError(f"runtime.mlp_tile is not available for {self.config.model_type} models.")
        if self._head_scale:
            head = model.get_output_embeddings()
            head.forward = functools.partial(head_forward, head)

    @torch.no_grad()
    def below_rescaled(self, batch: Batch) -> Tensor | None:
        """The output of the layers that no factor touches, to pass as `below` for every candidate."""
        if self.stack is None or not self.stack.first_rescaled:
            return None
        batch = batch.to(self.device)
        with self.running(batch.length):
            return self.stack.run(
                self.stack.embed(batch.ids), batch, self.attention_args(batch), range(self.stack.first_rescaled)
            )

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
            loss, nll, correct = self.scored(features, Targets(labels[scored], weights[scored], self.smoothing))
        nll, correct = (x.new_zeros(scored.shape).masked_scatter(scored, x).roll(1, 1) for x in (nll, correct))
        return Scores(loss, nll, correct)

    def scored(self, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """From [tokens, features]: the summed objective, and each token's loss and whether it ranked first."""
        if not self._head_scale:
            return score_logits(features, targets)
        return self.model.get_output_embeddings()(features * self._head_scale, replace(targets, softcap=self._softcap))
