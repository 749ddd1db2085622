"""The one rule by which `run`, `run-stage` and `plan` choose a recipe."""

from collections.abc import Callable
from typing import TypeVar

from longctx.errors import Unsuited
from longctx.runtime import console

Outcome = TypeVar("Outcome")


def with_recipe(attempt: Callable[[str | None], Outcome], is_open: bool, aimed: bool, budgeted: bool) -> Outcome:
    """Call `attempt` with the recipe to use where none is named or remembered.

    The choice `is_open` for a new run on a pretrained model. If it is `aimed` by a target or a budget, it gets
    `distil`, unless that cannot train this model or never reads one of the keys. Only `distil` can follow a budget.
    """
    if not is_open:
        return attempt(None)
    if not aimed:
        console.say("Using the adopt recipe. For a model that recalls more and drifts less, give --target: distil.")
        return attempt("adopt")
    try:
        return attempt("distil")
    except Unsuited as error:
        if budgeted:
            raise
        console.say(f"Using the adopt recipe, not distil: {error.reason}.")
    return attempt("adopt")
