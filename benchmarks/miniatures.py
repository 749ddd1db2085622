"""A tiny random model of any transformers type, with its own kinds of layer."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from longctx.errors import LongctxError
from longctx.model import build

WINDOW = 64
VOCABULARY = 400
_MOST_PARAMETERS = 30e6
_SIZES = {
    "hidden_size": 64, "d_model": 64, "n_embd": 64, "head_dim": 16, "num_attention_heads": 4, "n_heads": 4, "n_head": 4,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": WINDOW, "max_seq_len": WINDOW,
    "original_max_position_embeddings": WINDOW, "sliding_window": 16, "attention_chunk_size": 16,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "qk_head_dim": 32, "v_head_dim": 16, "kv_lora_rank": 16,
    "q_lora_rank": 16, "rotary_dim": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 16, "mamba_head_dim": 16, "mamba_d_state": 8,
    "mamba_d_ssm": 128, "mamba_n_groups": 1, "mamba_chunk_size": 16, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "index_head_dim": 32,
    "index_n_heads": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0, "lru_width": 64, "depth": 1, "num_heads": 4, "out_hidden_size": 64,
    "initializer_range": 0.1, "n_shared_experts": 1, "num_nextn_predict_layers": 0,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"), 2),
}  # fmt: skip
_NEVER_UNSET = ("n_routed_experts", "num_experts_per_tok", "n_shared_experts")
"""No model runs without these. Other nulls of a default config stay, wherever transformers can build it so."""
_DEPTHS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers")


def text_types() -> list[str]:
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(stated: dict[str, Any]) -> dict[str, Any]:
    depth = next((stated[key] for key in _DEPTHS if stated.get(key)), 0)
    kinds = stated.get("layer_types") or [None]
    kept = min(depth, max(4, *(kinds.index(kind) + 1 for kind in kinds)))
    small = {}
    for key, value in stated.items():
        if key == "per_layer_config" and value:
            value = {at: _shrunk(own) for at, own in value.items() if int(at) < kept}
        elif isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth:
            value = [64] * kept if "intermediate" in key else value[:kept]
        elif key in _DEPTHS and value:
            value = kept
        elif key in _SIZES and (value or key in _NEVER_UNSET):
            value = _SIZES[key]
        elif isinstance(value, int) and value > 64 and any(word in key for word in ("intermediate", "ffn", "ff_")):
            value = 64
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            value = 0
        small[key] = value
    if small.get("sliding_window") and "full_attention" not in (small.get("layer_types") or ()):
        small["sliding_window"] = 8 * WINDOW  # where every layer slides, no factor could extend it
    if stated.get("num_experts_per_tok") == 1:
        small["num_experts_per_tok"] = 1
    if small.get("kv_lora_rank"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    for rope in filter(None, [small.get("rope_parameters")]):
        for each in [rope, *(entry for entry in rope.values() if isinstance(entry, dict))]:
            if "original_max_position_embeddings" in each:
                each |= {"original_max_position_embeddings": WINDOW // 2, "factor": 2.0}
            if "max_position_embeddings" in each:
                each["max_position_embeddings"] = WINDOW
    return small


def miniature_config(model_type: str) -> transformers.PreTrainedConfig:
    usual = transformers.AutoConfig.for_model(model_type)
    config = type(usual).from_dict(_shrunk(copy.deepcopy(usual.to_dict())))
    try:
        build.skeleton(config)
    except LongctxError:  # a few types cannot be built from their own defaults
        vars(config).update(
            {key: size for key, size in _SIZES.items() if vars(config).get(key, 0) is None and "head" in key}
        )
    return config


def miniature(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """Raises if the shrunk config is not one that stock transformers runs."""
    if (count := build.parameter_counts(build.skeleton(config))[0]) > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = build.new_model(config, seed=0).eval()
    with torch.no_grad():
        if not model(input_ids=torch.arange(50, 70)[None]).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return model
