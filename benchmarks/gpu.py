"""The CUDA paths on a random-weight 1B Llama: are they right, how fast are they, and how long a window trains?

python benchmarks/gpu.py           needs no network. Without a GPU it runs a tiny model, so that it stays working.

The search for the longest window has a clock, so the whole takes under 10 minutes. It exits with 1 if a check fails.
"""

import gc
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from common import hardware, llama, print_table, random_rows
from transformers import AutoModelForCausalLM

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.rope.baselines import closed_forms
from longctx.runtime import devices
from longctx.train.parameters import new_optimizer

GPU, DEVICE = devices.on_gpu(), devices.device()
CONFIG = (
    llama(2048, 8192, 16, 32, 128_256, num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=8192)
    if GPU
    else llama(64, 128, 2, 4, 512, num_key_value_heads=2, max_position_embeddings=64)
)
CHECK, SPEED, SEARCH, LONGEST = (512, 16_384, 256_000, 2**20) if GPU else (64, 128, 1024, 256)
SECONDS_FOR_LONGEST = 150
SAVERS = {"checkpointing": True, "mlp_tile": CHECK // 4, **({"offload_activations": True} if GPU else {})}


def build(device: torch.device = DEVICE) -> torch.nn.Module:
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(type(CONFIG).from_dict(CONFIG.to_dict()), dtype=torch.float32).to(
            device
        )


def ours(device: torch.device = DEVICE, **settings: object) -> LanguageModel:
    return LanguageModel(build(device), RuntimeSettings.model_validate({"precision": "bf16"} | settings))


def rows(length: int) -> Batch:
    return random_rows(1, length, CONFIG.vocab_size)


def skipping(length: int, span: int) -> Batch:
    batch = rows(length)
    return replace(
        batch,
        positions=batch.positions + (span - length) * (batch.positions >= length // 2),
        stands_in=batch.positions > 3,
    )


def mean_loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    if isinstance(model, LanguageModel):
        return model(batch).loss / batch.weights.sum()
    return model(batch.ids.to(DEVICE), labels=batch.ids.to(DEVICE), use_cache=False).loss


def loss_and_gradient(model: torch.nn.Module, batch: Batch) -> tuple[float, torch.Tensor]:
    loss = mean_loss(model.train(), batch)
    loss.backward()
    return loss.item(), next(p for name, p in model.named_parameters() if "k_proj" in name).grad.flatten().cpu()


def timed(work: Callable[[], object]) -> tuple[float, float] | None:
    """Seconds and peak GiB, or None if memory ran out."""
    gc.collect()
    if GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    try:
        work()
        torch.cuda.synchronize() if GPU else None
    except torch.OutOfMemoryError:
        return None
    return time.perf_counter() - started, devices.peak_memory() / devices.GIB


def checks() -> bool:
    plain, cpu, results = rows(CHECK), torch.device("cpu"), []
    isolated, skips = replace(plain, documents=(plain.positions > CHECK // 3).int()), skipping(CHECK, SEARCH)
    stock = loss_and_gradient(build(), plain)
    cases = {
        "fp32": (plain, {"precision": "fp32"}, stock),
        "bf16": (plain, {}, stock),
        "bf16, SDPA, " + ", ".join(SAVERS): (plain, {"attention": "sdpa", **SAVERS}, stock),
        "bf16, document isolation": (isolated, {}, loss_and_gradient(ours(precision="fp32"), isolated)),
        "bf16, weighted skips": (skips, {}, loss_and_gradient(ours(cpu, precision="fp32"), skips)),
    }
    for name, (batch, settings, (loss, gradient)) in cases.items():
        got, got_gradient = loss_and_gradient(ours(**settings), batch)
        cosine = float(torch.cosine_similarity(got_gradient, gradient, 0))
        results.append((name, f"{abs(got - loss):.1e}", f"{cosine:.4f}", abs(got - loss) < 0.02 and cosine > 0.98))
    chunked = ours(precision="fp32", prefill_chunk=CHECK // 4, offload_cache=GPU)
    same = Decoder(chunked)(plain.ids[0], 4) == Decoder(ours(precision="fp32"))(plain.ids[0], 4)
    results.append(("decoding after a chunked prefill" + ", offloaded cache" * GPU, "", "", same))
    print_table(["Path, against fp32", "Loss differs by", "Gradient cosine", "Passed"], results)
    return all(row[-1] for row in results)


def training(model: torch.nn.Module) -> tuple[float, float, str]:
    """Tokens a second and peak GiB at one length, and the longest window that a step survives."""
    optimizer = new_optimizer(model.train(), TrainSettings())

    def step(length: int) -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = mean_loss(model, rows(length))
        loss.backward()
        optimizer.step()

    step(CHECK)
    seconds, peak = timed(lambda: step(SPEED)) or (math.inf, math.nan)
    length, last, deadline = SPEED, seconds, time.monotonic() + SECONDS_FOR_LONGEST
    while length < LONGEST and time.monotonic() + 4 * last < deadline:  # attention's time grows fourfold
        if not (result := timed(lambda: step(2 * length))):  # noqa: B023
            return SPEED / seconds, peak, f"{length:,}"
        length, last = 2 * length, result[0]
    return SPEED / seconds, peak, f"at least {length:,}" if seconds < math.inf else f"under {SPEED:,}"


def search_step() -> None:
    model = ours().requires_grad_(False).to(torch.bfloat16 if GPU else torch.float32)
    yarn = closed_forms(model.rotary.geometry, SEARCH)["YaRN"]

    def gradient(batch: Batch) -> None:
        genes = model.rotary.install_genes(yarn)
        torch.autograd.grad(model(batch).loss, genes)

    @torch.no_grad()
    def score() -> None:
        model.install(yarn)
        model(rows(SEARCH).sampled(2048))

    window = skipping(SPEED // 4, SEARCH)
    gradient(window)  # compiles FlexAttention
    steps = {"gradient on a weighted-skip window": lambda: gradient(window), "score at true length": score}
    results = {name: timed(work) for name, work in steps.items()}
    print_table(
        [f"Search at {SEARCH:,}", "Seconds, peak GiB"],
        [(n, f"{r[0]:.2f}, {r[1]:.1f}" if r else "out of memory") for n, r in results.items()],
    )


def stock_with_checkpointing() -> torch.nn.Module:
    model = build()
    model.gradient_checkpointing_enable()
    return model


if __name__ == "__main__":
    print(hardware())
    passed = checks()
    engines = {
        "stock transformers": stock_with_checkpointing,
        "longctx": lambda: ours(checkpointing=True),
        "longctx, every memory saver": lambda: ours(**SAVERS | {"mlp_tile": SPEED // 2}),
    }
    measured = {name: training(make()) for name, make in engines.items()}
    reference = measured["stock transformers"][0] or math.nan
    table = [
        (name, f"{speed:,.0f} ({speed / reference:.2f})", f"{peak:.1f}", longest)
        for name, (speed, peak, longest) in measured.items()
    ]
    print_table(["Training in bf16", f"Tokens a second at {SPEED:,} (over stock)", "Peak GiB", "Longest window"], table)
    search_step()
    sys.exit(0 if passed else 1)
