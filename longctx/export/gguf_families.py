"""The families that llama.cpp runs from a longctx export, and which of its graphs take a factor for each pair."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from longctx.model.spec import ModelSpec
from longctx.rope.geometry import GLOBAL, rescaled_parameters, text_config

_OTHERWISE = "Use its --format hf export."


@dataclass(frozen=True)
class Family:
    architecture: str
    takes_factors: bool
    activation: str = "silu"


_FAMILIES = {
    "llama": Family("llama", True),
    "mistral": Family("llama", True),
    "phi3": Family("phi3", True),
    "qwen2": Family("qwen2", False),
    "qwen3": Family("qwen3", False),
    "gemma3_text": Family("gemma3", False, "gelu_pytorch_tanh"),
}


def family_of(config: PreTrainedConfig) -> Family:
    return _FAMILIES[text_config(config).model_type]


def _other_windows(config: PreTrainedConfig, window: int) -> bool:
    """llama.cpp slides only in Gemma 3 here, where every so many layers see everything."""
    spec = ModelSpec.of(config)
    if family_of(config).architecture != "gemma3":
        return any(size and size < window for size in spec.windows)
    period = spec.kinds.index(GLOBAL) + 1 if GLOBAL in spec.kinds else 0
    return not period or any((kind == GLOBAL) != ((at + 1) % period == 0) for at, kind in enumerate(spec.kinds))


def refusal(config: PreTrainedConfig, window: int, portable: bool) -> str | None:
    """Why a GGUF cannot hold this model, and what does work."""
    config, scaling = text_config(config), rescaled_parameters(config)
    if config.model_type not in _FAMILIES:
        return f"GGUF export is verified for {', '.join(_FAMILIES)}, and not for {config.model_type}. {_OTHERWISE}"
    family = family_of(config)
    if (activation := getattr(config, "hidden_activation", None) or config.hidden_act) != family.activation:
        return f"llama.cpp runs {config.model_type} with {family.activation}, and this has {activation}. {_OTHERWISE}"
    if _other_windows(config, window):
        return f"llama.cpp would not slide in the layers where this {config.model_type} model does. {_OTHERWISE}"
    if family.takes_factors:
        return None
    if scaling["rope_type"] not in ("default", "linear", "yarn") or scaling.get("beta_fast") not in (None, 32):
        return f"llama.cpp cannot apply this {config.model_type} model's own RoPE scaling. {_OTHERWISE}"
    if not portable:
        return (
            f"llama.cpp takes no free factors for {config.model_type}, so a GGUF needs a search or run with "
            "--portable. Without that, use its --format hf export."
        )
    return None
