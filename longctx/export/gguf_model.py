"""A model as one GGUF file that carries its factors and attention scale."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from longctx.errors import LongctxError
from longctx.export.gguf_families import family_of, refusal
from longctx.export.gguf_vocabulary import add_vocabulary
from longctx.export.scale import folded
from longctx.model.build import decoder_of
from longctx.model.spec import geometry_of
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import GLOBAL, Geometry, rescaled_parameters, text_config
from longctx.rope.portable import yarn_scale
from longctx.store.checkpoint import Checkpoint


def _interleaved(rows: Tensor, heads: int) -> Tensor:
    """transformers pairs dimension i with i + half; llama.cpp's Llama pairs neighbours."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _add_sizes(writer: Any, config: Any, geometry: Geometry, window: int) -> None:
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(window)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(2 * geometry.pairs)
    writer.add_rope_freq_base(geometry.theta)
    if writer.arch == "phi3":
        writer.add_sliding_window(0)
    if writer.arch == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(config.layer_types.index(GLOBAL) + 1)
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_rope(writer: Any, gguf: Any, config: Any, geometry: Geometry, factors: RopeFactors) -> float:
    """Returns the attention scale that llama.cpp will apply by itself."""
    whole = geometry.compose(factors)[0].astype(np.float32)
    if writer.arch == "llama":
        writer.add_tensor("rope_freqs.weight", whole)
    elif writer.arch == "phi3":
        writer.add_rope_scaling_orig_ctx_len(geometry.switch)
        writer.add_tensor("rope_factors_long.weight", whole)
        writer.add_tensor("rope_factors_short.weight", geometry.compose(factors)[1].astype(np.float32))
    elif factors.portable or rescaled_parameters(config)["rope_type"] != "default":
        factor, original = factors.portable or (rescaled_parameters(config)["factor"], geometry.yarn_original)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN if original else gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(factor)
        if original:
            writer.add_rope_scaling_orig_ctx_len(original)
            return yarn_scale(factor)
    return 1.0


def _tensors(model: PreTrainedModel, arch: str, scale: float) -> Iterator[tuple[str, Tensor]]:
    """In fp32, one at a time, with the attention `scale` folded in."""
    config, decoder, head = text_config(model.config), decoder_of(model), model.get_output_embeddings().weight
    heads = config.num_attention_heads
    if head is not decoder.get_input_embeddings().weight:
        yield "lm_head.weight", head.detach().float()
    for key, parameter in decoder.named_parameters():
        tensor, module = folded(config, key, parameter.detach().float(), scale), key.split(".")[-2]
        if arch == "gemma3" and "norm" in module:
            tensor = tensor + 1
        if arch == "llama" and module in ("q_proj", "k_proj"):
            tensor = _interleaved(tensor, heads if module == "q_proj" else config.num_key_value_heads)
        elif arch == "gemma3" and module == "q_norm":
            # llama.cpp takes the logits' scale from the head's width, but for the 27B model.
            assumed = config.hidden_size // heads if config.num_hidden_layers == 62 else config.head_dim
            tensor *= (assumed / config.query_pre_attn_scalar) ** 0.5
        yield f"model.{key}", tensor


def write_gguf(checkpoint: Checkpoint, path: Path, name: str, dtype: torch.dtype) -> list[str]:
    """Returns a note on each way in which llama.cpp will differ from transformers."""
    config, manifest = text_config(checkpoint.config), checkpoint.manifest
    if reason := refusal(config, manifest.window, manifest.portable):
        raise LongctxError(reason)
    try:
        import gguf
    except ImportError as error:
        raise LongctxError("GGUF export needs the gguf package. Install it with: pip install gguf") from error
    geometry, arch = geometry_of(config), family_of(config).architecture
    factors = manifest.factors or RopeFactors.identity(geometry.pairs)
    writer = gguf.GGUFWriter(path, arch, use_temp_file=True)
    _add_sizes(writer, config, geometry, manifest.window)
    types = gguf.LlamaFileType
    writer.add_file_type({torch.float32: types.ALL_F32, torch.float16: types.MOSTLY_F16}.get(dtype, types.MOSTLY_BF16))
    notes = add_vocabulary(writer, checkpoint.tokenizer, config.vocab_size, name)
    scale = geometry.base_scale * factors.attention_scale / _add_rope(writer, gguf, config, geometry, factors)
    known = next(each for each, spelled in gguf.MODEL_ARCH_NAMES.items() if spelled == arch)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for key, tensor in _tensors(checkpoint.weights(), arch, scale):
        stored_as = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if tensor.ndim > 1 and dtype == torch.bfloat16:
            raw = tensor.to(dtype).view(torch.uint8).numpy()
            writer.add_tensor(stored_as, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored_as, tensor.to(dtype if tensor.ndim > 1 else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return notes + ["The GGUF holds the text model, and none of the other towers."] * (config is not checkpoint.config)
