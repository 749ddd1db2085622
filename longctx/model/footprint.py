"""Memory and compute of a forward or backward pass, from a config alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from transformers import PreTrainedConfig

from longctx.config.sections.runtime import RuntimeSettings
from longctx.model.loss import chunk_rows
from longctx.model.spec import ModelSpec
from longctx.rope.geometry import text_config

_RECOMPUTE_ABOVE = 0.1


@dataclass(frozen=True)
class Shape:
    """The sizes that matter. Widths are summed over heads."""

    width: int
    query: int
    key: int
    mlp: int
    gated: bool
    vocabulary: int
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        config = text_config(config)
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        head = getattr(config, "head_dim", None) or width // heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        mlp = int(np.max(getattr(config, "intermediate_size", None) or 4 * width))  # some state one for each layer
        spec = ModelSpec.of(config)
        return cls(width, heads * head, key_heads * head, mlp, spec.gated_mlp, config.vocab_size, spec.windows)

    def saved_by_attention(self) -> int:
        """Numbers a token that a layer keeps for the backward pass, outside its MLP."""
        return 5 * self.width + 4 * self.query + 2 * self.key

    def saved_by_mlp(self) -> int:
        return (4 if self.gated else 2) * self.mlp

    def saved_by_all(self, tokens: int) -> int:
        return len(self.windows) * tokens * (self.saved_by_attention() + self.saved_by_mlp())

    def logits(self, tokens: int) -> int:
        """Bytes of one chunk's logits, log-probabilities and their gradients."""
        return 4 * 4 * min(tokens, chunk_rows(self.vocabulary)) * self.vocabulary

    def cache(self, length: int, itemsize: int) -> list[int]:
        return [2 * self.key * min(length, window or length) * itemsize for window in self.windows]

    def attention_flops(self, length: int) -> list[float]:
        return [4 * self.query * length * min(length / 2, window or length) for window in self.windows]


def recomputes(config: PreTrainedConfig, settings: RuntimeSettings, tokens: int, itemsize: int, memory: float) -> bool:
    if settings.checkpointing is not None:
        return settings.checkpointing
    return settings.offload_activations or Shape.of(config).saved_by_all(tokens) * itemsize > _RECOMPUTE_ABOVE * memory


def backward_bytes(
    config: PreTrainedConfig, settings: RuntimeSettings, tokens: int, itemsize: int, memory: float
) -> int:
    """The activations at the peak of a forward and backward pass."""
    shape = Shape.of(config)
    tile = min(tokens, settings.mlp_tile or tokens)
    layer = (tokens * shape.saved_by_attention() + tile * shape.saved_by_mlp()) * itemsize
    flowing = tile * shape.mlp * itemsize + tokens * 2 * shape.width * 4  # gradients on their way through
    # The logits are gone before the backward pass reaches a layer.
    if not recomputes(config, settings, tokens, itemsize, memory):
        return len(shape.windows) * layer + max(flowing, shape.logits(tokens))
    inputs = (1 if settings.offload_activations else len(shape.windows)) * tokens * shape.width * 4
    return inputs + max(layer + flowing, shape.logits(tokens))


def prefill_bytes(config: PreTrainedConfig, settings: RuntimeSettings, length: int, itemsize: int) -> int:
    """The activations of a pass without gradients, apart from the cache."""
    shape, chunk = Shape.of(config), min(length, settings.prefill_chunk)
    return (length * shape.width + chunk * (shape.saved_by_attention() + shape.saved_by_mlp())) * itemsize
