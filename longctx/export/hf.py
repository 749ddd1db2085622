"""A plain transformers folder that transformers 4 and 5, vLLM, SGLang and MLX-LM all read the same way."""

import json
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from longctx.errors import LongctxError
from longctx.export import scale
from longctx.export.shards import write_weights
from longctx.model import build
from longctx.rope import geometry as rope
from longctx.rope.portable import yarn_scale
from longctx.store.checkpoint import Checkpoint, fit_generation
from longctx.store.side_files import copy_side_files

_REWRITTEN = ("config.json", "generation_config.json")
"""Saving a plain model writes its own."""
_OLDER_KEYS = (
    "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "phi3", "gpt_neox",
    "gemma3_text",
)  # fmt: skip
"""The families whose RoPE is known in transformers 4's keys. Others keep those of transformers 5."""
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
"""Layers that predict further tokens. transformers does not load them, so no export has them."""
_ORIGINAL = "original_max_position_embeddings"


def _without_switch(scaling: dict[str, Any], text: dict[str, Any]) -> None:
    """With one factor set, put the switch between sets at the window's end, where no engine meets it.

    Engines then also derive an attention scale of 1.
    """
    one_set = scaling["rope_type"] == "longrope" and scaling["short_factor"] == scaling["long_factor"]
    if one_set and not scaling.get("llama_4_scaling_beta"):  # that scales the queries by the original window
        scaling[_ORIGINAL] = text[_ORIGINAL] = text["max_position_embeddings"]
        if not scaling.get("mscale_all_dim"):  # and that by the factor
            scaling["factor"] = 1.0


def _derived_scale(scaling: dict[str, Any], text: dict[str, Any]) -> float:
    """The attention scale of an engine that reads no key for it."""
    if scaling["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(text["max_position_embeddings"] / text[_ORIGINAL]) / math.log(text[_ORIGINAL]))
    return yarn_scale(scaling["factor"]) if scaling["rope_type"] == "yarn" else 1.0


def _state_scale(scaling: dict[str, Any], derived: float, fold: bool) -> float:
    """Returns the part of the attention scale that engines do not derive. The weights carry it, or else more keys."""
    rest = float(scaling.get("attention_factor", derived) / derived)
    if math.isclose(rest, 1, rel_tol=1e-5):
        return 1.0
    if fold:
        scaling["attention_factor"] = derived
    elif scaling["rope_type"] == "longrope":  # the keys that vLLM and SGLang read
        scaling |= dict.fromkeys(("short_mscale", "long_mscale"), scaling["attention_factor"])
    else:
        scaling["attn_factor"] = rest
    return rest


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
    return config | {"rope_scaling": None if scaling["rope_type"] == "default" else scaling}


def _portable_tokenizer(folder: Path) -> None:
    """Name the class that takes `tokenizer.json` as it is in both major versions."""
    path = folder / "tokenizer_config.json"
    config = {k: v for k, v in json.loads(path.read_text("utf-8")).items() if k not in ("is_local", "local_files_only")}
    if (folder / "tokenizer.json").exists():
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2), "utf-8")


def write_config(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool, fold: bool) -> float:
    """And the tokenizer and the generation settings. Returns the attention scale beyond the one that engines derive.

    With `fold`, the config leaves that to the weights.
    """
    manifest, scaled, tokenizer = checkpoint.manifest, checkpoint.config, checkpoint.tokenizer
    if manifest.factors:
        short = manifest.short_factors if two_sets else None
        scaled = rope.scaled_config(scaled, manifest.window, manifest.factors, short)
    model, config = build.skeleton(checkpoint.config), json.loads(scaled.to_json_string())
    if config.pop("auto_map", None) and not type(model).__module__.startswith("transformers.models"):
        raise LongctxError(f"{checkpoint.source} needs custom code, and an export carries none.")
    text = config.get("text_config") or config
    parameters, rest = text.get("rope_parameters") or {}, 1.0
    if manifest.factors:
        scaling = parameters.get(rope.GLOBAL, parameters)
        _without_switch(scaling, text)
        rest = _state_scale(scaling, _derived_scale(scaling, text), fold)
    if text.get("model_type") in _OLDER_KEYS:
        renamed = rope.text_config(scaled).attribute_map  # Qwen3-MoE's `num_experts`, for one
        text |= _portable_rope(text) | {older: text[key] for older, key in renamed.items() if key in text}
    if config["model_type"] == "phi3" and manifest.factors and not manifest.factors.portable and (fold or rest == 1):
        lists = {key: config["rope_scaling"][key] for key in ("short_factor", "long_factor")}
        config["rope_scaling"] = {"type": "longrope", **lists}  # transformers 4 allows it no more
    text |= {key: 0 for key in _DRAFT_LAYERS if text.get(key)}
    for part in (config, text):
        part |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config["architectures"] = [type(model).__name__]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), "utf-8")
    with suppress(OSError):  # it has none
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.stored.holder_of(_REWRITTEN[1]))
    fit_generation(model, tokenizer, manifest)
    if settings := getattr(model, "generation_config", None):
        settings.to_json_file(folder / "generation_config.json")
    tokenizer.model_max_length = manifest.window
    tokenizer.save_pretrained(folder)
    _portable_tokenizer(folder)
    copy_side_files(tokenizer.name_or_path, checkpoint.source, folder)
    return rest


def write_hf(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool) -> bool:
    """Returns whether the attention scale depends on config keys, which some engines ignore."""
    fold = scale.can_fold(checkpoint.config)
    rest = write_config(checkpoint, folder, dtype, two_sets, fold)
    written = {name: path.read_bytes() for name in _REWRITTEN if (path := folder / name).exists()}
    write_weights(checkpoint, folder, dtype, partial(scale.folded, checkpoint.config, scale=rest if fold else 1))
    for name, content in written.items():
        (folder / name).write_bytes(content)
    return rest != 1 and not fold
