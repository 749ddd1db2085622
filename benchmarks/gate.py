"""How often spliced and whole trials agree, and what a gate costs in prefills.

    python benchmarks/gate.py --ckpt runs/smol --length 32768 --trials 100 --data BOOKS

Choose a length at which the model fails some trials. With --data, the measurements of distil's last gate are timed too:
each in haystacks of its own, and then all in one mixed haystack, if the length has room for it.
"""

import argparse
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from common import hardware, print_table, random_rows

from longctx.api.measure import base_of
from longctx.api.opening import open_model
from longctx.config import recipes
from longctx.config.sections.gate import GateSettings
from longctx.config.suites import load_suite
from longctx.data.splits import Splits
from longctx.evals import mixed
from longctx.evals.measurements import MEASUREMENTS
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.retrieval import Evaluator, plan_trials
from longctx.evals.splicing import SplicingEvaluator
from longctx.examples.needles import Prompter
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.store.result_cache import ResultCache


@dataclass(frozen=True)
class Loaded(EvalModel):
    """It is loaded once, so that the times are those of the work."""

    @functools.cached_property
    def model(self) -> LanguageModel:
        return super().load()

    def load(self) -> LanguageModel:
        return self.model


def seconds(work: Callable[[], Any]) -> float:
    """All the work here ends by reading its result, which waits for the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def trials_by(evaluator: Evaluator, model: EvalModel, length: int, count: int | None) -> list[dict[str, Any]]:
    done: list[dict[str, Any]] = []
    evaluator.run_all(model.decoder(), plan_trials(evaluator.prompter.suite, [length], count), done)
    return [row for row in done if not row["control"]]


def recover_gate(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int, suite: float) -> dict[str, float]:
    """Seconds for each part, and for both kinds of gate. `suite` is the time of the suite in its own filler."""

    def measuring(name: str, measured: EvalModel, at: int) -> float:
        return seconds(lambda: MEASUREMENTS[name](measured, ctx, gate, at))

    # The cache keeps the base's results, so that the later parts time only the long model.
    base = sum(measuring(name, ctx.base, ctx.base.window) for name in ("context", "recall"))
    times = {"the base in its own window": base} | {
        name: measuring(name, model, length) for name in ("drift", *mixed.MEASURED)
    }
    times["all: a recover gate"] = suite + sum(times.values())
    if not isinstance(mixed.MixedPass.of(model, ctx, gate, length), str):
        times["a mixed haystack"] = shared = seconds(lambda: mixed.measure(model, ctx, gate, length))
        times["all: a mixed recover gate"] = base + times["drift"] + shared
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--length", help="default: the checkpoint's window")
    parser.add_argument("--suite", default="passkey")
    parser.add_argument("--trials", type=int, default=100, help="for the agreement; 0 leaves it out")
    parser.add_argument("--data")
    parser.add_argument("--set", action="append", default=[], help="runtime keys")
    given = parser.parse_args()
    recipe, checkpoint = open_model(given.ckpt, given.data, given.set)
    length = recipes.length(given.length, "--length") if given.length else checkpoint.manifest.window
    model, prompter = (
        Loaded("model", checkpoint, recipe.runtime),
        Prompter(checkpoint.tokenizer, load_suite(given.suite)),
    )
    print(f"{hardware()}; {checkpoint.source} at {length:,}")

    ids = random_rows(1, length - 1, len(checkpoint.tokenizer)).ids[0]
    Decoder(model.load())(ids[: 2 * recipe.runtime.prefill_chunk if length > 16_000 else 512], 1)  # warms the kernels
    times = {"one prefill": seconds(lambda: Decoder(model.load())(ids, 1))}
    suite = seconds(lambda: trials_by(SplicingEvaluator(prompter, 0), model, length, None))
    times[f"{given.suite}: an extend gate"] = suite
    if given.data:
        base = Loaded("base", base_of(checkpoint, None), recipe.runtime)
        ctx = EvalContext(base, Splits(recipe.data, checkpoint.tokenizer).test, 0, ResultCache())
        base.load()
        times |= recover_gate(model, ctx, GateSettings(suite=given.suite), length, suite)
    rows = [(name, f"{each:.1f}", f"{each / times['one prefill']:.2f}") for name, each in times.items()]
    print_table(["", "Seconds", "Prefills"], rows)

    if given.trials:
        spliced, whole = (
            trials_by(kind(prompter, 0), model, length, given.trials) for kind in (SplicingEvaluator, Evaluator)
        )
        pairs = [(ours["correct"], theirs["correct"]) for ours, theirs in zip(spliced, whole, strict=True)]
        counts = [pairs.count(each) for each in ((True, True), (False, False), (True, False), (False, True))]
        headers = ["Trials", "Agree", "Both right", "Both wrong", "Only spliced right", "Only whole right"]
        print_table(headers, [[len(pairs), sum(counts[:2]), *counts]])


if __name__ == "__main__":
    main()
