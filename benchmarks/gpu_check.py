"""What a user will run, on a GPU and against the plan. It needs no network.

python benchmarks/gpu_check.py [--out gpu-check.json] [--only PART ...]

tests   the tests marked `gpu`
jobs    the toy ladder, then a whole `distil` job on the toy's base
distil  steps on Llama 3.1 8B's shape, with random weights
gate    a whole passkey gate on that shape at 256k
stock   a next-token step on that shape, against stock transformers

Each part is a process of its own, so one that fails hides no other. Without a GPU the shape is tiny, so that this stays
working. It exits with 1 if any part fails.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from common import hardware, in_fresh_process, llama, random_rows
from transformers import AutoModelForCausalLM

import longctx
from longctx import files
from longctx.config.stage import Stage
from longctx.data.readers import Document
from longctx.data.splits import Splits
from longctx.data.tokenizer import train_tokenizer
from longctx.errors import GateFailed
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.phases import distilling, gating
from longctx.phases.context import StageContext
from longctx.plan.memory import Hardware, MemoryModel
from longctx.rope.baselines import smooth_ramp
from longctx.runtime import devices

ROOT, GPU = Path(__file__).parents[1], devices.on_gpu()
CONFIG = (
    llama(4096, 14336, 32, 32, 128_256, num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=5e5)
    if GPU
    else llama(64, 128, 2, 4, 512, num_key_value_heads=2, max_position_embeddings=512)
)
TARGET, SHORTEST = (256_000, 4096) if GPU else (1024, 512)
SECONDS_FOR_STOCK = 90


def run_tests() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        report, tests = Path(folder) / "report.xml", [ROOT / "tests" / f"test_{name}.py" for name in ("gpu", "distil")]
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}", *tests]
        failed = subprocess.run(command, stdout=sys.stderr, check=False).returncode
        cases = ElementTree.parse(report).iter("testcase")
        found = {case.attrib["name"]: next((part.tag for part in case), "passed") for case in cases}
    return found | ({"error": "a test failed"} if failed else {})


def build() -> Any:
    torch.manual_seed(0)
    with devices.device():
        model = AutoModelForCausalLM.from_config(
            type(CONFIG).from_dict(CONFIG.to_dict()), dtype=torch.bfloat16 if GPU else None
        )
    return model.requires_grad_(False)


def timed(work: Callable[[], object]) -> dict[str, float]:
    """On a CPU the peak is that of the whole process so far."""
    devices.release_memory()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    work()
    if GPU:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_reserved() if GPU else devices.peak_memory()
    return {"seconds": time.perf_counter() - started, "peak_gib": peak / devices.GIB}


def whole_jobs() -> dict[str, Any]:
    """The ladder must pass its gates. A toy is no fit teacher, so the `distil` job need only reach its last verdict."""
    with tempfile.TemporaryDirectory() as folder:
        ladder, job = Path(folder) / "ladder", Path(folder) / "distil"
        found = {"ladder": timed(lambda: longctx.run("smoke", run_dir=ladder))}
        steps = {"extend.train.steps": 20, "recover.train.steps": 10, "data.source": "builtin"}
        asked: dict[str, Any] = {"model": ladder / "pretrain" / "checkpoint", "target": 512, "overrides": steps}

        def distil() -> None:
            with suppress(GateFailed):
                longctx.run("distil", **asked, run_dir=job, accept_failed_gate=["extend-512"])
            assert (job / "recover" / "verdict.json").exists()

        found["ladder"]["planned_gib"] = longctx.plan_run("smoke").peak_gib
        return found | {"distil": timed(distil) | {"planned_gib": longctx.plan_run("distil", **asked).peak_gib}}


def large_stage() -> tuple[StageContext, MemoryModel]:
    tokens = {"data.source": "builtin", "data.train_tokens": 99_000, "data.eval_tokens": 9000}
    recipe = longctx.load_recipe("distil", tokens)
    tokenizer = train_tokenizer([Document("this file", [Path(__file__).read_text()])], 512)
    ctx = StageContext(Stage("extend", TARGET), Path(), recipe, Splits(recipe.data, tokenizer))
    return ctx, MemoryModel.of(CONFIG, recipe.runtime, Hardware.here(recipe.runtime))


def distil_steps() -> dict[str, Any]:
    ctx, memory = large_stage()
    model, window = LanguageModel(build(), ctx.recipe.runtime), CONFIG.max_position_embeddings
    data = distilling.data_for(ctx, window, TARGET)
    objective = distilling.objective_for(model, smooth_ramp(model.rotary.geometry, TARGET), data, data)
    optimizer, accelerator = objective.optimizer(), devices.new_accelerator(ctx.recipe.runtime)

    def steps(numbers: range) -> None:
        for number in numbers:
            objective.gradient(accelerator, None, number)
            optimizer.step()
            optimizer.zero_grad()

    planned = {"planned_gib": memory.training(ctx.settings.train, window, TARGET).peak / devices.GIB}
    parts = {"recording and five steps": range(5), "five more steps": range(5, 10)}
    return {name: timed(functools.partial(steps, numbers)) | planned for name, numbers in parts.items()}


def whole_gate() -> dict[str, Any]:
    """The gate of `extend`. Random weights find no key, so only its cost is recorded."""
    ctx, memory = large_stage()
    model = LanguageModel(build(), ctx.recipe.runtime)
    model.install(smooth_ramp(model.rotary.geometry, TARGET))
    (evaluator, trials), done = gating.suite_trials(ctx, ctx.settings.gate, TARGET), list[dict[str, Any]]()
    found = timed(lambda: evaluator.run_all(Decoder(model), trials, done))
    return found | {"trials": len(done), "planned_gib": memory.gate(TARGET).peak / devices.GIB}


def against_stock() -> dict[str, Any]:
    """A next-token step on the queries and keys, with checkpointing, at the longest length that stock fits."""
    model, length, found = build().train(), SHORTEST, dict[str, Any]()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name or "k_proj" in name)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def stock(length: int) -> None:
        ids = random_rows(1, length, CONFIG.vocab_size).ids.to(devices.device())
        model(ids, labels=ids, use_cache=False).loss.backward()

    stock(SHORTEST)
    deadline = time.monotonic() + SECONDS_FOR_STOCK
    try:
        while length <= TARGET and time.monotonic() + 4 * found.get("stock", {}).get("seconds", 0) < deadline:
            found, length = {"length": length, "stock": timed(functools.partial(stock, length))}, 2 * length
    except torch.OutOfMemoryError:
        found["stock_runs_out_of_memory_at"] = length
    model.gradient_checkpointing_disable()
    ours = LanguageModel(model, longctx.Recipe(runtime={"checkpointing": True}).runtime).train()
    found["longctx"] = timed(lambda: ours(random_rows(1, found["length"], CONFIG.vocab_size)).loss.backward())
    return found


PARTS = {"tests": run_tests, "jobs": whole_jobs, "distil": distil_steps, "gate": whole_gate, "stock": against_stock}


def apart(name: str) -> dict[str, Any]:
    try:
        return in_fresh_process("--part", name)
    except subprocess.CalledProcessError as error:
        return {"error": f"it exited with {error.returncode}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args, started = parser.parse_args(), time.monotonic()
    if args.part:
        print(json.dumps(PARTS[args.part]()))
        sys.exit()
    record: dict[str, Any] = {"hardware": hardware(), "gpu": GPU, "target": TARGET}
    for name in args.only:
        record |= {name: apart(name), "seconds": time.monotonic() - started}
        files.write_record(args.out, record)  # after each part, so that a time limit loses only the last
    print(args.out.read_text())
    sys.exit(any("error" in record[name] for name in args.only))
