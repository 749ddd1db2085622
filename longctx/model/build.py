"""New and pretrained transformers models."""

import copy
import importlib
import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from longctx import files
from longctx.config.sections.model import ModelSettings
from longctx.errors import LongctxError, first_line, is_out_of_memory
from longctx.rope.geometry import text_config
from longctx.rope.rotary import Rotary
from longctx.runtime import devices

COLLECTED_FROM = 2e7
"""Parameters. A dropped model of this size is worth a garbage collection before the next one is loaded."""
_LOADED: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
"""Every module of such models: a patched one refers to itself, and so outlives its model."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """transformers and its dependencies report a bad model by many kinds of error."""
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, LongctxError) or is_out_of_memory(error):
            raise
        raise LongctxError(f"Cannot {what}: {_reason(error.__cause__ or error)}") from error


def _reason(error: BaseException) -> str:
    """The hub states the status first, and after it what to do, such as to accept a gated model's licence."""
    if isinstance(error, HfHubHTTPError):
        return " ".join(str(error).split())[:600]
    return first_line(error)


def import_packages(names: Sequence[str]) -> None:
    for name in names:
        with explained(f"import {name}, which model.imports names"):
            importlib.import_module(name)


def new_config(settings: ModelSettings, tokenizer: PreTrainedTokenizerBase | None = None) -> PreTrainedConfig:
    """The config of a new model. Its vocabulary is the tokenizer's, unless a larger one is stated."""
    with explained("build the model's config"):
        stated = json.loads(files.read_text(Path(settings.config_file))) if settings.config_file else {}
        keys: dict[str, Any] = {"model_type": settings.type, **stated, **settings.config}
        model_type = keys.pop("model_type")
        if model_type not in transformers.CONFIG_MAPPING:
            raise LongctxError(
                f"Unknown model type {model_type!r}. If a package registers it, add that to model.imports."
            )
        usual = AutoConfig.for_model(model_type)
        for key in settings.config:
            if not hasattr(usual, key) and key not in ("rope_theta", "partial_rotary_factor", "head_dim"):
                raise LongctxError(f"model.config.{key} is not a setting of {model_type} models.")
        keys["max_position_embeddings"] = settings.window
        if hasattr(usual, "original_max_position_embeddings"):
            keys.setdefault("original_max_position_embeddings", settings.window)
        if tokenizer is not None:
            keys["vocab_size"] = max(len(tokenizer), keys.get("vocab_size", 0))
            keys |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
            keys["pad_token_id"] = None  # a padding row would never be trained
        elif settings.tokenizer is None:
            keys |= {"vocab_size": max(settings.vocab_size, keys.get("vocab_size", 0)), "pad_token_id": None}
            keys |= {"bos_token_id": None, "eos_token_id": 0}
        return AutoConfig.for_model(model_type, **keys)


def auto_class(config: PreTrainedConfig) -> Any:
    """The class that loads all of a model's towers."""
    has_towers = text_config(config) is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if has_towers else AutoModelForCausalLM


def decoder_of(model: PreTrainedModel) -> Any:
    """The innermost model that the text config describes."""
    text = text_config(model.config)
    inner = [m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) is type(text)]
    return inner[-1] if inner else model.base_model


def rotary_places(decoder: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    """Each module that holds a rotary embedding, and under what name."""
    return [
        (parent, name)
        for parent in decoder.modules()
        for name, child in parent.named_children()
        if isinstance(child, Rotary) or any(key.endswith("inv_freq") for key, _ in child.named_buffers(recurse=False))
    ]


def new_model(config: PreTrainedConfig, seed: int) -> PreTrainedModel:
    torch.manual_seed(seed)
    with explained(f"build a {config.model_type} model"):
        return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)


def load_model(
    name: str, folder: str | None, config: PreTrainedConfig, dtype: torch.dtype | str, **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """The model `name` from `folder` or a `state_dict`, and the stored tensors that it has no place for."""
    if len(_LOADED):
        devices.release_memory()
    # With that setting transformers would leave the weights empty in all processes but the first.
    with explained(f"load the weights of {name}"), patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        loader = auto_class(config) if folder else type(skeleton(config))
        model, found = loader.from_pretrained(
            folder,
            config=copy.deepcopy(config),
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
    if found["missing_keys"]:
        raise LongctxError(f"{name} is damaged: it has no weights for {', '.join(sorted(found['missing_keys'])[:3])}.")
    for key, parameter in model.named_parameters():
        if parameter.numel() and not all(bound.isfinite() for bound in parameter.detach().aminmax()):
            raise LongctxError(f"{name} is damaged: {key} holds NaN or infinite weights.")
    if parameter_counts(model)[0] >= COLLECTED_FROM:
        _LOADED.update(model.modules())
    return model, set(found["unexpected_keys"])


def parameter_counts(model: PreTrainedModel) -> tuple[int, int]:
    """All parameters, and those outside the embeddings and the output head."""
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    outer = {id(p) for module in (*tables, model.get_output_embeddings()) if module for p in module.parameters()}
    return sum(p.numel() for p in model.parameters()), sum(p.numel() for p in model.parameters() if id(p) not in outer)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no memory behind its weights."""
    with torch.device("meta"), explained(f"build a {config.model_type} model"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
