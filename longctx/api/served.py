"""`longctx eval SUITE --endpoint URL`: the deployed model, beside the local one if that is named."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from longctx.api.opening import Lengths, exact_lengths, question_settings, settings_for
from longctx.config import tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings, RecallSettings
from longctx.config.suites import load_suite
from longctx.data.questions import read_questions
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.evals import passes, retrieval
from longctx.evals.endpoint import Endpoint
from longctx.evals.questions import QuestionSuite, ask_all
from longctx.evals.server import Server
from longctx.examples.needles import Prompter
from longctx.model.decode import Decoder, Report
from longctx.runner import session
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.figures import between, score
from longctx.store.outcome import resolve_checkpoint

_NEEDS_LOGITS = ("perplexity", "context", "drift", "far-loss", "far_loss", "ruler")


def _described(server: Server, named: str | Path | None) -> Checkpoint:
    if named is not None:
        return Checkpoint.open(resolve_checkpoint(named))
    try:
        return Checkpoint.open(server.model)  # vLLM names a model by its folder or hub id
    except LongctxError as error:
        raise LongctxError(
            f"Prompts of an exact length need the tokenizer of {server.model}. Name its checkpoint with --tokenizer, "
            "or with --ckpt to score that too."
        ) from error


def evaluate_endpoint(
    endpoint: str,
    suite: str | Path = "passkey",
    *,
    ckpt: str | Path | None = None,
    tokenizer: str | Path | None = None,
    served_model: str | None = None,
    lengths: Lengths = (),
    trials: int | None = None,
    seed: int = 0,
    min_accuracy: float | None = None,
    data: Data = None,
    chat: bool | None = None,
    questions: str | Path | None = None,
    depths: Sequence[float] | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Run `recall`, `questions` or a retrieval suite against a server. With `ckpt`, the local model is asked too.

    It fails if the server truncates or fails on a prompt, or scores below `min_accuracy`, which only a suite sets.
    """
    if suite in _NEEDS_LOGITS:
        raise LongctxError(f"eval {suite} needs the model itself. --endpoint runs recall, questions and the suites.")
    if chat and suite == "recall":
        raise LongctxError("--chat does not apply to eval recall.")
    if (suite == "questions") != (questions is not None):
        raise LongctxError("eval questions needs a file of questions, and no other evaluation takes one.")
    wording, exact = None if suite in ("recall", "questions") else load_suite(str(suite)), exact_lengths(lengths)
    asked, placing = questions and read_questions(questions), question_settings(questions, depths, chat)
    tables.validate(GateSettings, {"trials": trials, "min_accuracy": min_accuracy}, "eval")
    tables.validate(Recipe, {"seed": seed}, "eval")
    server = Server(endpoint, served_model)
    checkpoint = _described(server, ckpt or tokenizer)
    manifest, exact = checkpoint.manifest, exact or [checkpoint.manifest.window]
    recipe = settings_for(data, overrides, {} if data else {"data": manifest.data})
    remote = Endpoint(server, checkpoint.tokenizer)
    needs_text = data is not None or wording is None
    text = Splits(recipe.data, checkpoint.tokenizer).for_evaluation_of(manifest.data)[0] if needs_text else None
    suites = [QuestionSuite(asked, checkpoint.tokenizer, placing, length) for length in exact] if asked else []

    def examine(generate: Any, label: str) -> list[dict[str, Any]]:
        console.say(f"Asking {label} at {' and '.join(f'{length:,}' for length in exact)} tokens")
        if wording:
            done: list[dict[str, Any]] = []
            evaluator = retrieval.Evaluator(Prompter(checkpoint.tokenizer, wording, bool(chat)), seed, text)
            evaluator.run_all(generate, retrieval.plan_trials(wording, exact, trials), done)
            return done
        assert text is not None

        def ask(each: QuestionSuite, number: int, depth: float | None, report: Report) -> list[dict[str, Any]]:
            generate.report = report
            return each.ask(generate, number, depth, text, seed, each.length)

        def recall(length: int, index: int, report: Report) -> list[dict[str, Any]]:
            generate.report = report
            facts = passes.fact_count(checkpoint.tokenizer, RecallSettings().facts, manifest.base_window)
            document = passes.recall_document(checkpoint.tokenizer, text, length, seed, index, facts)
            ids = torch.from_numpy(document.ids)
            found = passes.ask(generate, checkpoint.tokenizer, ids, document.questions, length)
            return [trial | {"length": length, "text": index} for trial in found]

        if suites:
            placed = [(each, *at) for each in suites for at in each.placements(placing.depths, manifest.base_window)]
            documents = [functools.partial(ask, *each) for each in placed]
        else:
            texts = range(trials or RecallSettings().texts)
            documents = [functools.partial(recall, length, index) for length in exact for index in texts]
        return [trial | {"control": False} for trial in ask_all(str(suite), documents)]

    def tally(done: list[dict[str, Any]]) -> list[dict[str, Any]]:
        by_length = {n: [t for t in done if t["length"] == n and not t["control"]] for n in exact}
        return [retrieval.tally_row(length, found) for length, found in by_length.items() if found]

    console.say("A server reports no progress while it reads, so each document's first reply can take long.")
    done, local = remote.answered(examine(remote, f"{server.model} at {server.root}")), []
    if ckpt is not None:
        session.prepare_process(recipe)
        local = examine(Decoder(checkpoint.load(recipe.runtime)), checkpoint.source)
    rows = {"server": tally(done), **({"local": tally(local)} if local else {})}
    figures = [
        {"label": f"{where} at {row['length']:,}", "text": score(row), "interval": between(row["interval"], ".0%")}
        for length in exact
        for where, found in rows.items()
        for row in found
        if row["length"] == length
    ]
    threshold = min_accuracy if min_accuracy is not None else wording.min_accuracy if wording else 0
    control = {"correct": sum(trial["correct"] for trial in done if trial["control"])}
    failures = remote.failures + retrieval.failures(rows["server"], control, threshold)
    return {
        "endpoint": server.root,
        "served_model": server.model,
        "suite": wording.name if wording else suite,
        "seed": seed,
        "results": rows["server"],
        "local": rows.get("local"),
        "truncated": len(remote.cut),
        "unanswered": len(remote.faults) - len(done),
        "figures": figures,
        "notes": [*remote.notes, *(note for each in suites for note in each.notes)],
        "failures": failures,
        "passed": not failures,
        "trials": done,
    }
