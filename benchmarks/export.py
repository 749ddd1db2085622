"""Does an export behave the same elsewhere? Perplexity by longctx, by stock transformers and by llama.cpp.

python benchmarks/export.py CKPT BOOK.txt --length N [--python OTHER_VENV/bin/python ...]

Each --python is an environment without longctx. llama.cpp is used if it is on PATH and takes the model.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import hardware, print_table

import longctx

STOCK = """
import json, sys, torch, transformers
folder, book, length = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
text = open(book, encoding="utf-8").read()[: 8 * length]
ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :length]
original = model.config.original_max_position_embeddings
with torch.no_grad():
    losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    cached = model.generate(ids[:, : original - 8], max_new_tokens=16, min_new_tokens=16, do_sample=False)
    uncached = model(cached, use_cache=False, logits_to_keep=17).logits[0, :-1].argmax(-1)
same = cached[0, -16:].tolist() == uncached.tolist()
whole, half = (part.mean().exp().item() for part in (losses, losses[length // 2 :]))
print(json.dumps([transformers.__version__, whole, half, same]))
"""


def output(*command: object) -> str:
    done = subprocess.run(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        sys.exit(done.stdout[-2000:])
    return done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ckpt")
    parser.add_argument("book")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--python", nargs="+", default=[sys.executable])
    args = parser.parse_args()
    print(hardware())
    ours = longctx.evaluate_perplexity(args.ckpt, args.book, lengths=[args.length], max_windows=1)["results"][0][
        "perplexity"
    ]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, gguf = Path(scratch) / "hf", Path(scratch) / "model.gguf"
        print(longctx.export_checkpoint(args.ckpt, folder, dtype="float32")["notes"][-2])
        for python in args.python:
            version, whole, half, same = json.loads(
                output(python, "-I", "-c", STOCK, folder, args.book, args.length).splitlines()[-1]
            )
            rows.append(
                (f"transformers {version}", f"{whole:.4f}", f"{ours:.4f} (longctx)", f"{whole / ours - 1:+.4%}", same)
            )
        if shutil.which("llama-perplexity") and "--format gguf" in (folder / "README.md").read_text():
            longctx.export_checkpoint(args.ckpt, gguf, "gguf", dtype="float32")
            said = output(
                "llama-perplexity", "-m", gguf, "-f", args.book, "-c", args.length, "--chunks", 1, "--no-escape"
            )
            theirs = float(re.search(r"PPL = ([\d.]+)", said)[1])
            rows.append(
                (
                    "llama.cpp, second half",
                    f"{theirs:.4f}",
                    f"{half:.4f} (transformers)",
                    f"{theirs / half - 1:+.4%}",
                    "",
                )
            )
    print_table(["Engine", "Perplexity", "Against", "Difference", "Cached generation equals uncached"], rows)
