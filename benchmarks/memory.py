"""Peak memory and time beside stock transformers, their growth with length, and how close `plan` comes.

python benchmarks/memory.py [--only stock growth plan] [--config LARGE_MODEL/config.json]

Each figure is the peak resident memory of a fresh process on the CPU, in fp32. A training step has
AdamW's state already in place, as every step but the first does.
"""

import argparse
import functools
import json
import sys
import time

import psutil
import torch
from common import hardware, in_fresh_process, print_table, random_rows

import longctx
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.model.language import LanguageModel
from longctx.plan.memory import Hardware, MemoryModel
from longctx.runtime import devices
from longctx.runtime.devices import GIB
from longctx.train.parameters import new_optimizer

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM-135M"


def measure_here(name: str, engine: str, work: str, length: int) -> dict[str, float]:
    stock, training = longctx.Checkpoint.open(name).weights(torch.float32), work == "train"
    model = (LanguageModel(stock) if engine == "longctx" else stock).train(training)
    if engine == "stock":
        stock.gradient_checkpointing_enable()
    optimizer, loaded = new_optimizer(model, TrainSettings()), psutil.Process().memory_info().rss
    for tokens in (16, length):
        batch, started = random_rows(1, tokens, stock.config.vocab_size), time.perf_counter()
        with torch.set_grad_enabled(training):
            loss = (
                model(batch).loss / (tokens - 1)
                if engine == "longctx"
                else model(batch.ids, labels=batch.ids, use_cache=False).loss
            )
        if training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    peak = devices.peak_memory()
    return {
        "peak": peak / GIB,
        "above": (peak - loaded) / GIB,
        "seconds": time.perf_counter() - started,
        "loss": loss.item(),
    }


@functools.cache
def measure(name: str, engine: str, work: str, length: int) -> dict[str, float]:
    result = in_fresh_process("--child", name, engine, work, length)
    print(name, engine, work, length, result, file=sys.stderr)
    return result


def against_stock() -> None:
    rows = []
    for work in ("train", "evaluate"):
        ours, stock = (measure(PYTHIA, engine, work, 16_384) for engine in ("longctx", "stock"))
        rows.append(
            [
                work,
                *(
                    f"{ours[k]:.{n}f} / {stock[k]:.{n}f} = {ours[k] / stock[k]:.2f}"
                    for k, n in (("peak", 2), ("seconds", 0))
                ),
            ]
        )
    print_table(["pythia-70m at 16,384", "Peak GiB, longctx / stock", "Seconds"], rows)


def growth() -> None:
    rows = []
    for work in ("train", "evaluate"):
        short, long = (measure(PYTHIA, "longctx", work, length)["above"] for length in (3_200, 32_000))
        rows.append((work, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"))
    print_table(["GiB above the loaded model", "At 3,200", "At 32,000", "Growth"], rows)


def plan() -> None:
    rows, runtime = [], RuntimeSettings()
    for name, work, length in (
        (PYTHIA, "train", 3_200),
        (PYTHIA, "train", 16_384),
        (SMOL, "train", 2_048),
        (PYTHIA, "evaluate", 16_384),
    ):
        memory = MemoryModel.of(longctx.Checkpoint.open(name).config, runtime, Hardware.here(runtime))
        phase = (
            memory.training(TrainSettings(batch_rows=1), length, None) if work == "train" else memory.scoring(length)
        )
        planned, measured = phase.peak / GIB, measure(name, "longctx", work, length)["peak"]
        rows.append(
            (
                f"{name.split('/')[1]}, {work} at {length:,}",
                f"{planned:.2f}",
                f"{measured:.2f}",
                f"{planned / measured - 1:+.0%}",
            )
        )
    print_table(["Case", "Planned GiB", "Measured", "Error"], rows)


if __name__ == "__main__":
    parts = {"stock": against_stock, "growth": growth, "plan": plan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--config", help="also plan full fine-tuning of this model at 256,000 for 24 and 80 GiB")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure_here(*args.child[:3], int(args.child[3]))))
        sys.exit()
    print(hardware())
    for part in args.only:
        parts[part]()
    for memory in (24, 80) if args.config else ():
        print(
            longctx.plan_run(
                model=args.config, target=256_000, gpu_memory=memory, overrides=["extend.train.window=full"]
            ).describe()
        )
