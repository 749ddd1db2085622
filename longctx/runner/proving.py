"""Before any work: check the model itself, and fit the request to what that finds."""

from collections.abc import Sequence
from dataclasses import replace

from longctx.config.stage import Stage
from longctx.export.engines import outlook
from longctx.phases.base import Base, check_extension
from longctx.runner.request import Request
from longctx.runtime import console


def prove(base: Base, request: Request, stages: Sequence[Stage]) -> tuple[Base, Request]:
    targets = {stage.target: stage.settings(request.recipe).search.portable for stage in stages if stage.target}
    for target in targets:
        check_extension(base.config, base.window, target)
    console.say(f"The base's window is {base.window:,} tokens.")
    if base.adopted and "window" in request.typed.get("model", {}) and request.recipe.model.window != base.window:
        console.say("model.window does not change an adopted model's own. To state a smaller one, use --base-window.")
    if not base.spec.extensible:
        return base, request
    base = base.proven(base.load(), targets)
    console.say(base.spec.describe())
    for target, portable in list(targets.items())[-1:]:
        console.say(outlook(base.config, target, portable))
    if base.spec.path == "stock":
        request = request.without_weighted_skips(base.spec.reason)
    return replace(base, recipe=request.recipe), request
