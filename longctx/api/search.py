"""`longctx search`: factors for one model and target, outside a run."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import recipes
from longctx.config.recipes import Data, Overrides
from longctx.config.stage import Stage
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.phases.base import Base, check_extension
from longctx.phases.context import StageContext
from longctx.plan import estimate
from longctx.runner import changes, proving, session, sources
from longctx.runner.request import Request
from longctx.runtime import console, processes
from longctx.stages import extend
from longctx.store.checkpoint import Checkpoint, save_checkpoint
from longctx.store.folder import BEST_SO_FAR, MANIFEST, METRICS, SEARCH, read_search
from longctx.store.lineage import SETTINGS, Origin

_BEFORE_FINE_TUNING = ("generations", "cover_slow_pairs")
_OWN = re.compile(
    r"\.lock|\..*\.partial|settings\.json|search\.json|best-factors\.json|metrics\.jsonl|state|wandb|tensorboard|swanlab"
)


def _context(request: Request, stage: Stage, folder: Path) -> tuple[StageContext, Base, Checkpoint]:
    recipe = request.recipe
    session.prepare_process(recipe)
    base = Base.adopt(recipe, request.model_source() or "")
    assert base.adopted is not None
    check_extension(base.config, base.window, stage.target)
    if recipe.model.drop_layers or recipe.model.kv_heads or recipe.model.tokenizer:
        raise LongctxError(
            "A search leaves the weights alone. Use longctx run to change layers, heads or the tokenizer."
        )
    if stage.settings(recipe).search.space == "YaRN":
        raise LongctxError("search.space=YaRN leaves nothing to search. It is for comparing whole runs.")
    adopted = base.adopted
    base, request = proving.prove(base, request, [stage])
    recipe = request.recipe
    ctx = StageContext(stage, folder, recipe, Splits(recipe.data, base.tokenizer))
    base.require_embeddings(ctx.texts(trains=False))
    return ctx, base, Checkpoint(adopted.source, base.config, base.manifest)


def _refuse_another_search(stored: Origin, now: Origin, parent: Checkpoint, folder: Path) -> None:
    """Text and weights are known by their content, where the record is new enough to have their fingerprints."""
    moved = ("data.source", "data.more") if stored.data else ()
    named = [text for key, text in stored.changes(now.settings).items() if key not in moved]
    named += ["the model's weights"] * (stored.parent_digest not in (None, parent.digest, now.parent_digest))
    named += ["the text"] * (stored.data not in ([], now.data))
    if named:
        raise LongctxError(
            f"{folder} holds a search with other settings or inputs: {changes.listed(named)}. Go back to them, or use "
            "another --out."
        )


def _refuse_foreign(folder: Path) -> None:
    """The work folder is removed at the end, so it must be one that a search made."""
    if not folder.exists() or (folder.is_dir() and all(_OWN.fullmatch(path.name) for path in folder.iterdir())):
        if (folder / SETTINGS).exists():
            Origin.read(folder)
            return
        if not any(path.name[0] != "." for path in folder.glob("*")):
            return
    raise LongctxError(f"A search works in {folder}, which holds something else. Move it, or use another --out.")


def _search_into(out: Path, ctx: StageContext, base: Base, parent: Checkpoint, origin: Origin) -> None:
    stage, folder, recipe = ctx.stage, ctx.folder, ctx.recipe
    processes.on_main(lambda: _refuse_foreign(folder))
    with session.holding(folder):
        extend.check_search(ctx, base)
        if processes.on_main((folder / SETTINGS).exists):
            stored = Origin.read(folder)  # an older one does not name its target
            _refuse_another_search(
                replace(stored, settings={"target": stage.target} | stored.settings), origin, parent, folder
            )
        else:
            processes.on_main(lambda: origin.write(folder, stage))
        console.say(
            f"Target: {stage.target:,} tokens. Until the search ends, its best factors are in {folder / BEST_SO_FAR}"
        )
        plan = estimate.estimate(recipe, base.config, [stage], stage.target)
        with session.logged(ctx, Origin.read(folder).tracker_id) as ctx, estimate.advising(replace(plan, advice=[])):
            factors = extend.find_factors(ctx, parent)
        manifest = ctx.manifest(parent, window=stage.target, base_window=base.original_window, factors=factors)
        manifest = replace(manifest, stage="search", short_factors=None)
        record = (read_search(folder) or {}) | {"origin": {"parent_digest": origin.parent_digest, "data": origin.data}}
        processes.on_main(lambda: files.write_record(folder / SEARCH, record))
        extras = [path for name in (SEARCH, METRICS) if (path := folder / name).exists()]
        processes.on_main(lambda: save_checkpoint(out, parent.weights(), base.tokenizer, manifest, extras))
        if not recipe.logging.trackers:  # offline trackers keep their logs there
            processes.on_main(lambda: files.remove(folder))


def search_factors(
    model: str | Path,
    target: int | str,
    data: Data,
    out: str | Path,
    *,
    strategy: str | None = None,
    minutes: float | None = None,
    init_factors: str | Path | None = None,
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    portable: bool = False,
    base_window: int | str | None = None,
) -> dict[str, Any]:
    """Search without fine-tuning, write a checkpoint to `out`, and return its `search.json`. It resumes."""
    length, out = recipes.length(target, "--target"), files.user_path(out).resolve()
    flags = {"strategy": strategy, "minutes": minutes, "init_factors": init_factors and str(init_factors)}
    given = {f"extend.search.{key}": value for key, value in flags.items() if value is not None}
    given |= recipes.model_flags(base_window, portable)
    typed = Request.build(recipe, model, data, overrides).to_record()
    if recipe is None:
        # `adopt` keeps its search short and cautious because fine-tuning follows. Here the search is the whole job,
        # so it runs freely until it stops improving, and `genetic` takes the published settings.
        tuned = typed["table"]["extend"].pop("search")
        if Request.build(overrides=given, remembered=typed).recipe.extend.search.strategy == "memetic":
            typed["table"]["extend"]["search"] = {key: tuned[key] for key in tuned if key not in _BEFORE_FINE_TUNING}
    request = Request.build(overrides=given, remembered=typed)
    stage = Stage("extend", length)
    finished = processes.on_main(lambda: (out / MANIFEST).exists() and (out / SEARCH).exists())
    if not finished:
        processes.on_main(lambda: files.refuse_occupied(out))
    folder = out.with_name(f"{out.name}.work")
    if finished:
        request = request.as_begun([Checkpoint.open(out).manifest.settings])
    elif (folder / SETTINGS).exists():
        request = request.as_begun([Origin.read(folder).settings])
    ctx, base, parent = _context(request, stage, folder)
    content = None if parent.manifest.files else sources.model_fingerprint(parent.source)
    origin = changes.new_origin(
        stage, ctx.recipe, None, content["content"] if content else parent.digest, ctx.texts(trains=False)
    )
    origin = replace(origin, settings={"target": length, **origin.settings})
    if finished:
        manifest = Checkpoint.open(out).manifest
        inputs = (read_search(out) or {}).get("origin", {"parent_digest": None, "data": []})
        stored = replace(origin, settings={"target": manifest.window, **manifest.settings}, **inputs)
        _refuse_another_search(stored, origin, parent, out)
        console.say(f"This search has already finished in {out}.")
    else:
        _search_into(out, ctx, base, parent, origin)
    return {"checkpoint": str(out), **(read_search(out) or {})}
