"""fp32 products with SmolLM-135M's frozen matrices on the CPU: oneDNN beside torch's default.

    python benchmarks/products.py

Each cell is oneDNN's speed over the default's: forward, then the gradient to the input.
"""

import argparse
import functools
import time
import timeit
from unittest import mock

import torch
from common import hardware, print_table

from longctx.kernels import products

MATRICES = [(576, 576), (576, 192), (576, 1536), (1536, 576), (576, 49152)]
ROWS = [48, 150, 512, 4096]
MOST_OUTPUTS = 2**25


def speedup(x: torch.Tensor, weight: torch.Tensor) -> float:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    timer, seconds = timeit.Timer(functools.partial(products.linear, x, weight), timer=clock), {False: [], True: []}
    for onednn in (False, True) * 6:
        with mock.patch.object(products, "prefers_onednn", functools.partial(bool, onednn)):
            seconds[onednn].append(timer.timeit(1))
    return min(seconds[False]) / min(seconds[True])


def cell(inputs: int, outputs: int, rows: int) -> str:
    if rows * outputs > MOST_OUTPUTS:  # the loss takes the output head in chunks
        return ""
    weight = torch.randn(outputs, inputs)
    return f"{speedup(torch.randn(rows, inputs), weight):.2f}, {speedup(torch.randn(rows, outputs), weight.T):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="with 1, the clock is CPU time")
    torch.set_num_threads(parser.parse_args().threads)
    print(f"{hardware()}; longctx takes {'oneDNN' if products.prefers_onednn() else 'the default'} on this CPU")
    table = [[" to ".join(map(str, shape)), *(cell(*shape, rows) for rows in ROWS)] for shape in MATRICES]
    print_table(["Features", *(f"{rows} rows" for rows in ROWS)], table)


if __name__ == "__main__":
    main()
