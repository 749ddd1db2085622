"""`longctx compare`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from longctx import files
from longctx.api.opening import Lengths, exact_lengths, settings_for
from longctx.config import tables
from longctx.config.recipes import Data, Overrides
from longctx.config.sections.gate import GateSettings
from longctx.config.stage import PRETRAIN
from longctx.data.questions import read_questions
from longctx.data.splits import Splits
from longctx.data.tokenizer import same_vocabulary
from longctx.errors import LongctxError
from longctx.evals import comparison, mixed
from longctx.evals.measurements import MEASUREMENTS
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result
from longctx.plan import estimate
from longctx.plan.costs import Costs
from longctx.runner import session
from longctx.runner.request import Request
from longctx.runtime import console, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import CHECKPOINT, COMPARISON, DEFAULT_RUN_DIR, RunFolder
from longctx.store.outcome import resolve_checkpoint
from longctx.store.result_cache import ResultCache

_ALWAYS = ("context", "recall", "far_loss", "drift")


def _switched(gate: GateSettings, names: Sequence[str], enabled: bool) -> GateSettings:
    return gate.model_copy(update={name: getattr(gate, name).model_copy(update={"enabled": enabled}) for name in names})


def _measured(model: EvalModel, ctx: EvalContext, gate: GateSettings, lengths: list[int], drift: bool) -> list[Result]:
    wanted = [(name, lengths[-1]) for name in ["context", *["questions"] * gate.questions.enabled]]
    wanted += [
        *(("recall", length) for length in lengths),
        ("far_loss", lengths[-1]),
        *[("drift", lengths[-1])] * drift,
    ]
    found = mixed.for_gate(model, ctx, gate, lengths[-1])
    known = {(name, lengths[-1]): result for name, result in found.results.items()} if found else {}
    return [known.get((name, at)) or MEASUREMENTS[name](model, ctx, gate, at) for name, at in wanted]


def compare_run(
    run_dir: str | Path = DEFAULT_RUN_DIR,
    *,
    others: Sequence[str | Path] = (),
    lengths: Lengths = (),
    trials: int | None = None,
    questions: str | Path | None = None,
    depths: Sequence[float] | None = None,
    data: Data = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Measure a run's last model, passed or not, beside its base, free YaRN and any `others`.

    What the gate has measured is not measured again. The outcome is kept for the report.
    """
    folder, exact = RunFolder(files.user_path(run_dir)), exact_lengths(lengths)
    last = next((each for each in reversed(folder.status()) if each.finished and each.stage != PRETRAIN), None)
    if last is None or last.checkpoint is None:
        raise LongctxError(f"{folder.path} has no extended model to compare yet. Finish the run first.")
    own = Request.build(remembered=folder.remembered()).as_begun([folder.origin(PRETRAIN).settings]).recipe
    recipe = settings_for(data, overrides, own.model_dump(exclude_unset=True))
    changes: tables.Table = {} if trials is None else {name: {"texts": trials} for name in ("recall", "far_loss")}
    if questions is not None:
        changes["questions"] = {"enabled": True, "file": str(read_questions(questions).path)}
    changes = tables.merge(changes, {} if depths is None else {"questions": {"depths": depths}})
    gate = tables.validate(GateSettings, tables.merge(last.stage.settings(own).gate.model_dump(), changes), "compare")
    if depths is not None and not gate.questions.enabled:
        raise LongctxError("--depths places the documents of --questions, so it needs that flag.")
    files.refuse_replacing(folder.path / COMPARISON, "models", remedy="Move it out of the run folder.")
    session.prepare_process(recipe)
    base = EvalModel(comparison.CROPPED, Checkpoint.open(folder.of(PRETRAIN) / CHECKPOINT), recipe.runtime, crops=True)
    result = EvalModel(comparison.RESULT, Checkpoint.open(last.checkpoint), recipe.runtime)
    models = [base, base.under_yarn(result.window), result]
    models += [EvalModel(str(each), Checkpoint.open(resolve_checkpoint(each)), recipe.runtime, True) for each in others]
    if len({model.label for model in models}) < len(models):
        raise LongctxError("Each --with needs a name of its own, other than result and YaRN. Write a folder as ./NAME.")
    exact = exact or [base.window, result.window]
    as_gated = (recipe.data, recipe.seed, exact[-1]) == (own.data, own.seed, result.window)
    wanted, gated = _switched(gate, _ALWAYS, True), last.stage.settings(own).gate
    known = [name for name in MEASUREMENTS if as_gated and getattr(wanted, name) == getattr(gated, name)]

    def work(costs: Costs) -> float:
        """The run's gate has measured the base and the result already. Every model shares the base's side."""
        priced, total = replace(costs, base_window=base.window), 0.0
        for model in models:
            left = _switched(wanted, known, False) if model is base or model is result else wanted
            length = model.reads(exact[-1])
            total += priced.measurements(left, length) - priced.saved_by_mixing(left, length)
            total -= priced.measurements(left, base.window) / 2
        return total

    estimate.check_evaluation(result.checkpoint.config, recipe.runtime, exact[-1], work)
    results = {}
    with session.holding(folder.path):
        cache = ResultCache(folder.path)
        for model in models:
            console.say(f"Measuring {model.label}")
            tokenizer = model.checkpoint.tokenizer
            comparable = same_vocabulary(tokenizer, base.checkpoint.tokenizer)
            ctx = EvalContext(base, Splits(recipe.data, tokenizer).test, recipe.seed, cache)
            if not comparable:  # the base cannot read its tokens, so it stands in for the base itself
                ctx = replace(ctx, base=model.within(base.window))
            results[model.label] = _measured(model, ctx, gate, exact, drift=comparable)
        record: dict[str, Any] = {"stage": last.name, "checkpoint_digest": result.checkpoint.digest, "lengths": exact}
        record |= {"table": comparison.table(results), **comparison.judge(results, exact[-1])}
        record["models"] = {label: [asdict(each) for each in found] for label, found in results.items()}
        processes.on_main(lambda: files.write_record(folder.path / COMPARISON, record))
    return record
