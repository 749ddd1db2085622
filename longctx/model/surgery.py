"""Changes to pretrained weights before training goes on from them."""

import copy
import re

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from longctx.config.sections.model import ModelSettings
from longctx.errors import LongctxError
from longctx.model.build import decoder_of
from longctx.model.spec import ModelSpec
from longctx.rope.geometry import GLOBAL, USABLE_WINDOW, text_config, window_of


def layer_list(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    inside = set(decoder_of(model).modules())
    for name, module in model.named_modules():
        if (
            module in inside
            and isinstance(module, nn.ModuleList)
            and len(module) == text_config(model.config).num_hidden_layers
        ):
            return name, module
    raise LongctxError(f"Cannot find the layers of this {model.config.model_type} model.")


def _kept_layers(count: int, share: float) -> list[int]:
    return np.linspace(0, count - 1, max(1, round(count * (1 - share)))).round().astype(int).tolist()


def reshaped_config(config: PreTrainedConfig, settings: ModelSettings) -> PreTrainedConfig:
    whole = copy.deepcopy(config)
    config = text_config(whole)
    if settings.widen_window and (reach := ModelSpec.of(config).reach):
        # RoPE has only ever seen distances inside the old window, so that is the length to extend from.
        config.max_position_embeddings = min(config.max_position_embeddings, reach)
        if getattr(config, "layer_types", None):
            config.layer_types = [GLOBAL] * config.num_hidden_layers
        else:
            config.sliding_window = None
    if settings.base_window:
        if settings.base_window > (window := window_of(config) or settings.base_window):
            raise LongctxError(f"--base-window is {settings.base_window:,}, above the model's window of {window:,}.")
        setattr(config, USABLE_WINDOW, settings.base_window)
    if settings.drop_layers:
        kept = _kept_layers(config.num_hidden_layers, settings.drop_layers)
        if vars(config).get("layer_types"):
            config.layer_types = [config.layer_types[index] for index in kept]
        config.num_hidden_layers = len(kept)
    if settings.kv_heads:
        heads = getattr(config, "num_key_value_heads", None)
        if heads is None:
            raise LongctxError(f"model.kv_heads: {config.model_type} models cannot share key-value heads.")
        if heads % settings.kv_heads:
            raise LongctxError(f"model.kv_heads is {settings.kv_heads}, which does not divide the model's {heads}.")
        config.num_key_value_heads = settings.kv_heads
    return whole


def _averaged(rows: torch.Tensor, before: int, after: int) -> torch.Tensor:
    return rows.unflatten(0, (after, before // after, -1)).mean(1).flatten(0, 1)


def reshaped(model: PreTrainedModel, settings: ModelSettings) -> PreTrainedModel:
    """The model with fewer layers or key-value heads, or without its sliding window."""
    old, config = text_config(model.config), reshaped_config(model.config, settings)
    if settings.base_window:
        setattr(old, USABLE_WINDOW, settings.base_window)
    if config.to_dict() == model.config.to_dict():
        return model
    prefix, _ = layer_list(model)
    kept = _kept_layers(old.num_hidden_layers, settings.drop_layers)
    weights = {}
    for name, tensor in model.state_dict().items():
        if match := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.(.+)", name):
            if int(match[1]) not in kept:
                continue
            name = f"{prefix}.{kept.index(int(match[1]))}.{match[2]}"
        if settings.kv_heads and match and re.search(r"\.[kv]_proj\.", name):
            tensor = _averaged(tensor, old.num_key_value_heads, settings.kv_heads)
        elif settings.kv_heads and match and ".qkv_proj." in name:
            head = len(tensor) // (old.num_attention_heads + 2 * old.num_key_value_heads)
            query, *rest = tensor.split([head * old.num_attention_heads, *[head * old.num_key_value_heads] * 2])
            tensor = torch.cat([query, *(_averaged(x, old.num_key_value_heads, settings.kv_heads) for x in rest)])
        weights[name] = tensor
    smaller = type(model).from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype)
    smaller.generation_config = model.generation_config
    return smaller


def grow_embeddings(model: PreTrainedModel, vocabulary: int, seed: int) -> None:
    if vocabulary > model.get_input_embeddings().num_embeddings:
        torch.manual_seed(seed)
        model.resize_token_embeddings(vocabulary)


def freeze(model: PreTrainedModel, layers: int, embeddings: bool) -> None:
    frozen: list[nn.Module] = [model.get_input_embeddings(), model.get_output_embeddings()] if embeddings else []
    if layers:
        _, stack = layer_list(model)
        if layers > len(stack):
            raise LongctxError(f"freeze_layers is {layers}, but the model has {len(stack)}.")
        frozen += list(stack)[:layers]
    for module in frozen:
        module.requires_grad_(False)
