"""A plain transformers folder that transformers 4, transformers 5 and vLLM all read the same way."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from longctx.errors import LongctxError
from longctx.model.spec import FAMILIES
from longctx.rope import geometry as rope
from longctx.store.checkpoint import Checkpoint


def _portable_rope(config: dict[str, Any]) -> dict[str, Any]:
    """RoPE in the older keys, which every reader accepts. transformers 4 would ignore `rope_parameters`."""
    parameters = config.pop("rope_parameters", None)
    if not parameters:
        return config
    if rope.GLOBAL in parameters:
        config["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    scaling = dict(parameters.get(rope.GLOBAL, parameters))
    # Without a top-level theta beside `rope_scaling`, theta falls back to 10,000.
    config["rope_theta"] = scaling.pop("rope_theta")
    if (share := scaling.pop("partial_rotary_factor", None)) is not None:
        config["partial_rotary_factor"] = share
    if config["model_type"] == "gpt_neox":
        config |= {"rotary_emb_base": config["rope_theta"], "rotary_pct": share or 1.0}
    if scaling["rope_type"] == "longrope" and "attention_factor" in scaling:
        # vLLM reads these two and ignores `attention_factor`.
        scaling |= dict.fromkeys(("short_mscale", "long_mscale"), scaling["attention_factor"])
    return config | {"rope_scaling": None if scaling["rope_type"] == "default" else scaling}


@torch.no_grad()
def _fold_scale_into_phi3(model: PreTrainedModel, config: dict[str, Any]) -> None:
    """transformers 4 allows Phi-3 only the two lists, and derives the scale. The rest of it goes into the queries."""
    scaling, original = config["rope_scaling"], config["original_max_position_embeddings"]
    derived = math.sqrt(1 + math.log(config["max_position_embeddings"] / original) / math.log(original))
    heads, head = model.config.num_attention_heads, model.config.hidden_size // model.config.num_attention_heads
    for layer in model.model.layers:
        queries = layer.self_attn.qkv_proj.weight[: heads * head].view(heads, head, -1)
        queries[:, : 2 * len(scaling["long_factor"])] *= (
            scaling["attention_factor"] / derived
        ) ** 2  # rotary rows only
    config["rope_scaling"] = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}


def _portable_tokenizer(folder: Path) -> None:
    """Name the class that takes `tokenizer.json` as it is in both major versions."""
    path = folder / "tokenizer_config.json"
    config = {k: v for k, v in json.loads(path.read_text("utf-8")).items() if k not in ("is_local", "local_files_only")}
    if (folder / "tokenizer.json").exists():
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2), "utf-8")


def write_hf(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool) -> None:
    manifest, model = checkpoint.manifest, checkpoint.weights(torch.float32)
    scaled = model.config
    if manifest.factors:
        scaled = rope.scaled_config(
            scaled, manifest.window, manifest.factors, manifest.short_factors if two_sets else None
        )
    config = json.loads(scaled.to_json_string())
    if config.pop("auto_map", None) and config["model_type"] not in FAMILIES:
        raise LongctxError(f"{checkpoint.source} needs custom code, and an export carries none.")
    config = _portable_rope(config) if config["model_type"] in FAMILIES else config
    if manifest.factors and config["model_type"] == "phi3":
        _fold_scale_into_phi3(model, config)
    model.to(dtype).save_pretrained(folder)
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), "utf-8")
    checkpoint.tokenizer.model_max_length = manifest.window
    checkpoint.tokenizer.save_pretrained(folder)
    _portable_tokenizer(folder)
