"""What the benchmarks share."""

import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from longctx.batch import Batch
from longctx.runtime import devices


def hardware() -> str:
    device = (
        torch.cuda.get_device_name()
        if devices.on_gpu()
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    return f"{device}; torch {torch.__version__}; transformers {transformers.__version__}"


def print_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Markdown, ready for docs/results.md."""
    lines = [headers, ["---"] * len(headers), *rows]
    print("\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), flush=True)


def in_fresh_process(*arguments: Any) -> Any:
    """Run the calling script again, so that a peak of memory belongs to one measurement. It prints JSON last."""
    done = subprocess.run(
        [sys.executable, sys.argv[0], *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def llama(width: int, mlp: int, layers: int, heads: int, vocabulary: int, **more: Any) -> PreTrainedConfig:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return AutoConfig.for_model("llama", **sizes, vocab_size=vocabulary, **more)


def random_rows(rows: int, length: int, vocabulary: int, seed: int = 0) -> Batch:
    return Batch.of(torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed)))
