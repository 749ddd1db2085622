"""All that differs between model families, worked out once from a config."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig

from longctx.errors import LongctxError
from longctx.rope.geometry import GLOBAL, Geometry, read_geometry, rescaled_parameters

_STATIC_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope")
_RECURRENT_TYPES = {"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm", "gla", "gated_deltanet", "delta_net"}
_UNGATED_TYPES = {"gpt_neox", "gpt2"}


@dataclass(frozen=True)
class Family:
    attention: str = "self_attn"
    """The name of a layer's attention module."""
    projections: tuple[str, ...] = ("q_proj", "k_proj")
    """The linear layers in it that give queries and keys, a head's width at a time. A fused one gives values too."""
    always_slides: bool = False
    """Its `sliding_window` binds every layer, whatever `layer_types` says."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(always_slides=True),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(projections=("qkv_proj",), always_slides=True),
    "gpt_neox": Family("attention", ("query_key_value",)),
    "gemma3_text": Family(),
    "qwen3_next": Family(),
}


def _refusal(config: PreTrainedConfig) -> str | None:
    parameters = rescaled_parameters(config)
    if not parameters:
        return f"{config.model_type} has no RoPE, so there is nothing to rescale"
    if config.model_type not in FAMILIES:
        return f"factors are verified for {', '.join(FAMILIES)}, and not for {config.model_type}"
    if parameters["rope_type"] not in _STATIC_SCALINGS:
        return f"its {parameters['rope_type']} RoPE scaling cannot be composed with fixed factors"
    return None


def _layer_kinds(config: PreTrainedConfig, family: Family) -> list[str]:
    stated = None if family.always_slides else getattr(config, "layer_types", None)
    return stated or ["sliding_attention" if family.always_slides else GLOBAL] * getattr(config, "num_hidden_layers", 0)


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    refusal: str | None
    """Why factors cannot extend it, if they cannot."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    recurrent: bool
    gated_mlp: bool

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        family = FAMILIES.get(config.model_type, Family())
        kinds = _layer_kinds(config, family)
        # Qwen's configs name a window and switch it off; that is no window.
        window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
        return cls(
            family,
            _refusal(config),
            tuple(window if kind == "sliding_attention" else None for kind in kinds),
            config.model_type in _RECURRENT_TYPES or bool({"linear_attention", "mamba"} & set(kinds)),
            config.model_type not in _UNGATED_TYPES,
        )

    @property
    def extensible(self) -> bool:
        return self.refusal is None

    @property
    def layerwise(self) -> bool:
        """longctx can run its layers one at a time."""
        return self.extensible and not self.recurrent

    @property
    def reach(self) -> int | None:
        """How far any layer can attend, if every one of them slides."""
        return max(window or 0 for window in self.windows) if self.windows and all(self.windows) else None


def geometry_of(config: PreTrainedConfig) -> Geometry:
    if reason := ModelSpec.of(config).refusal:
        raise LongctxError(f"This model cannot be extended: {reason}.")
    return read_geometry(config)
