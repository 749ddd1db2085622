"""The attention scale, folded into the queries. Engines disagree on the keys that state one, and agree on weights."""

import re

from torch import Tensor
from transformers import PreTrainedConfig

from longctx.model.spec import ModelSpec
from longctx.rope.geometry import GLOBAL, read_geometry, text_config

_LAST_BEFORE_ROPE = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen2_moe"), "q_proj"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "gemma3", "gemma3_text"), "q_norm"),
    "phi3": "qkv_proj",
}
"""The last module that the queries pass before RoPE."""


def can_fold(config: PreTrainedConfig) -> bool:
    return config.model_type in _LAST_BEFORE_ROPE


def folded(config: PreTrainedConfig, name: str, tensor: Tensor, scale: float) -> Tensor:
    """The tensor `name` of a model that computes as if its cosines and sines were multiplied by `scale`."""
    found = scale != 1 and re.search(rf"layers\.(\d+)\.self_attn\.{_LAST_BEFORE_ROPE[config.model_type]}\.", name)
    if not found:
        return tensor
    text, wide = text_config(config), tensor.float().clone()
    if text.model_type == "gemma3_text":  # its norms hold their weight less 1, and sliding layers have their own RoPE
        wide += (1 + wide) * (scale**2 - 1) * (ModelSpec.of(text).kinds[int(found[1])] == GLOBAL)
    elif text.model_type == "phi3":  # the queries come first, and only the start of each head turns
        heads = wide[: text.hidden_size].unflatten(0, (text.num_attention_heads, -1))
        heads[:, : 2 * read_geometry(text).pairs] *= scale**2
    else:
        wide *= scale**2
    return wide
