"""Closed-form factors: what a search starts from and has to beat."""

import math

import numpy as np

from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import Geometry
from longctx.rope.portable import yarn_ramp, yarn_scale


def usual_scale(geometry: Geometry, target: int) -> float:
    """LongRoPE's attention scale."""
    return math.sqrt(1 + math.log(target / geometry.window) / math.log(geometry.window))


def covering_floors(geometry: Geometry, length: int) -> tuple[float, ...]:
    """The least factors under which no distance within `length` shows a pair an angle that the base never saw."""
    slow = np.arange(geometry.pairs) > geometry.pair_that_turns(1)
    return tuple(np.where(slow, max(length / geometry.window, 1), 1).tolist())


def _yarn(geometry: Geometry, ratio: float) -> RopeFactors:
    ramp = yarn_ramp(geometry.pair_that_turns(32), geometry.pair_that_turns(1), geometry.pairs, ratio)
    return RopeFactors(tuple(ramp), yarn_scale(ratio))


def closed_forms(geometry: Geometry, target: int) -> dict[str, RopeFactors]:
    """Each as transformers computes it, attention scale included."""
    ratio = target / geometry.window
    return {
        "unscaled": RopeFactors.identity(geometry.pairs),
        "PI": RopeFactors((ratio,) * geometry.pairs),
        "NTK": RopeFactors(tuple(ratio ** np.linspace(0, 1, geometry.pairs))),
        "YaRN": _yarn(geometry, ratio),
    }


def critical_family(geometry: Geometry, target: int) -> dict[str, RopeFactors]:
    """LongRoPE2's shapes: s or 2s from a critical pair on, and a geometric rise up to it."""
    ratio, family = target / geometry.window, {}
    for turns in (1, 3, 10):
        critical = min(max(math.ceil(geometry.pair_that_turns(turns)), 1), max(geometry.pairs - 1, 1))
        rise = np.minimum(np.arange(geometry.pairs) / critical, 1)
        for multiple in (1, 2):
            factors = RopeFactors.nearest(rise * math.log(multiple * ratio), usual_scale(geometry, target))
            family[f"critical {critical}, {multiple}s"] = factors
    return family


def stretched(parent: RopeFactors, ratio: float) -> dict[str, RopeFactors]:
    """An extended model's factors carried to a window `ratio` times as long."""
    logs = np.log(parent.factors)
    share = logs / max(logs[-1], 1e-9)
    shapes = {"in proportion": share, "early": np.minimum(2 * share, 1), "evenly": np.ones_like(share)}
    return {
        f"parent stretched {name}": RopeFactors.nearest(logs + shape * math.log(ratio), parent.attention_scale)
        for name, shape in shapes.items()
    }


def eased(long: RopeFactors) -> dict[str, RopeFactors]:
    """Seeds for the short set: the long factors, taken part of the way back to 1."""
    logs = np.log(long.factors)
    return {f"eased to {power}": RopeFactors.nearest(power * logs, long.attention_scale) for power in (0, 0.5, 0.9)}


def abrupt_family(geometry: Geometry, target: int) -> dict[str, RopeFactors]:
    """1 below a pair and s from it on. Gradient steps seldom cross the ridge between a ramp and such a shape."""
    pairs, ratio = np.arange(geometry.pairs), target / geometry.window
    cuts = sorted({max(round(geometry.pair_that_turns(turns)), 1) for turns in (1, 2, 4, 8)})
    return {f"abrupt at {cut}": RopeFactors(tuple(np.where(pairs < cut, 1, ratio)), 1.05) for cut in cuts}


def ramp_turns(geometry: Geometry, target: int) -> float:
    """Where the ramp starts. A longer target needs more pairs that can tell far from near, and each costs drift."""
    return min(max(target / geometry.window / 2, 4.5), 8)


def ramp_family(geometry: Geometry, target: int) -> list[RopeFactors]:
    """A later ramp, an earlier one, and a higher one."""
    turns = ramp_turns(geometry, target)
    return [smooth_ramp(geometry, target, *shape) for shape in ((0.55 * turns, 1), (1.8 * turns, 1), (turns, 1.5))]


def smooth_ramp(geometry: Geometry, target: int, turns: float | None = None, headroom: float = 1.0) -> RopeFactors:
    """1 for pairs that make `turns` or more in the base's window, rising to their most for those that make one.

    That most is somewhat above the ratio, times `headroom`. A base is weakest at the far edge of its window, and so no
    distance within the target maps to that edge. A higher or earlier rise leaves the adapters more to undo.
    """
    turns = turns or ramp_turns(geometry, target)
    low, high, ratio = geometry.pair_that_turns(turns), geometry.pair_that_turns(1), target / geometry.window
    rise = np.clip((np.arange(geometry.pairs) - low) / (high - low), 0, 1)
    return RopeFactors.nearest(rise * math.log(headroom * ratio * min(ratio**0.25, 1.5)), 1.0)
