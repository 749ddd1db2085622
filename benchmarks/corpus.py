"""Preparing a corpus streams: its peak memory and time at 25 MB and at 250 MB of text.

python benchmarks/corpus.py BOOK.txt
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from common import hardware, in_fresh_process, print_table

from longctx.config.sections.data import DataSettings
from longctx.data.readers import Document
from longctx.data.splits import Splits
from longctx.data.tokenizer import train_tokenizer
from longctx.runtime import devices

if __name__ == "__main__":
    text = Path(sys.argv[1]).read_text("utf-8")[:250_000]
    if sys.argv[2:]:
        tokenizer, started = train_tokenizer([Document("book", [text])], 1024), time.perf_counter()
        Splits(DataSettings(source=sys.argv[2], eval_tokens=10**9), tokenizer).for_evaluation()
        print(json.dumps([devices.peak_memory() / devices.GIB, time.perf_counter() - started]))
        sys.exit()
    print(hardware())
    rows = []
    for name, piece in (("one.txt", text), ("rows.jsonl", json.dumps({"text": text}) + "\n")):
        results = []
        for copies in (100, 1000):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["LONGCTX_CACHE"] = folder
                with (Path(folder) / name).open("w", encoding="utf-8") as handle:
                    handle.writelines([piece] * copies)
                results.append(in_fresh_process(sys.argv[1], Path(folder) / name))
        rows.append(
            [name, *(f"{small:.2f}, {large:.2f} ({large / small:.2f})" for small, large in zip(*results, strict=True))]
        )
    print_table(["File", "Peak GiB at 25 MB, 250 MB (ratio)", "Seconds"], rows)
