"""`longctx eval ruler`: an outside judge. Nothing in longctx is tuned on it."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longctx.api.opening import Lengths, exact_lengths, open_model
from longctx.config import tables
from longctx.config.recipes import Overrides
from longctx.config.schema import Recipe
from longctx.data.prompt_tokens import encode_prompt
from longctx.data.stops import stop_tokens
from longctx.errors import LongctxError
from longctx.evals import harness, intervals
from longctx.evals.model import EvalModel
from longctx.model.decode import Decoder
from longctx.phases.base import check_extension
from longctx.plan import estimate
from longctx.runtime import console, processes
from longctx.store.figures import Figure, between
from longctx.store.result_cache import ResultCache


def _trials(model: EvalModel, tasks: Sequence[str], length: int, seed: int, count: int) -> list[dict[str, Any]]:
    tokenizer, decoder = model.checkpoint.tokenizer, Decoder(model.load())
    stops = stop_tokens(tokenizer)
    asked = [
        {"task": task, **request}
        for task in tasks
        for request in processes.on_main(functools.partial(harness.requests, tokenizer, task, length, seed, count))
    ]
    with console.progress(f"RULER at {length:,}", len(asked)) as advance:

        def run(index: int) -> dict[str, Any]:
            request = asked[index]
            ids = encode_prompt(tokenizer, request["prompt"])
            answer = tokenizer.decode(decoder(torch.from_numpy(ids), request["room"], stops))
            score = harness.score(answer, request["expected"])
            advance(index + 1, f"{request['task']}: {score:.2f}")
            about = {"task": request["task"], "length": length, "prompt_tokens": len(ids)}
            return about | {"expected": request["expected"], "answer": answer, "score": score}

        return ResultCache().each("ruler", range(len(asked)), run)


def _row(task: str, length: int, trials: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [each["score"] for each in trials]
    if set(scores) <= {0, 1}:
        bounds: list[float] | None = intervals.proportion_interval(int(sum(scores)), len(scores))
    else:
        bounds = intervals.mean_interval(scores)
    interval = bounds and np.clip(bounds, 0, 1).tolist()
    return {
        "task": task,
        "length": length,
        "prompt_tokens": round(np.mean([each["prompt_tokens"] for each in trials])),
        "trials": len(scores),
        "score": float(np.mean(scores)),
        "interval": interval,
    }


def _label(row: dict[str, Any]) -> str:
    """The harness may fall far short of the length, as `cwe` does when it runs out of words."""
    return f"{row['task']} at {row['length']:,} (prompts of {row['prompt_tokens']:,})"


def evaluate_ruler(
    ckpt: str | Path,
    *,
    lengths: Lengths = (),
    tasks: Sequence[str] = harness.OFFLINE_TASKS,
    trials: int = 20,
    seed: int = 0,
    yarn: bool = False,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Score the first `trials` prompts of each task, by default at the model's window. It is no gate."""
    tasks = list(dict.fromkeys(task.strip() for task in tasks))
    if not tasks or not set(tasks) <= set(harness.TASKS):
        raise LongctxError(f"--tasks takes some of: {', '.join(harness.TASKS)}.")
    if not 1 <= trials <= harness.MOST_TRIALS:
        raise LongctxError(f"--trials must be from 1 to {harness.MOST_TRIALS} for RULER, not {trials}.")
    tables.validate(Recipe, {"seed": seed}, "eval")
    exact, version = exact_lengths(lengths), harness.version()
    recipe, checkpoint = open_model(ckpt, None, overrides)
    if yarn and (checkpoint.manifest.factors or not exact):
        raise LongctxError("--yarn takes an unextended model, and the --lengths to stretch it to.")
    model, exact = EvalModel("model", checkpoint, recipe.runtime), exact or [checkpoint.manifest.window]
    estimate.check_evaluation(
        checkpoint.config,
        recipe.runtime,
        exact[-1],
        lambda costs: sum(costs.prompts(trials * len(tasks), length) for length in exact),
    )
    if yarn:
        check_extension(checkpoint.config, model.window, exact[0])
    done, rows = [], []
    for length in exact:
        found = _trials(model.under_yarn(length) if yarn else model, tasks, length, seed, trials)
        rows += [_row(task, length, [each for each in found if each["task"] == task]) for task in tasks]
        rows.append(_row("mean", length, found))
        done += found
    figures = [Figure(_label(row), f"{row['score']:.0%}", between(row["interval"], ".0%")) for row in rows]
    about = {"checkpoint": checkpoint.source, "suite": "ruler", "suite_version": version, "seed": seed, "yarn": yarn}
    notes = [f"The first {trials} of each task's 500 prompts, from lm-evaluation-harness {version}."]
    return about | {"results": rows, "figures": list(map(asdict, figures)), "notes": notes, "trials": done}
