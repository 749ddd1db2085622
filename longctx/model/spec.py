"""All that differs between model families: first as the config says, then as a check of the model finds."""

from dataclasses import dataclass
from typing import Literal, Self

from transformers import PreTrainedConfig

from longctx.errors import LongctxError
from longctx.rope.geometry import GLOBAL, Geometry, read_geometry, rescaled_parameters, text_config, window_of

_STATIC_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope")
_RECURRENT_TYPES = {"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm", "gla", "gated_deltanet", "delta_net"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "recurrent"}
_UNGATED_TYPES = {"gpt_neox", "gpt2"}
_ALWAYS_SLIDING_TYPES = {"mistral", "phi3"}
"""Their `sliding_window` binds every layer, whatever `layer_types` says."""

Path = Literal["layers", "attention", "stock"]
"""What longctx runs itself: each layer in turn, the attention inside the stock pass, or only the rotary embedding."""
_LAYER_SAVERS = "chunked prefill, shared prompts, MLP tiling, offloading, document isolation and the distil recipe"
_COSTS = {"attention": _LAYER_SAVERS, "stock": f"weighted skips, attention in linear memory, {_LAYER_SAVERS}"}


def _refusal(config: PreTrainedConfig) -> str | None:
    parameters = rescaled_parameters(config)
    if getattr(config, "rotary_dim", None) and not parameters:
        return f"{config.model_type} computes its RoPE from a fixed table, and its config has no place for factors"
    if not parameters or getattr(config, "alibi", False):
        return f"{config.model_type} has no RoPE, so there is nothing to rescale"
    if "rope_theta" not in parameters:
        return f"its RoPE is set for {' and '.join(parameters)} layers, and not for layers of full attention"
    if not window_of(config):
        return "its config states no window. Give one with --base-window"
    if parameters["rope_type"] not in _STATIC_SCALINGS:
        return f"its {parameters['rope_type']} RoPE scaling cannot be composed with fixed factors"
    return None


def _layer_kinds(config: PreTrainedConfig) -> list[str]:
    stated = None if config.model_type in _ALWAYS_SLIDING_TYPES else getattr(config, "layer_types", None)
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else GLOBAL
    return list(stated or [usual] * (getattr(config, "num_hidden_layers", 0) or 0))


@dataclass(frozen=True)
class ModelSpec:
    refusal: str | None
    """Why factors cannot extend it, if they cannot."""
    kinds: tuple[str, ...]
    windows: tuple[int | None, ...]
    """Each layer's sliding window or chunk."""
    recurrent: bool
    gated_mlp: bool
    path: Path
    reason: str = ""
    """Why its path is not `layers`."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        config = text_config(config)
        kinds, refusal = _layer_kinds(config), _refusal(config)
        # Qwen's configs name a window and switch it off; that is no window.
        sliding = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
        sizes = {"sliding_attention": sliding, "chunked_attention": getattr(config, "attention_chunk_size", None)}
        recurrent = config.model_type in _RECURRENT_TYPES or bool(_RECURRENT_LAYERS & set(kinds))
        path: Path = "stock" if refusal else "attention" if recurrent else "layers"
        windows = tuple(sizes.get(kind) or None for kind in kinds)
        return cls(refusal, tuple(kinds), windows, recurrent, config.model_type not in _UNGATED_TYPES, path)

    @property
    def extensible(self) -> bool:
        return self.refusal is None

    @property
    def layerwise(self) -> bool:
        """longctx can run its layers one at a time."""
        return self.path == "layers"

    @property
    def reach(self) -> int | None:
        """How far any layer can attend, if every one of them slides."""
        return max(window or 0 for window in self.windows) if self.windows and all(self.windows) else None

    def describe(self) -> str:
        if self.layerwise:
            return "longctx's own pass agrees with stock transformers on this model."
        return f"This model runs on its stock layers, since {self.reason}. That costs {_COSTS[self.path]}."

    def require_extensible(self) -> None:
        if self.refusal:
            raise LongctxError(f"This model cannot be extended: {self.refusal}.")


def geometry_of(config: PreTrainedConfig) -> Geometry:
    ModelSpec.of(config).require_extensible()
    return read_geometry(config)
