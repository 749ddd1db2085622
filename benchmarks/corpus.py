"""Preparing a corpus streams: its peak memory and time at 100 MB and at 1 GB of text.

python benchmarks/corpus.py BOOK.txt [--only one.txt|rows.jsonl]
"""

import argparse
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("book", type=Path)
    parser.add_argument("--only", choices=["one.txt", "rows.jsonl"])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    text = args.book.read_text("utf-8")[:250_000]
    if args.child:
        tokenizer, started = train_tokenizer([Document("book", [text])], 1024), time.perf_counter()
        Splits(DataSettings(source=args.child, eval_tokens=10**9), tokenizer).for_evaluation()
        print(json.dumps([devices.peak_memory() / devices.GIB, time.perf_counter() - started]))
        sys.exit()
    print(hardware())
    rows, pieces = [], {"one.txt": text, "rows.jsonl": json.dumps({"text": text}) + "\n"}
    for name in [args.only] if args.only else pieces:
        results = []
        for copies in (400, 4000):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["LONGCTX_CACHE"] = folder
                with (Path(folder) / name).open("w", encoding="utf-8") as handle:
                    handle.writelines([pieces[name]] * copies)
                results.append(in_fresh_process(args.book, "--child", Path(folder) / name))
        rows.append(
            [name, *(f"{small:.2f}, {large:.2f} ({large / small:.2f})" for small, large in zip(*results, strict=True))]
        )
    print_table(["File", "Peak GiB at 100 MB, 1 GB (ratio)", "Seconds"], rows)
