"""Each stage's plan for `--minutes`. It is made once, and then stored with the stage, so no later plan changes it."""

from collections.abc import Mapping
from typing import Any

from longctx.config import tables
from longctx.config.stage import PRETRAIN, Stage
from longctx.config.tables import Table
from longctx.phases.base import Base
from longctx.plan.budget import Schedule, distils
from longctx.plan.costs import Costs
from longctx.plan.pace import Pace, measure_pace
from longctx.runner.request import Request


def windows_of(stages: list[Stage], base_window: int, longest: int) -> dict[Stage, int]:
    return {stage: stage.target or (base_window if stage == PRETRAIN else longest) for stage in stages}


def suits(plan: Table, window: int, minutes: float | None) -> bool:
    return bool(plan) and plan["window"] == window and minutes in (None, plan["minutes"])


def of_release_71a20cf(remembered: Mapping[str, Any], stage: Stage, base_window: int) -> Table:
    """That release kept one table for the whole run, under `planned`."""
    flat, keys = tables.flatten(remembered.get("planned", {})), dict[str, Any]()
    for prefix in reversed(stage.spellings("")):
        keys |= {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}
    keys = {key: value for key, value in keys.items() if not key.startswith("at.")}
    if not keys:
        return {}
    minutes, longest = remembered["planned_for"]
    return {"minutes": minutes, "window": windows_of([stage], base_window, longest)[stage], "keys": keys}


def timed(request: Request, windows: Mapping[Stage, int], base: Base, started: float, keep: bool = False) -> Pace:
    """The pace under the settings of the first stage that trains."""
    first = next(stage for stage in windows if distils(stage, request.recipe))
    return measure_pace(first, request.recipe, base, max(windows.values()), started, keep)


def schedule(request: Request, windows: Mapping[Stage, int], costs: Costs) -> Schedule:
    return Schedule(request.recipe, windows, costs, tables.flatten(request.overrides))
