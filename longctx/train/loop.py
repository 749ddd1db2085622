"""The training loop of every stage."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import DistributedDataParallelKwargs
from torch.utils.data import DataLoader

from longctx.batch import Batch
from longctx.config.schema import TrainSettings
from longctx.errors import LongctxError
from longctx.metrics import Metrics
from longctx.model import surgery
from longctx.model.language import LanguageModel, Scores
from longctx.model.loss import Objective
from longctx.runtime import console, devices, processes
from longctx.store.snapshots import Snapshots
from longctx.train.parameters import new_optimizer
from longctx.train.schedule import learning_rate
from longctx.train.step import accumulate, own_share

Validate = Callable[[Callable[[Batch], Scores]], dict[str, float]]
"""Given a way to score a batch, returns figures that include `validation_loss`."""


class Steps(Protocol):
    """The rows of each step, for all processes together."""

    def __len__(self) -> int: ...
    def __getitem__(self, step: int) -> list[Batch]: ...


class _Passes(torch.utils.data.Dataset):
    """Each step as this process's passes, the step's total loss weight, and its tokens."""

    def __init__(self, steps: Steps, max_tokens: int) -> None:
        self.steps, self.max_tokens = steps, max_tokens
        self.rank = processes.state().process_index // devices.context_parallel_size()
        self.replicas = processes.count() // devices.context_parallel_size()

    def __getitem__(self, step: int) -> tuple[list[Batch], float, int]:
        rows = self.steps[step]
        weight = sum(float(row.weights.sum()) for row in rows) or 1.0
        return own_share(rows, self.rank, self.replicas, self.max_tokens), weight, sum(row.ids.numel() for row in rows)


def _validated(model: LanguageModel, prepared: Any, validate: Validate) -> dict[str, float]:
    # Only the inner model leaves training mode: dropout stops, and every process still runs every layer whole.
    model.model.eval()
    with torch.no_grad():
        figures = validate(prepared)
    model.model.train()
    return processes.gather(figures)[0]


def train(
    model: LanguageModel,
    steps: Steps,
    settings: TrainSettings,
    validate: Validate | None = None,
    folder: Path | None = None,
    metrics: Metrics | None = None,
    seed: int = 0,
) -> dict[str, torch.Tensor] | None:
    """Train `model` in place, resuming from `folder`. If FSDP has sharded it, return its gathered weights."""
    runtime, metrics, total = model.settings, metrics or Metrics(), len(steps)
    unused = DistributedDataParallelKwargs(find_unused_parameters=model.stack is None)  # idle experts
    accelerator = devices.new_accelerator(runtime, kwargs_handlers=[unused])
    model.objective = Objective(settings.label_smoothing, settings.entropy_weight)
    if runtime.compile:
        for layer in surgery.layer_list(model.model)[1]:
            layer.compile()
    if not accelerator.is_fsdp2:
        model.to(accelerator.device)
    prepared, optimizer = accelerator.prepare(model.train(), new_optimizer(model, settings))

    with Snapshots(folder, "train", accelerator, runtime).resumed() as snapshots:
        progress = snapshots.progress
        best = progress.state = progress.state or {"loss": math.inf, "step": None, "stale": 0}
        snapshots.protected = best["step"] if settings.weights == "best" or settings.patience else None
        metrics.rewind("train", progress.step)
        stale_limit = settings.patience or math.inf
        loader = DataLoader(
            _Passes(steps, runtime.micro_batch_tokens),
            batch_size=None,
            sampler=range(progress.step, total if best["stale"] < stale_limit else 0),
            num_workers=runtime.workers,
            pin_memory=runtime.pin_memory,
        )
        with console.progress("train", total, progress.step) as advance:
            started = time.perf_counter()
            for passes, weight, tokens in loader:
                # Dropout, too, is a function of the step, so no random state needs to survive.
                torch.manual_seed(hash((seed, progress.step, accelerator.process_index)) % 2**63)
                lr = learning_rate(settings, progress.step, total)
                for group in optimizer.param_groups:
                    group["lr"] = lr
                row = accumulate(accelerator, prepared, passes, weight)
                norm = accelerator.clip_grad_norm_(prepared.parameters(), settings.clip or math.inf)
                norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)  # FSDP's is distributed
                # A scaler finds its scale by overflowing, and skips those steps itself.
                if not math.isfinite(row["loss"]) or not (math.isfinite(norm) or accelerator.scaler):
                    raise LongctxError(
                        f"The loss or its gradient is not finite at step {progress.step + 1}. The last snapshot is "
                        "intact. Try a lower lr, or a higher precision."
                    )
                optimizer.step()
                optimizer.zero_grad()
                progress.step += 1

                row |= {"perplexity": math.exp(min(row.pop("nll"), 700)), "lr": lr, "grad_norm": norm, "tokens": tokens}
                row |= {"tokens_per_second": tokens / (time.perf_counter() - started), **devices.usage()}
                if validate and (progress.step % settings.validate_every == 0 or progress.step == total):
                    row |= _validated(model, prepared, validate)
                    best["stale"] += 1
                    if row["validation_loss"] < best["loss"]:
                        best.update(loss=row["validation_loss"], step=progress.step, stale=0)
                        snapshots.protected = progress.step if settings.weights == "best" or settings.patience else None
                metrics.log("train", progress.step, row)
                advance(progress.step, f"step {progress.step} of {total}, loss {row['loss']:.3f}")
                stopping = best["stale"] >= stale_limit
                snapshots.safe_point(force=stopping or progress.step in (total, snapshots.protected))
                if stopping:
                    console.say(f"Stopping at step {progress.step}: validation was best at step {best['step']}.")
                    break
                started = time.perf_counter()
        if settings.weights == "best" and best["step"] not in (None, progress.step):
            snapshots.load(best["step"])
    model.eval()
    return accelerator.get_state_dict(prepared) if accelerator.is_fsdp2 else None
