"""A plain transformers folder that transformers 4, transformers 5 and vLLM all read the same way."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from longctx.errors import LongctxError
from longctx.export.shards import write_weights
from longctx.model import build
from longctx.rope import geometry as rope
from longctx.rope.portable import yarn_scale
from longctx.store.checkpoint import Checkpoint, fit_generation
from longctx.store.side_files import copy_side_files

_REWRITTEN = ("config.json", "generation_config.json")
"""Saving a plain model writes its own."""
_OLDER_KEYS = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gpt_neox", "gemma3_text", "qwen3_next")
"""The families whose RoPE is known in transformers 4's keys. Others keep those of transformers 5."""


def _scale_for_vllm(scaling: dict[str, Any]) -> None:
    """Add the keys that vLLM reads. It ignores `attention_factor`."""
    if scale := scaling.get("attention_factor"):
        if scaling["rope_type"] == "longrope":
            scaling |= dict.fromkeys(("short_mscale", "long_mscale"), scale)
        else:
            scaling["attn_factor"] = scale / yarn_scale(scaling["factor"])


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


def _phi3_rest_of_scale(config: dict[str, Any]) -> float:
    """transformers 4 allows Phi-3 only the two lists, and derives the scale. The rest of it goes into the queries."""
    scaling, original = config["rope_scaling"], config["original_max_position_embeddings"]
    derived = math.sqrt(1 + math.log(config["max_position_embeddings"] / original) / math.log(original))
    config["rope_scaling"] = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
    return float(scaling["attention_factor"] / derived)


def _portable_tokenizer(folder: Path) -> None:
    """Name the class that takes `tokenizer.json` as it is in both major versions."""
    path = folder / "tokenizer_config.json"
    config = {k: v for k, v in json.loads(path.read_text("utf-8")).items() if k not in ("is_local", "local_files_only")}
    if (folder / "tokenizer.json").exists():
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2), "utf-8")


def write_config(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool, fold: bool = True) -> float:
    """And the tokenizer and the generation settings. With `fold`, returns a scale that the weights must carry."""
    manifest, scaled, tokenizer = checkpoint.manifest, checkpoint.config, checkpoint.tokenizer
    if manifest.factors:
        short = manifest.short_factors if two_sets else None
        scaled = rope.scaled_config(scaled, manifest.window, manifest.factors, short)
    model, config = build.skeleton(checkpoint.config), json.loads(scaled.to_json_string())
    if config.pop("auto_map", None) and not type(model).__module__.startswith("transformers.models"):
        raise LongctxError(f"{checkpoint.source} needs custom code, and an export carries none.")
    text = config.get("text_config") or config
    parameters = text.get("rope_parameters") or {}
    if manifest.factors:
        _scale_for_vllm(parameters.get(rope.GLOBAL, parameters))
    if text.get("model_type") in _OLDER_KEYS:
        text |= _portable_rope(text)
    folds = fold and manifest.factors and not manifest.factors.portable and config["model_type"] == "phi3"
    rest = _phi3_rest_of_scale(config) if folds else 1.0
    for part in (config, text):
        part |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config["architectures"] = [type(model).__name__]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), "utf-8")
    with suppress(OSError):  # it has none
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.source)
    fit_generation(model, tokenizer, manifest)
    if settings := getattr(model, "generation_config", None):
        settings.to_json_file(folder / "generation_config.json")
    tokenizer.model_max_length = manifest.window
    tokenizer.save_pretrained(folder)
    _portable_tokenizer(folder)
    copy_side_files(checkpoint.source, checkpoint.source, folder)
    return rest


def write_hf(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool) -> None:
    config, rest = checkpoint.config, write_config(checkpoint, folder, dtype, two_sets)
    written = {name: path.read_bytes() for name in _REWRITTEN if (path := folder / name).exists()}

    def with_scale(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if rest != 1 and name.endswith("qkv_proj.weight"):
            tensor = tensor.float()
            queries = tensor[: config.hidden_size].unflatten(0, (config.num_attention_heads, -1))
            queries[:, : 2 * rope.read_geometry(config).pairs] *= rest**2  # rotary rows only
        return tensor

    write_weights(checkpoint, folder, dtype, with_scale)
    for name, content in written.items():
        (folder / name).write_bytes(content)
