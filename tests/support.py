"""Small models and made-up text for the tests."""

import copy
import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.model.language import LanguageModel
from longctx.model.spec import geometry_of
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import scaled_config
from longctx.store.checkpoint import Manifest, save_checkpoint

WINDOW = 32
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 400,
    "max_position_embeddings": WINDOW, "initializer_range": 0.2, "pad_token_id": None, "bos_token_id": None,
    "eos_token_id": 0,
}  # fmt: skip
SLIDING_THEN_GLOBAL = ["sliding_attention", "full_attention"]
GROUPED = {"num_key_value_heads": 1}
FAMILIES = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": None},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "phi3": GROUPED | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": WINDOW},
    "gpt_neox": {"rotary_pct": 0.5},
    "gemma3_text": GROUPED | {"head_dim": 16, "sliding_window": 8, "layer_types": SLIDING_THEN_GLOBAL},
    "qwen3_next": GROUPED | {
        "head_dim": 16, "partial_rotary_factor": 0.5, "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    },
}  # fmt: skip
LAYERWISE = [family for family in FAMILIES if family != "qwen3_next"]
MAMBA = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "head_dim": 16,
    "n_groups": 1,
    "state_size": 8,
    "chunk_size": 16,
}

# A model this small retrieves nothing, so its gates ask for nothing. These runs test the machinery;
# test_smoke.py has the real gates.
TINY_RECIPE = """
[model]
window = 96
vocab_size = 400
config = { hidden_size = 32, intermediate_size = 48, num_hidden_layers = 2, num_attention_heads = 2, attention_dropout = 0.1 }
[runtime]
save_every_steps = 2
[pretrain]
train = { steps = 6, batch_rows = 4, needle_share = 0.5, lr = 1e-2, warmup_steps = 1, validate_every = 3, validation_rows = 2 }
gate = { trials = 3, min_accuracy = 0.0 }
[extend]
targets = [384]
search = { window = "weighted", skip_tokens = 128, windows = 2, generations = 2, gradient_steps = 2, report_windows = 2 }
train = { steps = 6, window = "weighted", skip_tokens = 128, batch_rows = 3, needle_share = 0.5, short_share = 0.3, lr = 1e-3, validation_rows = 2 }
gate = { trials = 3, min_accuracy = 0.0 }
[recover]
max_perplexity_ratio = 2.0
perplexity_windows = 3
train = { steps = 4, window = "weighted", skip_tokens = 128, batch_rows = 2, short_share = 0.5, lr = 1e-3, validation_rows = 1 }
search = { windows = 1, generations = 1, gradient_steps = 1, report_windows = 0 }
gate = { trials = 2, min_accuracy = 0.0 }
"""  # noqa: E501

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"

_WORDS = (  # noqa: SIM905
    "the a ship sailed over harbour café captain said and naïve sea "
    "Find pass key hidden in this text The is Remember it What"  # so that a trained tokenizer keeps the prompts short
).split()


def prose(seed, words):
    rng = random.Random(seed)
    return "".join(rng.choice(_WORDS) + rng.choice([" "] * 8 + [". ", ".\n"]) for _ in range(words))


def write_books(root, count, words, first_seed=0):
    """`count` texts in each split."""
    for offset, split in enumerate(["train", "validation", "test"]):
        (root / split).mkdir()
        for index in range(count):
            (root / split / f"{index}.txt").write_text(prose(first_seed + 10 * offset + index, words))
    return root


def stock(family="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES.get(family, {}) | changes))
    return AutoModelForCausalLM.from_config(config).eval()


def ours(model, **runtime):
    return LanguageModel(copy.deepcopy(model), RuntimeSettings(**runtime))


def ramp(model, top=4.0, scale=1.2):
    return RopeFactors(tuple(torch.linspace(1, top, geometry_of(model.config).pairs).tolist()), scale)


def stock_scaled(model, long, short=None, target=4 * WINDOW):
    """A fresh stock model whose config, after a trip through JSON, carries the factors."""
    config = json.loads(scaled_config(model.config, target, long, short).to_json_string())
    fresh = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
    fresh.load_state_dict(model.state_dict())
    return fresh


def tokens(length, rows=1, seed=0):
    return Batch.of(torch.randint(1, 400, (rows, length), generator=torch.Generator().manual_seed(seed)))


def with_gap(batch, at, size, weighted=False):
    positions = batch.positions + size * (torch.arange(batch.length) >= at)
    return replace(batch, positions=positions, stands_in=torch.full_like(batch.stands_in, weighted))


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def checkpoint_of(folder, model, tokenizer, factors=None, short=None):
    base = model.config.max_position_embeddings
    manifest = Manifest("test", 4 * base if factors else base, base, factors=factors, short_factors=short)
    save_checkpoint(folder, model, tokenizer, manifest)
    return folder


def outcome(run, stage="recover"):
    """A stage's weights and factors."""
    folder = run / stage / "checkpoint"
    manifest = json.loads((folder / "longctx.json").read_text())
    weights = {name: tensor.tolist() for name, tensor in load_file(folder / "model.safetensors").items()}
    return weights, manifest["factors"], manifest["short_factors"]


def rows(run, stage, phase="train"):
    lines = (run / stage / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if row["phase"] == phase]


class LargestTensor(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the most elements that any operation allocates."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


def states(cli, folder):
    return {stage["name"]: stage["state"] for stage in cli("status", "--run-dir", folder, "--json").json["stages"]}


KILLER = """
import os, signal, sys, torch
from longctx.cli import main
from longctx.store.snapshots import Snapshots
when, real_point, real_save = sys.argv[1], Snapshots.safe_point, torch.save
def safe_point(self, force=False):
    if when == f"{self.folder.parent.name} {self.phase} {self.progress.step}" and os.environ.get("RANK", "1") == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    real_point(self, force)
def save(content, path, *args, **kwargs):
    real_save(content, path, *args, **kwargs)
    if when == "saving" and "recover" in str(path) and list(path.parent.parent.glob("train-*")):
        os.kill(os.getpid(), signal.SIGKILL)
Snapshots.safe_point, torch.save = safe_point, save
main(sys.argv[2:])
"""


def two_processes(tmp_path, when, *arguments, **variables):
    (tmp_path / "killer.py").write_text(KILLER)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "killer.py"]
    return subprocess.run(
        [*map(str, [*launcher, when, *arguments])],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | variables,
    )


def budgeted(flags):
    return [flag for flag in flags if ".steps=" not in str(flag)]
