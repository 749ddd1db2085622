"""`longctx eval recall`, `drift` and `far-loss`: a checkpoint against its base."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from longctx.api.opening import Lengths, exact_lengths, open_model, settings_for
from longctx.config import tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings
from longctx.config.stage import PRETRAIN
from longctx.data.splits import Splits
from longctx.data.tokenizer import same_vocabulary
from longctx.errors import LongctxError
from longctx.evals import measurements
from longctx.evals.model import EvalContext, EvalModel
from longctx.runner import planning
from longctx.runtime import console
from longctx.store.cache import ResultCache
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import CHECKPOINT, RUN, resolve_checkpoint


def base_of(checkpoint: Checkpoint, named: str | Path | None) -> Checkpoint:
    """The first checkpoint of its run, or the model that its lineage starts from. A plain model is its own base."""
    if named is not None:
        return Checkpoint.open(resolve_checkpoint(named))
    run = Path(checkpoint.source).parent.parent
    if (run / RUN).exists() and (run / PRETRAIN.name / CHECKPOINT).exists():
        return Checkpoint.open(run / PRETRAIN.name / CHECKPOINT)
    sources = [step["source"] for step in checkpoint.manifest.lineage if step.get("source")]
    if not sources and checkpoint.manifest.factors:
        raise LongctxError(f"{checkpoint.source} is no longer in its run folder, so name its base with --base.")
    return Checkpoint.open(sources[0]) if sources else checkpoint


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
) -> dict[str, Any]:
    """Measure `recall`, `far_loss` or `drift`, by the thresholds of the gate.

    `trials` counts texts. Without `data`, they come from the text that the checkpoint was made with, or else from
    Python's standard library. For drift, `lengths` are those of the short inputs.
    """
    if name not in measurements.MEASUREMENTS:
        raise LongctxError(f"No measurement {name!r}. There are: {', '.join(measurements.MEASUREMENTS)}.")
    exact, is_short = exact_lengths(lengths), name == "drift"
    counts = {} if trials is None else {"windows" if is_short else "texts": trials}
    tables.validate(GateSettings, {name: counts}, "eval --trials")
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
    subject = EvalModel("model", checkpoint, recipe.runtime)
    ctx = EvalContext(EvalModel("base", reference, recipe.runtime), text, seed, ResultCache())
    found = []
    for length in exact or [GateSettings().drift.length if is_short else subject.window]:
        planning.refuse_oversized(checkpoint.config, recipe.runtime, length, decoding=not is_short)
        gate = GateSettings.model_validate({name: counts | ({"length": length} if is_short else {})})
        found.append(asdict(measurements.measure(name, subject, ctx, gate, length)))
    joined = {key: [item for result in found for item in result[key]] for key in found[0] if key != "name"}
    if reference is checkpoint:
        joined["notes"].append("It names no base, so it stands as its own. To compare it with one, give --base.")
    about = {"checkpoint": checkpoint.source, "base": reference.source, "suite": name, "text": text.name, "seed": seed}
    return about | joined | {"notes": list(dict.fromkeys(joined["notes"])), "passed": not joined["failures"]}
