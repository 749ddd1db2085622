"""A Llama as one GGUF file that carries its factors and attention scale."""

from pathlib import Path

import numpy as np
import torch

from longctx.errors import LongctxError
from longctx.export.gguf_vocabulary import add_vocabulary
from longctx.model.spec import geometry_of
from longctx.rope.factors import RopeFactors
from longctx.store.checkpoint import Checkpoint


def _interleaved(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers pairs dimension i with i + half; llama.cpp pairs neighbours."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_gguf(checkpoint: Checkpoint, path: Path, name: str, dtype: torch.dtype) -> None:
    config = checkpoint.config
    if config.model_type != "llama" or config.hidden_act != "silu":
        raise LongctxError(
            f"GGUF export is verified only for llama models with SiLU, not {config.model_type}. Use --format hf."
        )
    try:
        import gguf
    except ImportError as error:
        raise LongctxError("GGUF export needs the gguf package. Install it with: pip install gguf") from error
    geometry = geometry_of(config)
    factors = checkpoint.manifest.factors or RopeFactors.identity(geometry.pairs)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_context_length(checkpoint.manifest.window)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(2 * geometry.pairs)
    writer.add_rope_freq_base(geometry.theta)
    types = gguf.LlamaFileType
    writer.add_file_type({torch.float32: types.ALL_F32, torch.float16: types.MOSTLY_F16}.get(dtype, types.MOSTLY_BF16))
    add_vocabulary(writer, checkpoint.tokenizer, config.vocab_size)

    writer.add_tensor("rope_freqs.weight", geometry.compose(factors)[0].astype(np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, parameter in checkpoint.weights(
        torch.float32
    ).named_parameters():  # a tied head is left out, as it should be
        tensor = parameter.detach()
        if count := heads.get(key.split(".")[-2]):
            # A Llama rotates every dimension and has no norm on q or k, so scaling them equals scaling cos and sin.
            tensor = _interleaved(tensor, count) * geometry.base_scale * factors.attention_scale
        stored_as = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if tensor.ndim > 1 and dtype == torch.bfloat16:
            writer.add_tensor(
                stored_as, tensor.to(dtype).view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(stored_as, tensor.to(dtype if tensor.ndim > 1 else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
