"""The same distillation from different factors, for the same total time.

    python benchmarks/factors.py BOOKS --model HuggingFaceTB/SmolLM-135M --target 32768 --out runs/factors

Each arm trains extend and recover, and takes the measurements of recover's gate, but for passkey and gain on text.
`ramp`, the default, sets the time: an arm with a shorter search gets more steps of extend, and one with a longer fewer.
Finished parts are kept in --out, so arms may be run in processes of their own once `ramp` has trained extend.
"""

import argparse
import functools
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from common import hardware, print_table

from longctx import files
from longctx.config import recipes
from longctx.config.stage import PRETRAIN, Stage
from longctx.data.splits import Splits
from longctx.evals import context, drift, far_loss, recall
from longctx.evals.model import EvalContext, EvalModel
from longctx.model.spec import geometry_of
from longctx.phases import distilling
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.rope import baselines
from longctx.rope.factors import RopeFactors
from longctx.stages import extend
from longctx.store.checkpoint import Checkpoint
from longctx.store.result_cache import ResultCache

ARMS = {
    "ramp": {},
    "late-ramp": {},
    "YaRN": {"extend.search.space": "YaRN"},
    "searched": {"extend.search.adaptation_steps": 12},
}


def late_ramp(base: Checkpoint, target: int) -> RopeFactors:
    """Release 71a20cf's shape: from the pair that turns three times in the window, up to the target's ratio."""
    geometry = geometry_of(base.config)
    excess = baselines.smooth_ramp(geometry, target).factors[-1] * geometry.window / target
    return baselines.smooth_ramp(geometry, target, 3, 1 / excess)


class Arm:
    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self.name, self.given, self.path = name, given, given.out / f"{name}.json"
        self.record: dict[str, Any] = files.read_record(self.path, "Remove it.") if self.path.exists() else {}

    def keep(self, **found: Any) -> None:
        self.record |= found
        files.write_record(self.path, self.record)

    def context(self, stage: Stage, steps: int = 1) -> StageContext:
        keys = {"data.source": self.given.data, "extend.train.steps": steps, "recover.train.steps": steps}
        keys |= {"extend.train.validate_every": steps, **ARMS[self.name]}
        typed = recipes.apply_overrides(recipes.apply_overrides({}, keys), self.given.set)
        recipe = recipes.load_recipe("distil", typed)
        folder = self.given.out / (stage.name if stage == PRETRAIN else f"{self.name}-{stage.kind}")
        return StageContext(stage, folder, recipe, Splits(recipe.data, Checkpoint.open(self.given.model).tokenizer))

    def base(self) -> Checkpoint:
        if not (ctx := self.context(PRETRAIN)).has_checkpoint:
            base = Base.adopt(ctx.recipe, self.given.model)
            ctx.save(Trained(base.weights("auto")), ctx.manifest(base.adopted, window=base.window))
        return ctx.checkpoint

    def trained(self, stage: Stage, parent: Checkpoint, factors: RopeFactors, steps: int) -> Checkpoint:
        if not (ctx := self.context(stage, steps)).has_checkpoint:
            started, target = time.process_time(), self.given.target
            trained = distilling.train(ctx, parent, factors, target)
            ctx.save(trained, ctx.manifest(parent, window=target, factors=factors))
            self.keep(**{stage.kind: {"steps": steps, "seconds": time.process_time() - started}})
        return ctx.checkpoint

    def extension_steps(self) -> int:
        if self.name == "ramp":
            return self.given.steps
        if "extend" not in (usual := Arm("ramp", self.given)).record:
            usual.extended()
        saved, timed = usual.record["search"] - self.record["search"], usual.record["extend"]
        return max(1, timed["steps"] + round(saved * timed["steps"] / timed["seconds"]))

    def extended(self) -> Checkpoint:
        stage, base = Stage.extension(self.given.target), self.base()
        ctx = self.context(stage)
        # All arms share the tokenized text and the base's samples, so none is charged for them.
        extend.texts(ctx)
        distilling.own_samples(ctx, base.load(ctx.recipe.runtime))
        started = time.process_time()
        factors = late_ramp(base, stage.target) if self.name == "late-ramp" else extend.find_factors(ctx, base)
        self.keep(search=self.record.get("search", time.process_time() - started))
        return self.trained(stage, base, factors, self.extension_steps())

    def train(self) -> Checkpoint:
        extended = self.extended()
        return self.trained(Stage("recover"), extended, extended.manifest.factors, self.given.steps)

    def run(self) -> None:
        ctx = self.context(Stage("recover"))
        model = EvalModel(self.name, self.train(), ctx.recipe.runtime)
        base = EvalModel("base", ctx.base, model.runtime)
        shared = EvalContext(base, ctx.splits.test, ctx.recipe.seed, ResultCache(self.given.out))
        gain = functools.partial(context.measure, kinds=["code"])
        for measure in (drift.measure, recall.measure, far_loss.measure, gain):
            result = measure(model, shared, ctx.settings.gate, self.given.target)
            self.keep(measurements=self.record.get("measurements", {}) | {result.name: asdict(result)})

    def column(self) -> dict[str, str]:
        stages = [self.record[kind] for kind in ("extend", "recover")]
        seconds = self.record["search"] + sum(each["seconds"] for each in stages)
        cells = {"Steps": " and ".join(str(each["steps"]) for each in stages), "CPU minutes": f"{seconds / 60:.0f}"}
        for figure in (figure for result in self.record["measurements"].values() for figure in result["figures"]):
            text = f"**{figure['text']}**" if figure["passed"] is False else figure["text"]
            cells[figure["label"].strip()] = f"{text} ({figure['interval']})" if figure["interval"] else text
        return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--target", type=lambda text: recipes.length(text, "--target"), required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200, help="of each of ramp's stages")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--set", action="append", default=[], help="recipe keys, for every arm")
    given = parser.parse_args()
    for name in given.arms:
        Arm(name, given).run()
    columns = [Arm(name, given).column() for name in given.arms]
    print(f"{hardware()}; {given.model} at {given.target:,}. Bold figures fail recover's gate.")
    print_table(["", *given.arms], [[label, *(each[label] for each in columns)] for label in columns[0]])


if __name__ == "__main__":
    main()
