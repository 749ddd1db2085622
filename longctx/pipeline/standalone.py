"""`longctx search`: factors for one model and target, outside a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import recipes
from longctx.config.recipes import Overrides
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.pipeline import extend, planning, session
from longctx.pipeline.base import Base, check_extension
from longctx.pipeline.folder import SEARCH, read_search
from longctx.pipeline.request import Request, refuse_changes, stage_settings
from longctx.pipeline.searching import BEST_SO_FAR
from longctx.pipeline.stage import Stage
from longctx.runtime import console, processes
from longctx.store.checkpoint import MANIFEST, Checkpoint, Manifest, save_checkpoint

_BEFORE_FINE_TUNING = ("generations", "cover_slow_pairs")


def _search_into(out: Path, stage_name: str, request: Request, target: int) -> None:
    recipe, work = request.recipe, out.with_name(f"{out.name}.work")
    session.prepare_process(recipe)
    base = Base.adopt(recipe, request.model_source() or "")
    assert base.adopted is not None
    check_extension(base.config, base.window, target)
    if recipe.model.drop_layers or recipe.model.kv_heads or recipe.model.tokenizer:
        raise LongctxError(
            "A search leaves the weights alone. Use longctx run to change layers, heads or the tokenizer."
        )
    parent = Checkpoint(base.adopted.source, base.config, base.manifest)
    with session.holding(work):
        stage = Stage(stage_name, work, recipe, Splits(recipe.data, base.tokenizer))
        extend.check_search(stage, base)
        console.say(f"Target: {target:,} tokens. Until the search ends, its best factors are in {work / BEST_SO_FAR}")
        with session.opened(stage, None, parent.digest, [stage.splits.validation, stage.splits.test]):
            plan = planning.estimate(recipe, base.config, [stage_name], target)
            with planning.advising(replace(plan, advice=[])):
                factors = extend.find_factors(stage, parent)
        manifest = stage.manifest(parent, window=target, base_window=base.original_window, factors=factors)
        manifest = replace(manifest, stage="search", short_factors=None)
        extras = [path for name in (SEARCH, "metrics.jsonl") if (path := work / name).exists()]
        processes.on_main(lambda: save_checkpoint(out, parent.weights(), base.tokenizer, manifest, extras))
        if not recipe.logging.trackers:  # offline trackers keep their logs there
            processes.on_main(lambda: files.remove(work))


def search_factors(
    model: str | Path,
    target: int | str,
    data: str | Path,
    out: str | Path,
    *,
    strategy: str | None = None,
    minutes: float | None = None,
    init_factors: str | Path | None = None,
    recipe: str | Path | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Search without fine-tuning, write a checkpoint to `out`, and return its `search.json`. It resumes."""
    length, out = recipes.length(target, "--target"), Path(out).expanduser().resolve()
    flags = {"strategy": strategy, "minutes": minutes, "init_factors": init_factors and str(init_factors)}
    given = {f"extend.search.{key}": value for key, value in flags.items() if value is not None}
    typed = Request.build(recipe, model, data, overrides).to_record()
    if recipe is None:
        # `adopt` keeps its search short and cautious because fine-tuning follows. Here the search is the whole job,
        # so it runs freely until it stops improving, and `genetic` takes the published settings.
        tuned = typed["table"]["extend"].pop("search")
        if Request.build(overrides=given, remembered=typed).recipe.extend.search.strategy == "memetic":
            typed["table"]["extend"]["search"] = {key: tuned[key] for key in tuned if key not in _BEFORE_FINE_TUNING}
    request = Request.build(overrides=given, remembered=typed)
    name = f"extend-{length}"
    if processes.on_main(lambda: (out / MANIFEST).exists() and (out / SEARCH).exists()):
        stored: Manifest = Checkpoint.open(out).manifest
        now = {"target": length, **stage_settings(request.recipe, name)}
        refuse_changes({"target": stored.window, **stored.settings}, now, out)
        console.say(f"This search has already finished in {out}.")
    else:
        processes.on_main(lambda: files.refuse_occupied(out))
        _search_into(out, name, request, length)
    return {"checkpoint": str(out), **(read_search(out) or {})}
