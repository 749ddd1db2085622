"""Weights that do not train, in as little memory as `runtime.frozen_weights` asks."""

import functools
import importlib.util

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model import build, narrow
from longctx.model.language import LanguageModel
from longctx.model.source import ModelSource
from longctx.runtime import devices

_WIDENED_BELOW = 5e8
"""Parameters. A smaller model is held in fp32 on a CPU, where widening each matrix at each use slows decoding."""


def held_as(config: PreTrainedConfig, settings: RuntimeSettings, parameters: int, gpu: bool) -> str:
    """`fp32`, `bf16`, `fp16` or `4bit`."""
    if settings.frozen_weights != "auto":
        return settings.frozen_weights
    if gpu:
        return settings.precision if settings.precision in devices.DTYPES else "bf16"
    return "bf16" if parameters >= _WIDENED_BELOW and config.dtype == torch.bfloat16 else "fp32"


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return narrow.linear(x, layer.weight, layer.bias)


def compute_in_float32(model: PreTrainedModel) -> None:
    """Freeze the model. Leave its plain matrices and tables as they are held, and widen everything else."""
    model.requires_grad_(False)
    matrices = [m for m in (*build.decoder_of(model).modules(), model.get_output_embeddings()) if type(m) is nn.Linear]
    for layer in matrices:
        layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]
    held = {id(layer.weight) for layer in matrices}
    if type(table := model.get_input_embeddings()) is nn.Embedding:
        table.register_forward_hook(lambda _table, _ids, rows: rows.float())
        held.add(id(table.weight))
    else:  # it may go on to compute in its weights' precision
        held -= set(map(id, table.parameters()))
    for parameter in model.parameters():
        if id(parameter) not in held and parameter.is_floating_point():
            parameter.data = parameter.data.float()


def _quantized(source: ModelSource, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise LongctxError("4-bit weights need the bitsandbytes package. Install it with: pip install bitsandbytes")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = source.load(config, dtype, quantization_config=four_bits, device_map={"": devices.device()})
    for module in model.modules():
        # On a CPU with bf16, bitsandbytes would repack the weights for a kernel that serves inference only.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load(source: ModelSource, config: PreTrainedConfig, settings: RuntimeSettings) -> LanguageModel:
    """On this process's device."""
    gpu, computed = devices.on_gpu(), devices.precision(settings)
    parameters = 0 if gpu else build.parameter_counts(build.skeleton(config))[0]
    held = held_as(config, settings.model_copy(update={"precision": computed}), parameters, gpu)
    if held == "4bit":
        stock = _quantized(source, config, devices.DTYPES[computed])
    else:
        stock = source.load(config, devices.DTYPES[held]).to(devices.device())
        if held != "fp32" and (computed == "fp32" or not gpu):
            compute_in_float32(stock)
    model = LanguageModel(stock.requires_grad_(False), settings)
    if computed == "bf16" and held == "fp32":  # autocast would convert each frozen matrix on every call
        for module in model.decoder.modules():
            if isinstance(module, nn.Linear):
                module.to(torch.bfloat16)
    return model
