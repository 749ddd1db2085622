"""A base model's RoPE as its config states it, and the config that applies factors to it."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors

_POSITION_KEYS = ("rope_parameters", "max_position_embeddings", "original_max_position_embeddings")
_SCALING_KEYS = (
    "type", "rope_type", "factor", "attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate",
    "low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "short_mscale", "long_mscale",
)  # fmt: skip
GLOBAL = "full_attention"
USABLE_WINDOW = "usable_window"
"""A key that longctx adds to a config whose other keys would give another window."""


@dataclass(frozen=True)
class Geometry:
    """Factors are relative to the base, so any scaling that it already has is composed in."""

    theta: float
    window: int
    long_base: tuple[float, ...]
    """The base's own factors over plain RoPE; all 1 if it has no scaling."""
    short_base: tuple[float, ...]
    """The same up to `switch` tokens. Only a `longrope` base has two sets."""
    switch: int
    base_scale: float
    yarn_original: int | None = None
    """The length that the base's own YaRN starts from."""

    def plain_pair(self, turns: float, length: int) -> float:
        """The fractional index of the pair that makes this many turns in `length` under plain RoPE."""
        return self.pairs * math.log(length / (2 * math.pi * turns)) / math.log(self.theta)

    def pair_that_turns(self, turns: float) -> float:
        """The same in the base's window, at the frequencies that the base really has."""
        wanted, pairs = self.plain_pair(turns, self.window), np.arange(self.pairs)
        slowed_by = self.pairs * np.log(self.long_base) / math.log(self.theta)
        return wanted - float(np.interp(wanted, np.maximum.accumulate(pairs + slowed_by), slowed_by))

    @property
    def pairs(self) -> int:
        return len(self.long_base)

    def plain_frequencies(self) -> np.ndarray:
        return _plain_frequencies(self.theta, self.pairs)

    def check(self, factors: RopeFactors) -> None:
        if len(factors.factors) != self.pairs:
            raise LongctxError(
                f"There are {len(factors.factors)} factors, but the model has {self.pairs} rotary pairs."
            )

    def compose(self, long: RopeFactors, short: RopeFactors | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The long and short factors over plain RoPE. Without `short`, one set serves every length."""
        short = short or long
        self.check(long)
        self.check(short)
        # The identity is the base as it is, with both of its own sets.
        short_base = self.short_base if short.is_identity else self.long_base
        return np.multiply(self.long_base, long.factors), np.multiply(short_base, short.factors)


def _plain_frequencies(theta: float, pairs: int) -> np.ndarray:
    return theta ** -(np.arange(pairs) / pairs)


def text_config(config: PreTrainedConfig) -> Any:
    """The language model's own config, where the model has other towers too."""
    return getattr(config, "text_config", None) or config


def rescaled_parameters(config: PreTrainedConfig) -> dict[str, Any]:
    """The entry that factors go to. Gemma 3 has one for each layer type, and ignores a flat one."""
    parameters = getattr(text_config(config), "rope_parameters", None) or {}
    return parameters.get(GLOBAL, parameters) or {}


def window_of(config: PreTrainedConfig) -> int | None:
    """Qwen's users add YaRN to a config and leave its positions as they were, so the scaling may give more."""
    config, scaling = text_config(config), rescaled_parameters(config)
    window = getattr(config, "max_position_embeddings", None)
    if window and scaling.get("rope_type") == "yarn":
        window = max(
            window, round((scaling.get("factor") or 0) * scaling.get("original_max_position_embeddings", window))
        )
    return getattr(config, USABLE_WINDOW, window)


def read_geometry(config: PreTrainedConfig) -> Geometry:
    config, parameters = text_config(config), rescaled_parameters(config)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    pairs = int(head * parameters.get("partial_rotary_factor", 1.0)) // 2
    theta, kind, window = float(parameters["rope_theta"]), parameters["rope_type"], window_of(config) or 0
    if kind == "default":
        return Geometry(theta, window, (1.0,) * pairs, (1.0,) * pairs, window, 1.0)
    layer_type = GLOBAL if GLOBAL in config.rope_parameters else None
    switch = parameters["original_max_position_embeddings"] if kind == "longrope" else window
    sets = []
    for length in (switch + 1, switch):
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        sets.append(tuple((_plain_frequencies(theta, pairs) / frequencies.double().numpy()).tolist()))
    original = parameters.get("original_max_position_embeddings") if kind == "yarn" else None
    return Geometry(theta, window, sets[0], sets[1], switch, float(parameters.get("long_mscale") or scale), original)


def position_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """The keys that `scaled_config` rewrites, so that a checkpoint can give the base's back."""
    config = text_config(config)
    return {
        key: copy.deepcopy(getattr(config, key)) for key in (*_POSITION_KEYS, USABLE_WINDOW) if hasattr(config, key)
    }


def with_positions(config: PreTrainedConfig, settings: dict[str, Any]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key in ("original_max_position_embeddings", USABLE_WINDOW):
        vars(text_config(config)).pop(key, None)
    for key, value in copy.deepcopy(settings).items():
        setattr(text_config(config), key, value)
    return config


def _scaling(geometry: Geometry, target: int, long: RopeFactors, short: RopeFactors | None) -> dict[str, Any]:
    scale = geometry.base_scale * long.attention_scale
    if long.portable and not short:
        factor, original = long.portable
        yarn = {"rope_type": "yarn", "original_max_position_embeddings": original, "attention_factor": scale}
        return {"factor": factor} | (yarn if original else {"rope_type": "linear"})
    long_factor, short_factor = geometry.compose(long, short)
    return {
        "rope_type": "longrope",
        "long_factor": long_factor.tolist(),
        "short_factor": short_factor.tolist(),
        "factor": target / geometry.switch,
        "attention_factor": scale,
        "original_max_position_embeddings": geometry.switch,
    }


def scaled_config(
    base: PreTrainedConfig, target: int, long: RopeFactors, short: RopeFactors | None = None
) -> PreTrainedConfig:
    """A config under which stock transformers applies the factors. It cannot hold `start_tokens`."""
    geometry, stated = read_geometry(base), rescaled_parameters(base)
    parameters = {key: value for key, value in stated.items() if key not in _SCALING_KEYS}
    parameters.pop("original_max_position_embeddings", None)
    parameters |= _scaling(geometry, target, long, short)
    if "long_mscale" in stated:  # Phi's mixture of experts reads these, and ignores `attention_factor`
        parameters |= dict.fromkeys(("short_mscale", "long_mscale"), geometry.base_scale * long.attention_scale)
    # Some families' attention reads these keys as well, to scale its logits. There they stay as they were.
    if stated.get("mscale_all_dim") and parameters["rope_type"] == "longrope":
        parameters["factor"] = stated.get("factor", 1.0) if stated["rope_type"] != "default" else 1.0
    if stated.get("llama_4_scaling_beta") and parameters["rope_type"] == "longrope":
        parameters["original_max_position_embeddings"] = stated["original_max_position_embeddings"]
    original, whole = (
        parameters.get("original_max_position_embeddings", geometry.switch),
        text_config(base).rope_parameters,
    )
    values = ({**whole, GLOBAL: parameters} if GLOBAL in whole else parameters, target, original)
    scaled = with_positions(base, dict(zip(_POSITION_KEYS, values, strict=True)))
    if getattr(text := text_config(scaled), "head_dim", 0) is None:  # Mixtral's. transformers' scalings need a number
        text.head_dim = text.hidden_size // text.num_attention_heads
    if window_of(scaled) != target:
        setattr(text_config(scaled), USABLE_WINDOW, target)
    return scaled
