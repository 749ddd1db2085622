"""What each precision does to a real model's prefill: its speed, and its losses on the end of a test text.

    python benchmarks/rounding.py BOOKS --ckpt runs/256k --length 16384 --precisions fp32 int16 int8

The first precision is the baseline.
"""

import argparse
import time

import numpy as np
import torch
from common import hardware, print_table

from longctx.api.opening import open_model
from longctx.config import recipes
from longctx.data.splits import Splits
from longctx.model.decode import Decoder
from longctx.runtime import devices

SCORED = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--length", default="16384")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int16", "int8"])
    given = parser.parse_args()
    recipe, checkpoint = open_model(given.ckpt, given.data, ["runtime.keep_freed_memory=true"])
    length, text = recipes.length(given.length, "--length"), Splits(recipe.data, checkpoint.tokenizer).test
    ids, found = torch.from_numpy(text.ids(np.arange(length))), {}
    print(f"{hardware()}; {checkpoint.source} at {length:,}")
    for name in given.precisions:
        runtime = recipe.runtime.model_validate(recipe.runtime.model_dump() | {"precision": name})
        model = checkpoint.load(runtime)
        Decoder(model)(ids[:1100], 1)  # compiles the kernel
        started = time.perf_counter()
        losses = Decoder(model).read(ids, min(SCORED, length // 2), length)
        found[devices.chosen_precision(runtime)] = time.perf_counter() - started, losses
    usual, exact = next(iter(found.values()))
    rows = [
        [name, f"{seconds:.0f}", f"{usual / seconds:.2f}", f"{losses.mean().exp():.4f}"]
        + [f"{summary((losses - exact).abs()):.4f}" for summary in (torch.mean, torch.max)]
        for name, (seconds, losses) in found.items()
    ]
    print_table(["Precision", "Seconds", "Speed", "Perplexity", "A token's change in loss: mean", "most"], rows)


if __name__ == "__main__":
    main()
