"""A random Llama of 1.05B parameters through the whole `distil` job and export: memory and disk against the plan.

python benchmarks/large.py BOOKS [--target 4096]

Each command is a process of its own, and its figure is its peak resident memory. The gates are as small as they can
be, and may fail.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import hardware, llama, print_table
from transformers import AutoModelForCausalLM

import longctx
from longctx import files
from longctx.data.readers import Document
from longctx.data.tokenizer import train_tokenizer
from longctx.runtime.devices import GIB

CONFIG = llama(2048, 5632, 12, 32, 128_256, num_key_value_heads=4, max_position_embeddings=512)
CHANGES = [
    "data.train_tokens=100k", "data.eval_tokens=100k", "extend.search.space=YaRN", "extend.search.skip_tokens=128",
    "recover.gate.recall.enabled=false", "recover.gate.far_loss.enabled=false", "recover.gate.drift.windows=1",
    "recover.gate.drift.length=64",
    *(f"{stage}.gate.trials=1" for stage in ("pretrain", "extend", "recover")),
    *(
        f"{stage}.train.{change}"
        for stage in ("extend", "recover")
        for change in ("steps=2", "skip_tokens=128", "validation_rows=1", "distil.sample_rows=0", "distil.drills=3")
    ),
]  # fmt: skip


def measured(*arguments: object) -> tuple[float, float]:
    """Peak GiB, of the command or of any process that it starts, and minutes."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(f"{arguments[:3]} failed")
    return usage.ru_maxrss * 1024 / GIB, (time.monotonic() - started) / 60


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("--target", type=int, default=4096)
    parser.add_argument("--make", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.make:
        AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(args.make)
        book = next(args.books.rglob("train/*.txt")).read_text("utf-8")
        train_tokenizer([Document("book", [book])], 8000).save_pretrained(args.make)
        sys.exit()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        base, run = Path(scratch) / "base", Path(scratch) / "run"
        measured(__file__, args.books, "--make", base)
        plan, weights = (
            longctx.plan_run("distil", model=base, target=args.target, overrides=CHANGES),
            files.size(base) / GIB,
        )
        flags = ["--model", base, "--target", args.target, "--data", args.books, *(f"--set={each}" for each in CHANGES)]
        peak, minutes = measured(
            "-m", "longctx", "run", *flags, "--run-dir", run, "--accept-failed-gate", f"extend-{args.target}"
        )
        exporting, _ = measured(
            "-m", "longctx", "export", "--ckpt", run / "recover", "--dtype", "bfloat16", "--out", run.with_name("hf")
        )
        print(json.dumps({"bf16_weights_gib": weights, "run_peak_gib": peak, "export_peak_gib": exporting}))
        pairs = {
            "Peak GiB of the run": (plan.peak_gib, peak),
            "Peak GiB of the export": (plan.export_host_gib, exporting),
            "Disk GiB": (plan.disk_gib, files.size(run) / GIB),
        }
    pairs["Minutes of the run"] = plan.minutes, minutes
    rows = [
        (name, f"{planned:.2f}", f"{found:.2f}", f"{planned / found - 1:+.0%}")
        for name, (planned, found) in pairs.items()
    ]
    print_table(["", "Planned", "Measured", "Error"], rows)
    print(f"\nThe peak is {max(peak, exporting) / weights:.2f} times the bf16 weights.")
