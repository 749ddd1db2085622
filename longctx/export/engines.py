"""What each engine can run, as far as a config shows it."""

from transformers import PreTrainedConfig

from longctx.export import gguf_families
from longctx.rope.geometry import rescaled_parameters, text_config

_NEIGHBOURING_PAIRS = ("glm", "glm4", "glm4v_text", "cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "llama4_text")
"""Their RoPE pairs each dimension with the next, and the `longrope` of vLLM and SGLang raises an error on that."""
_FAULTS = {
    "gpt_neox": "vLLM 0.33 runs GPT-NeoX on its transformers backend. Some earlier versions ran it without its RoPE "
    "scaling, so check a served model with longctx eval passkey --endpoint.",
}
_UNSCALED_IN_MLX = ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_neox")
_FAULTS_WITH_TWO_SETS = {
    "phi3": "Generate with transformers 5.20 or later. In 5.17 to 5.19, Phi-3 silently loses its context when "
    "cached generation crosses the original window.",
    "gemma3_text": "Generate with transformers 5.21 or later. In 5.17 to 5.20, Gemma 3 raises UnboundLocalError on its "
    "second pass beyond the original window.",
}
SCALE_IN_KEYS = (
    "The attention scale is stated in the config. MLX-LM ignores it, and so does vLLM in a model with latent "
    "attention. Check a served model with longctx eval passkey --endpoint."
)


def vllm_refusal(config: PreTrainedConfig, portable: bool) -> str | None:
    """Why vLLM and SGLang would not apply this model's factors, and what does work."""
    config = text_config(config)
    reasons = {
        "its RoPE pairs neighbouring dimensions": config.model_type in _NEIGHBOURING_PAIRS,
        "they read any scaling of latent attention as YaRN": getattr(config, "kv_lora_rank", None)
        and config.model_type != "minicpm3",
        "its positions have several axes": "mrope_section" in rescaled_parameters(config),
    }
    if portable or not (reason := next(filter(reasons.__getitem__, reasons), None)):
        return None
    return (
        f"vLLM and SGLang take no free factors for {config.model_type}, since {reason}. To serve it there, search or "
        "run with --portable."
    )


def outlook(config: PreTrainedConfig, window: int, portable: bool) -> str:
    """For a plan, and the start of a run."""
    gguf = gguf_families.refusal(config, window, portable) or "It can be exported as GGUF, for llama.cpp and Ollama."
    return " ".join(filter(None, [vllm_refusal(config, portable), gguf]))


def faults(config: PreTrainedConfig, two_sets: bool) -> list[str]:
    """Those that an engine has with any `longrope` model of this family."""
    family, known = text_config(config).model_type, _FAULTS | (_FAULTS_WITH_TWO_SETS if two_sets else {})
    in_mlx = family in _UNSCALED_IN_MLX and f"MLX-LM 0.32 applies no such RoPE scaling to {family}: do not use it."
    return [fault for fault in (known.get(family), in_mlx) if fault]


def two_sets_behaviour(original: int) -> list[str]:
    return [
        f"transformers uses the short set while a sequence has at most {original:,} tokens and the long set after. "
        "In most families, cached generation that crosses that length goes wrong: the cached keys keep the short set.",
        f"vLLM uses the long set for every request when --max-model-len is above {original:,}, else the short set.",
        f"SGLang switches sets by the batch, and can give the token at position {original:,} the angles of position 0.",
        "MLX-LM always uses the long set.",
        "llama.cpp picks one set from the configured context, and its converter drops both for Llama models.",
    ]
