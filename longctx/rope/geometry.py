"""A base model's RoPE as its config states it, and the config that applies factors to it."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors

_POSITION_KEYS = ("rope_parameters", "max_position_embeddings", "original_max_position_embeddings")
GLOBAL = "full_attention"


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


def rescaled_parameters(config: PreTrainedConfig) -> dict[str, Any]:
    """The entry that factors go to. Gemma 3 has one for each layer type, and ignores a flat one."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get(GLOBAL, parameters)


def read_geometry(config: PreTrainedConfig) -> Geometry:
    parameters = rescaled_parameters(config)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    pairs = int(head * parameters.get("partial_rotary_factor", 1.0)) // 2
    theta, kind, window = float(parameters["rope_theta"]), parameters["rope_type"], config.max_position_embeddings
    if kind == "default":
        return Geometry(theta, window, (1.0,) * pairs, (1.0,) * pairs, window, 1.0)
    layer_type = GLOBAL if GLOBAL in config.rope_parameters else None
    switch = parameters["original_max_position_embeddings"] if kind == "longrope" else window
    sets = []
    for length in (switch + 1, switch):
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        sets.append(tuple((_plain_frequencies(theta, pairs) / frequencies.double().numpy()).tolist()))
    return Geometry(theta, window, sets[0], sets[1], switch, float(scale))


def position_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """The keys that `scaled_config` rewrites, so that a checkpoint can give the base's back."""
    return {key: copy.deepcopy(getattr(config, key)) for key in _POSITION_KEYS if hasattr(config, key)}


def with_positions(config: PreTrainedConfig, settings: dict[str, Any]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    vars(config).pop("original_max_position_embeddings", None)
    for key, value in copy.deepcopy(settings).items():
        setattr(config, key, value)
    return config


def scaled_config(
    base: PreTrainedConfig, target: int, long: RopeFactors, short: RopeFactors | None = None
) -> PreTrainedConfig:
    """A config under which stock transformers applies the factors. It cannot hold `start_tokens`."""
    geometry = read_geometry(base)
    long_factor, short_factor = geometry.compose(long, short)
    kept = {k: v for k, v in rescaled_parameters(base).items() if k in ("rope_theta", "partial_rotary_factor")}
    parameters = kept | {
        "rope_type": "longrope",
        "long_factor": long_factor.tolist(),
        "short_factor": short_factor.tolist(),
        "factor": target / geometry.switch,
        "attention_factor": geometry.base_scale * long.attention_scale,
        "original_max_position_embeddings": geometry.switch,
    }
    if GLOBAL in base.rope_parameters:
        parameters = {**base.rope_parameters, GLOBAL: parameters}
    return with_positions(base, dict(zip(_POSITION_KEYS, (parameters, target, geometry.switch), strict=True)))
