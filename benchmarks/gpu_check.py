"""The tests marked `gpu`, then Llama 3.1 8B's shape at 256k on random weights. It needs no network.

python benchmarks/gpu_check.py [--out gpu-check.json]

Without a GPU the model is tiny, so that this stays working. It exits with 1 if a test fails.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from common import hardware, llama, random_rows
from transformers import AutoModelForCausalLM

import longctx
from longctx import files
from longctx.config.stage import Stage
from longctx.data.readers import Document
from longctx.data.splits import Splits
from longctx.data.tokenizer import train_tokenizer
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.phases import distilling
from longctx.phases.context import StageContext
from longctx.plan.memory import Hardware, MemoryModel
from longctx.rope.baselines import smooth_ramp
from longctx.runtime import devices

GPU = devices.on_gpu()
CONFIG = (
    llama(4096, 14336, 32, 32, 128_256, num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=5e5)
    if GPU
    else llama(64, 128, 2, 4, 512, num_key_value_heads=2, max_position_embeddings=512)
)
TARGET, SHORTEST = (256_000, 4096) if GPU else (1024, 512)
SECONDS_FOR_STOCK = 90


def run_tests() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report, tests = Path(folder) / "report.xml", Path(__file__).parents[1] / "tests" / "test_gpu.py"
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}", tests], check=False)
        cases = ElementTree.parse(report).iter("testcase")
        return {case.attrib["name"]: next((part.tag for part in case), "passed") for case in cases}


def build() -> Any:
    torch.manual_seed(0)
    with devices.device():
        model = AutoModelForCausalLM.from_config(
            type(CONFIG).from_dict(CONFIG.to_dict()), dtype=torch.bfloat16 if GPU else None
        )
    return model.requires_grad_(False)


def timed(work: Callable[[], object]) -> dict[str, float] | None:
    """None if memory ran out. On a CPU the peak is that of the whole process so far."""
    devices.release_memory()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    try:
        work()
        if GPU:
            torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        return None
    peak = torch.cuda.max_memory_reserved() if GPU else devices.peak_memory()
    return {"seconds": time.perf_counter() - started, "peak_gib": peak / devices.GIB}


def against_the_plan() -> dict[str, Any]:
    recipe = longctx.load_recipe(
        "distil", {"data.source": "builtin", "data.train_tokens": 99_000, "data.eval_tokens": 9000}
    )
    memory, settings = MemoryModel.of(CONFIG, recipe.runtime, Hardware.here(recipe.runtime)), recipe.extend.train
    model = LanguageModel(build(), recipe.runtime)
    window, factors = model.rotary.geometry.window, smooth_ramp(model.rotary.geometry, TARGET)
    tokenizer = train_tokenizer([Document("this file", [Path(__file__).read_text()])], 512)
    ctx = StageContext(Stage("extend", TARGET), Path(), recipe, Splits(recipe.data, tokenizer))
    data = distilling.data_for(ctx, window, TARGET)
    objective = distilling.objective_for(model, factors, data, data)
    optimizer, accelerator = objective.optimizer(), devices.new_accelerator(recipe.runtime)

    def step(objective: Any, optimizer: Any, number: int) -> None:
        objective.gradient(accelerator, None, number)
        optimizer.step()
        optimizer.zero_grad()

    names = ("distil: recording and the first step", "distil: a step")
    found = {name: timed(functools.partial(step, objective, optimizer, at)) for at, name in enumerate(names)}
    planned = dict.fromkeys(names, memory.training(settings, window, TARGET))
    del objective, optimizer
    model.install(factors)
    found["gate: one prompt"] = timed(lambda: Decoder(model)(random_rows(1, TARGET - 8, CONFIG.vocab_size).ids[0], 8))
    planned["gate: one prompt"] = memory.gate(TARGET)
    return {name: (found[name] or {}) | {"planned_gib": planned[name].peak / devices.GIB} for name in found}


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
    while length <= TARGET and time.monotonic() + 4 * found.get("stock", {}).get("seconds", 0) < deadline:
        if not (result := timed(functools.partial(stock, length))):
            found["stock_runs_out_of_memory_at"] = length
            break
        found, length = {"length": length, "stock": result}, 2 * length
    model.gradient_checkpointing_disable()
    ours = LanguageModel(model, longctx.Recipe(runtime={"checkpointing": True}).runtime).train()
    found["longctx"] = timed(lambda: ours(random_rows(1, found["length"], CONFIG.vocab_size)).loss.backward())
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    out, started = parser.parse_args().out, time.monotonic()
    record: dict[str, Any] = {"hardware": hardware(), "gpu": GPU, "target": TARGET}
    for name, part in (("tests", run_tests), ("plan", against_the_plan), ("step", against_stock)):
        record |= {name: part(), "seconds": time.monotonic() - started}
        files.write_record(out, record)  # after each part, so that a time limit loses only the last
    print(out.read_text())
    sys.exit(not record["tests"] or not set(record["tests"].values()) <= {"passed", "skipped"})
