"""Whether a checkpoint's GGUF finds a pass key at the start of a long prompt, in llama.cpp's `llama-completion`.

    python benchmarks/gguf_passkey.py --ckpt runs/256k/recover/checkpoint --length 128000

The prompt is the first trial of `longctx eval passkey` at that length, as text. llama.cpp's log is on stderr.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from common import hardware, print_table

import longctx
from longctx.api.opening import open_model
from longctx.config import recipes
from longctx.config.suites import load_suite
from longctx.evals.retrieval import Evaluator, Trial, is_correct
from longctx.examples.needles import Prompter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--length", default="128000")
    given = parser.parse_args()
    tokenizer, suite = open_model(given.ckpt, None, [])[1].tokenizer, load_suite("passkey")
    length = recipes.length(given.length, "--length")
    ids, task = Evaluator(Prompter(tokenizer, suite), 0).prompt(Trial(length, 0, 0.0))
    with tempfile.TemporaryDirectory() as folder:
        model, prompt = Path(folder, "model.gguf"), Path(folder, "prompt.txt")
        longctx.export_checkpoint(given.ckpt, model, "gguf")
        prompt.write_text(tokenizer.decode(ids, skip_special_tokens=True), encoding="utf-8")
        command = ["llama-completion", "-m", model, "-f", prompt, "-c", length + 8, "-n", length - len(ids)]
        command += ["-t", torch.get_num_threads(), "--temp", 0, "-fa", "on", "-no-cnv", "--no-display-prompt"]
        started = time.perf_counter()
        answer = subprocess.check_output(list(map(str, command)), stdin=subprocess.DEVNULL, encoding="utf-8")
    minutes, right = (time.perf_counter() - started) / 60, is_correct(suite, answer, task.expected)
    print(hardware())
    row = [f"{len(ids):,}", *task.expected, repr(answer.strip()), "yes" if right else "no", f"{minutes:.1f}"]
    print_table(["Tokens of prompt", "Key", "Answer", "Right", "Minutes"], [row])


if __name__ == "__main__":
    main()
