"""`longctx eval context`, `questions`, `recall`, `far-loss`, `drift` and `mixed`: a checkpoint against its base."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from longctx.api.opening import Lengths, exact_lengths, open_model, question_settings, settings_for
from longctx.api.work_dir import saved_work
from longctx.config import tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings
from longctx.config.stage import PRETRAIN
from longctx.data.questions import read_questions
from longctx.data.splits import Splits
from longctx.data.tokenizer import same_vocabulary
from longctx.errors import LongctxError
from longctx.evals import mixed
from longctx.evals.measurements import MEASUREMENTS
from longctx.evals.model import EvalContext, EvalModel
from longctx.plan import estimate
from longctx.plan.costs import Costs
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import CHECKPOINT, RUN, SUPERSEDED
from longctx.store.outcome import resolve_checkpoint

_COUNTED = {"context": "passages", "recall": "texts", "far_loss": "texts", "drift": "windows"}
"""The key that `trials` sets."""


def base_of(checkpoint: Checkpoint, named: str | Path | None) -> Checkpoint:
    """The first checkpoint of its run, or the model that its lineage starts from. A plain model is its own base."""
    if named is not None:
        return Checkpoint.open(resolve_checkpoint(named))
    run = Path(checkpoint.source).parent.parent
    run = run.parent.parent if run.parent.name == SUPERSEDED else run
    if (run / RUN).exists() and (run / PRETRAIN.name / CHECKPOINT).exists():
        return Checkpoint.open(run / PRETRAIN.name / CHECKPOINT)
    sources = [step["source"] for step in checkpoint.manifest.lineage if step.get("source")]
    if not sources and checkpoint.manifest.factors:
        raise LongctxError(f"{checkpoint.source} is no longer in its run folder, so name its base with --base.")
    return Checkpoint.open(sources[0]) if sources else checkpoint


def _evaluate(
    ckpt: str | Path,
    name: str,
    settings: tables.Table,
    base: str | Path | None,
    lengths: Lengths,
    seed: int,
    data: Data,
    overrides: Overrides,
    work_dir: str | Path | None,
) -> dict[str, Any]:
    exact, is_short = exact_lengths(lengths), name == "drift"
    names, measure = (mixed.MEASURED, mixed.measure) if name == "mixed" else ((name,), MEASUREMENTS[name])
    tables.validate(GateSettings, dict.fromkeys(names, settings), "eval --trials")
    tables.validate(Recipe, {"seed": seed}, "eval")
    recipe, checkpoint = open_model(ckpt, data, overrides)
    if data is None:
        recipe = settings_for(None, overrides, {"data": checkpoint.manifest.data})
    reference = base_of(checkpoint, base)
    if is_short and reference is checkpoint:
        raise LongctxError(f"Drift is measured from a base, and {checkpoint.source} names none. Give it with --base.")
    if not same_vocabulary(checkpoint.tokenizer, reference.tokenizer):
        raise LongctxError(f"{checkpoint.source} and {reference.source} have different tokenizers.")
    text = Splits(recipe.data, checkpoint.tokenizer).for_evaluation_of(checkpoint.manifest.data)[0]
    console.say(f"Measuring {checkpoint.source} against {reference.source}, on {text.name}")
    gates = {
        length: GateSettings.model_validate(
            dict.fromkeys(names, settings | {"enabled": True} | ({"length": length} if is_short else {}))
        )
        for length in exact or [GateSettings().drift.length if is_short else checkpoint.manifest.window]
    }

    def work(costs: Costs) -> float:
        costs = replace(costs, base_window=reference.manifest.window)
        if name == "mixed":
            return sum(
                costs.gate(gate.model_copy(update={"mixed_from": at, "haystack": "text"}), at)
                for at, gate in gates.items()
            )
        return sum(costs.measurements(gate, at) for at, gate in gates.items())

    estimate.check_evaluation(checkpoint.config, recipe.runtime, max(gates), work, decoding=not is_short)
    with saved_work(work_dir) as (cache, prefills):
        model = EvalModel("model", checkpoint, recipe.runtime, prefills=prefills)
        ctx = EvalContext(EvalModel("base", reference, recipe.runtime), text, seed, cache)
        found = [asdict(measure(model, ctx, gate, length)) for length, gate in gates.items()]
    joined = {key: [item for result in found for item in result[key]] for key in found[0] if key != "name"}
    if reference is checkpoint:
        joined["notes"].append("It names no base, so it stands as its own. To compare it with one, give --base.")
    about = {"checkpoint": checkpoint.source, "base": reference.source, "suite": name, "text": text.name, "seed": seed}
    return about | joined | {"notes": list(dict.fromkeys(joined["notes"])), "passed": not joined["failures"]}


def evaluate_against_base(
    ckpt: str | Path,
    name: str,
    *,
    base: str | Path | None = None,
    lengths: Lengths = (),
    trials: int | None = None,
    seed: int = 0,
    data: Data = None,
    overrides: Overrides = (),
    work_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Measure `context`, `recall`, `far_loss` or `drift`, by the thresholds of the gate.

    `mixed` takes the first three, and passkey, from one prefill at each length. It takes no `trials`.

    `trials` counts texts, or for `context` the passages of each kind. Without `data`, they come from the text that the
    checkpoint was made with, or else from Python's standard library. For drift, `lengths` are the short inputs'.
    With a `work_dir`, the same call goes on from where a stopped one was.
    """
    if name not in (*_COUNTED, "mixed"):
        raise LongctxError(f"No measurement {name!r}. There are: {', '.join(_COUNTED)}, mixed.")
    if name == "mixed" and trials is not None:
        raise LongctxError("eval mixed takes each test's standard number of trials, so leave out --trials.")
    settings = {} if trials is None else {_COUNTED[name]: trials}
    return _evaluate(ckpt, name, settings, base, lengths, seed, data, overrides, work_dir)


def evaluate_questions(
    ckpt: str | Path,
    questions: str | Path,
    *,
    base: str | Path | None = None,
    lengths: Lengths = (),
    depths: Sequence[float] | None = None,
    chat: bool | None = None,
    seed: int = 0,
    data: Data = None,
    overrides: Overrides = (),
    work_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Ask a file's questions, with each short document at `depths` in `data`, and the base with that document alone.

    A tokenizer's chat template is used unless `chat` is false.
    """
    read_questions(questions)  # a bad row is refused before any model is opened
    settings = question_settings(questions, depths, chat).model_dump()
    return _evaluate(ckpt, "questions", settings, base, lengths, seed, data, overrides, work_dir)
