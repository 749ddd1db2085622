"""Every RoPE type in transformers, tiny and random, through search, a training step, a gate and export.

python benchmarks/families.py [TYPE ...] [--part I N]

The export is loaded by stock transformers and compared with longctx at four times the old window, token for token.
"""

import argparse
import contextlib
import io
import os
import random
import tempfile
from pathlib import Path

import torch
import transformers
from common import hardware, print_table
from miniatures import VOCABULARY, WINDOW, miniature, miniature_config, text_types

import longctx
from longctx.batch import Batch
from longctx.data.readers import Document
from longctx.data.tokenizer import train_tokenizer
from longctx.errors import first_line
from longctx.export.hf import write_hf
from longctx.model import build
from longctx.rope.geometry import rescaled_parameters, text_config

TARGET = 4 * WINDOW
TOLERANCE = 1e-3
RECIPE = f"""
[pretrain]
gate = {{ trials = 1 }}
[extend]
targets = [{TARGET}]
search = {{ window = "weighted", skip_tokens = 48, windows = 1, generations = 1, gradient_steps = 1, mutations = 0, crossovers = 0, select_windows = 1, report_windows = 0, confirm = false, space = "ramp" }}
train = {{ steps = 1, window = "weighted", skip_tokens = 48, batch_rows = 1, lr = 1e-3, warmup_steps = 0, validation_rows = 1 }}
gate = {{ trials = 1, min_accuracy = 0.0 }}
[recover]
enabled = false
"""  # noqa: E501


def prepare(folder: Path) -> transformers.PreTrainedTokenizerBase:
    words = "the ship sea Find pass key hidden in this text The is Remember it What grass green sky blue".split()  # noqa: SIM905
    text = " ".join(random.Random(0).choices(words, k=6000))
    (folder / "text.txt").write_text(text)
    (folder / "recipe.toml").write_text(RECIPE)
    return train_tokenizer([Document("text", [text])], VOCABULARY)


@torch.no_grad()
def _difference(checkpoint: longctx.Checkpoint, folder: Path) -> float:
    """As a share of what the factors themselves change."""
    write_hf(checkpoint, folder, torch.float32, two_sets=False)
    batch = Batch.of(torch.randint(1, 300, (1, TARGET), generator=torch.Generator().manual_seed(0)))
    stock = build.auto_class(checkpoint.config).from_pretrained(folder).eval()
    theirs, unscaled = (model(input_ids=batch.ids, use_cache=False).logits for model in (stock, checkpoint.weights()))
    return float((checkpoint.load().logits(batch) - theirs).abs().median() / (unscaled - theirs).abs().median())


def outcome(model_type: str, folder: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[str, str]:
    try:
        model = miniature(miniature_config(model_type))
        model.save_pretrained(folder / model_type)
        tokenizer.save_pretrained(folder / model_type)
    except Exception as error:
        return "not built", f"stock transformers does not run the shrunk config: {first_line(error)[:80]}"
    options = {"model": folder / model_type, "data": folder / "text.txt", "run_dir": folder / model_type / "run"}
    for portable in (False, True):
        try:
            last = longctx.run(folder / "recipe.toml", portable=portable, **options)[-1]
            checkpoint = longctx.Checkpoint.open(last.checkpoint)
            difference = _difference(checkpoint, folder / model_type / "hf")
        except longctx.LongctxError as error:
            if "add --portable" in str(error) and not portable:
                continue
            reason = str(error).removeprefix("This model cannot be extended: ")
            return "refused", reason.replace(f"this {model_type} model", "it").replace(f"{model_type} ", "it ", 1)
        except Exception as error:
            return "CRASHED", f"{type(error).__name__}: {first_line(error)}"
        break
    if not difference < TOLERANCE:
        return "WRONG", f"off by {difference:.2g}"
    return "passed", f"path: {checkpoint.load().spec.path}" + ", with --portable" * portable


def has_rope(model_type: str) -> bool:
    with contextlib.suppress(Exception):  # a few types have no default config
        config = transformers.AutoConfig.for_model(model_type)
        return bool(rescaled_parameters(config) or getattr(text_config(config), "rotary_dim", None))
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every Nth from the Ith")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(hardware())
    found: dict[tuple[str, str], list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LONGCTX_CACHE"] = scratch
        tokenizer = prepare(Path(scratch))
        for name in (args.types or list(filter(has_rope, text_types())))[args.part[0] :: args.part[1]]:
            with contextlib.redirect_stderr(io.StringIO()):
                result = outcome(name, Path(scratch), tokenizer)
            print(name, *result, flush=True)
            found.setdefault(result, []).append(name)
    rows = [(*result, len(names), ", ".join(names)) for result, names in sorted(found.items())]
    print_table(["Outcome", "How, or why", "Count", "Types"], rows)
    raise SystemExit(any(result.isupper() for result, _ in found))
