"""Factors that every engine can express: a stock `yarn` config, or `linear` on a base that has that already.

llama.cpp reads no `beta_fast` or `beta_slow`. So the ramp moves by `original_max_position_embeddings`, which shifts
both of its ends.
"""

import math

import numpy as np

from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import Geometry


def yarn_scale(factor: float) -> float:
    """The attention scale that engines apply unless they are given another."""
    return 1 + 0.1 * math.log(factor)


def yarn_ramp(low: float, high: float, pairs: int, factor: float) -> np.ndarray:
    low, high = max(math.floor(low), 0), min(math.ceil(high), 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / max(high - low, 0.001), 0, 1)
    return np.maximum(1, 1 / (1 - ramp * (1 - 1 / factor)))


def portable_factors(geometry: Geometry, factor: float, original: int, scale: float) -> RopeFactors | None:
    """Those of this config, over the base's own. None if they would undo some of the base's scaling.

    An `original` of 0 stands for `linear`, which has no attention scale.
    """
    if original:
        low, high = (geometry.plain_pair(turns, original) for turns in (32, 1))
        whole = yarn_ramp(low, high, geometry.pairs, factor)
    else:
        whole, scale = np.full(geometry.pairs, factor), 1.0
    own = whole / geometry.long_base
    rising = np.maximum.accumulate(np.maximum(own, 1))
    return RopeFactors(tuple(rising), scale, portable=(factor, original)) if np.allclose(own, rising, 1e-5) else None


def portable_start(geometry: Geometry, target: int) -> RopeFactors:
    """YaRN as a user would set it: the base's own scaling with a larger factor."""
    ratio, stated = target / geometry.window, round(geometry.long_base[-1], 4)
    is_linear = stated > 1 and math.isclose(geometry.long_base[0], stated, rel_tol=1e-4)
    original = 0 if is_linear else geometry.yarn_original or geometry.window
    scale = yarn_scale(ratio * stated) / geometry.base_scale
    if found := portable_factors(geometry, ratio * stated, original, scale):
        return found
    raise LongctxError(
        "This model's own RoPE scaling cannot be written as a yarn config, so --portable does not apply. Engines that "
        "run it already take a factor for each pair: leave the flag out."
    )
