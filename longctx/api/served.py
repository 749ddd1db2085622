"""`longctx eval SUITE --endpoint URL`: the deployed model, beside the local one if that is named."""

from pathlib import Path
from typing import Any

from longctx.api.opening import Lengths, exact_lengths, settings_for
from longctx.config import tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings, RecallSettings
from longctx.config.suites import load_suite
from longctx.data.needles import Prompter
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.evals import reading, retrieval
from longctx.evals.endpoint import Endpoint, Server
from longctx.evals.result import between
from longctx.model.decode import Decoder
from longctx.runner import session
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import resolve_checkpoint

_NEEDS_LOGITS = ("perplexity", "drift", "far-loss", "far_loss", "ruler")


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


def _score(row: dict[str, Any]) -> str:
    return f"{row['correct']}/{row['trials']}"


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
    chat: bool = False,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Run `recall` or a retrieval suite against a server. With `ckpt`, the local model gets the same prompts.

    It fails if the server truncates a prompt, or scores below `min_accuracy`, which for recall is unset.
    """
    if suite in _NEEDS_LOGITS:
        raise LongctxError(f"eval {suite} needs the model itself. --endpoint runs recall and the retrieval suites.")
    if chat and suite == "recall":
        raise LongctxError("--chat does not apply to eval recall.")
    wording, exact = None if suite == "recall" else load_suite(str(suite)), exact_lengths(lengths)
    tables.validate(GateSettings, {"trials": trials, "min_accuracy": min_accuracy}, "eval")
    tables.validate(Recipe, {"seed": seed}, "eval")
    server = Server(endpoint, served_model)
    checkpoint = _described(server, ckpt or tokenizer)
    manifest, exact = checkpoint.manifest, exact or [checkpoint.manifest.window]
    recipe = settings_for(data, overrides, {} if data else {"data": manifest.data})
    remote = Endpoint(server, checkpoint.tokenizer)
    needs_text = data is not None or wording is None
    text = Splits(recipe.data, checkpoint.tokenizer).for_evaluation_of(manifest.data)[0] if needs_text else None

    def examine(generate: Any, label: str) -> list[dict[str, Any]]:
        console.say(f"Asking {label} at {' and '.join(f'{length:,}' for length in exact)} tokens")
        done: list[dict[str, Any]] = []
        if wording:
            evaluator = retrieval.Evaluator(Prompter(checkpoint.tokenizer, wording, chat), seed, text)
            evaluator.run_all(generate, retrieval.plan_trials(wording, exact, trials), done)
            return done
        assert text is not None
        for length in exact:
            for index in range(trials or RecallSettings().texts):
                paper = reading.set_paper(checkpoint.tokenizer, text, length, seed, index)
                found = reading.ask(generate, checkpoint.tokenizer, paper.document, paper, length)
                done += [trial | {"length": length, "text": index, "control": False} for trial in found]
        return done

    def tally(done: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [retrieval.tally_row(n, [t for t in done if t["length"] == n and not t["control"]]) for n in exact]

    done, local = examine(remote, f"{server.model} at {server.root}"), []
    if ckpt is not None:
        session.prepare_process(recipe)
        local = examine(Decoder(checkpoint.load(recipe.runtime)), checkpoint.source)
    rows = {"server": tally(done), **({"local": tally(local)} if local else {})}
    figures = [
        {"label": f"{where} at {row['length']:,}", "text": _score(row), "interval": between(row["interval"], ".0%")}
        for pair in zip(*rows.values(), strict=True)
        for where, row in zip(rows, pair, strict=True)
    ]
    threshold = min_accuracy if min_accuracy is not None else wording.min_accuracy if wording else 0
    control = {"correct": sum(trial["correct"] for trial in done if trial["control"])}
    failures = remote.failures + retrieval.failures(rows["server"], control, threshold)
    return {
        "endpoint": server.root,
        "served_model": server.model,
        "suite": wording.name if wording else "recall",
        "seed": seed,
        "results": rows["server"],
        "local": rows.get("local"),
        "truncated": len(remote.cut),
        "figures": figures,
        "notes": remote.notes,
        "failures": failures,
        "passed": not failures,
        "trials": done,
    }
