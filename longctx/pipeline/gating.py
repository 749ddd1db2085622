"""A stage's gate. It loads the checkpoint back from disk and tests it at true length."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from longctx.config.schema import GateSettings
from longctx.evals import retrieval
from longctx.evals.retrieval import Examiner, Trial
from longctx.model.decode import Decoder
from longctx.pipeline.folder import read_search
from longctx.pipeline.stage import Stage
from longctx.runtime import console, devices, processes
from longctx.store.verdict import Verdict


def examination(stage: Stage, settings: GateSettings, window: int) -> tuple[Examiner, list[Trial]]:
    prompter = stage.prompter(settings)
    examiner = Examiner(prompter, stage.recipe.seed, stage.splits.test if settings.haystack == "text" else None)
    lengths = [window, *(length for length in settings.lengths if length < window)]
    trials = retrieval.plan_trials(prompter.suite, lengths, settings.trials)
    examiner.prompt(trials[0])  # the shortest: raises if the wording does not fit
    return examiner, trials


def _notes(stage: Stage, examiner: Examiner, results: list[dict[str, Any]], min_accuracy: float) -> list[str]:
    suite, notes = examiner.prompter.suite, []
    if effective := retrieval.effective_length(results):
        notes.append(f"The effective length of {stage.name} on {suite.name} is {effective:,} tokens.")
    if stage.checkpoint.manifest.trained_on_retrieval:
        notes.append("The model was trained on retrieval examples in this wording, with other keys and text.")
    if min_accuracy < suite.min_accuracy or any(row["trials"] < suite.trials_at(row["length"]) for row in results):
        notes.append("The recipe set this gate weaker than the suite's standard.")
    base = Verdict.read(stage.folder.parent / "pretrain") if stage.name != "pretrain" else None
    if base and base.failures:
        notes.append(f"The base itself fails in its own window ({base.summary()}), before any extension.")
    return notes


def gate(
    stage: Stage,
    settings: GateSettings,
    *,
    gated: bool = True,
    trained_on: str | None = None,
    perplexities: Mapping[str, Callable[[], float]] | None = None,
    judge: Callable[[dict[str, float]], list[str]] = lambda measured: [],
) -> Verdict:
    """Run the suite. Any `perplexities` are measured first, and `judge` names the failures among them."""
    checkpoint = stage.checkpoint
    examiner, trials = examination(stage, settings, checkpoint.manifest.window)
    suite = examiner.prompter.suite
    console.say(
        f"{stage.name}: {'gate' if gated else 'measuring'}, {suite.name} at a true {checkpoint.manifest.window:,}"
    )
    with stage.snapshots("gate").resumed() as snapshots:
        progress = snapshots.progress
        if progress.state.get("checkpoint") != checkpoint.digest:  # trials of other weights prove nothing
            progress.state = {"checkpoint": checkpoint.digest, "trials": [], "perplexity": {}}
        done, measured = progress.state["trials"], progress.state["perplexity"]

        def after_round() -> None:
            progress.step += 1
            snapshots.safe_point()

        for name, measure in (perplexities or {}).items():
            if name not in measured:
                measured[name] = measure()
                after_round()
        examiner.run_all(Decoder(checkpoint.load(stage.recipe.runtime)), trials, done, after_round)
        snapshots.save()
    results, control = retrieval.tally(done)
    stage.metrics.rewind("gate", -1)
    for row in results:
        stage.metrics.log("gate", row["length"], {"accuracy": row["accuracy"]})
    min_accuracy = suite.min_accuracy if settings.min_accuracy is None else settings.min_accuracy
    searched = read_search(stage.folder)
    windows = {"search": searched and searched["windows"]["fit"], "train": trained_on, "gate": "full"}
    verdict = Verdict(
        stage=stage.name,
        checkpoint_digest=checkpoint.digest,
        window=checkpoint.manifest.window,
        suite=suite.name,
        suite_version=suite.version,
        haystack=settings.haystack,
        min_accuracy=min_accuracy,
        results=results,
        control=control,
        trials=done,
        failures=retrieval.failures(results, control, min_accuracy) + judge(measured),
        gated=gated,
        notes=_notes(stage, examiner, results, min_accuracy),
        windows={phase: kind for phase, kind in windows.items() if kind},
        perplexity=measured,
        seconds=round(time.monotonic() - stage.started, 1),
        peak_memory_gib=devices.usage()["peak_memory_gib"],
        finished=time.time(),
    )
    processes.on_main(lambda: verdict.write(stage.folder))
    return verdict
