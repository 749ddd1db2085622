"""The training loop of every stage."""

import math
import time
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.utils.data import DataLoader, Dataset

from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.errors import LongctxError
from longctx.metrics import Metrics
from longctx.runtime import console, devices, processes
from longctx.store.snapshots import Snapshots
from longctx.train.schedule import learning_rate


class Objective(Protocol):
    """All that the loop knows about what it trains."""

    @property
    def module(self) -> torch.nn.Module:
        """What Accelerate prepares, and so what a snapshot holds."""

    def __len__(self) -> int:
        """The number of steps."""

    def __getitem__(self, step: int) -> Any:
        """A step's inputs for this process. A loader's worker may prepare them."""

    def optimizer(self) -> torch.optim.Optimizer: ...

    def gradient(self, accelerator: Accelerator, prepared: Any, inputs: Any, /) -> dict[str, float]:
        """Add the step's gradient. Return figures over all processes that include `loss` and `tokens`."""

    def validate(self, prepared: Any, /) -> dict[str, float]:
        """Figures that include `validation_loss`, or none."""


def _keep_only_what_trains(model: torch.nn.Module) -> None:
    """From now on its state, and so each snapshot, leaves out the frozen weights. The parent checkpoint has those."""
    frozen = {name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}

    def drop(_model: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def forgive(_model: Any, found: Any) -> None:
        found.missing_keys[:] = [name for name in found.missing_keys if name.removeprefix("module.") not in frozen]

    model.register_state_dict_post_hook(drop)
    model.register_load_state_dict_post_hook(forgive)


def optimise(
    objective: Objective,
    settings: TrainSettings,
    runtime: RuntimeSettings,
    folder: Path | None = None,
    metrics: Metrics | None = None,
    seed: int = 0,
    unused_parameters: bool = False,
) -> dict[str, torch.Tensor] | None:
    """Train the objective's module in place, resuming from `folder`. Under FSDP, return its gathered weights."""
    metrics = metrics or Metrics()
    model, total = objective.module, len(objective)
    handler = DistributedDataParallelKwargs(find_unused_parameters=unused_parameters)
    accelerator = devices.new_accelerator(runtime, kwargs_handlers=[handler])
    if not accelerator.is_fsdp2:
        model.to(accelerator.device)
    prepared, optimizer = accelerator.prepare(model.train(), objective.optimizer())
    _keep_only_what_trains(model)

    with Snapshots(folder, "train", accelerator, runtime).resumed() as snapshots:
        progress = snapshots.progress
        best = progress.state = progress.state or {"loss": math.inf, "step": None, "stale": 0}
        snapshots.protected = best["step"] if settings.weights == "best" or settings.patience else None
        metrics.rewind("train", progress.step)
        stale_limit = settings.patience or math.inf
        loader = DataLoader(
            cast(Dataset, objective),
            batch_size=None,
            sampler=range(progress.step, total if best["stale"] < stale_limit else 0),
            num_workers=runtime.workers,
            pin_memory=runtime.pin_memory,
        )
        with console.progress("train", total, None) as advance:  # a first step may prepare for many others
            started = time.perf_counter()
            for inputs in loader:
                # Dropout, too, is a function of the step, so no random state needs to survive.
                torch.manual_seed(hash((seed, progress.step, accelerator.process_index)) % 2**63)
                lr = learning_rate(settings, progress.step, total)
                for group in optimizer.param_groups:
                    group["lr"] = lr
                row = objective.gradient(accelerator, prepared, inputs)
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

                row |= {"lr": lr, "grad_norm": norm, **devices.usage()}
                row["tokens_per_second"] = row["tokens"] / (time.perf_counter() - started)
                if progress.step % settings.validate_every == 0 or progress.step == total:
                    row |= processes.gather(objective.validate(prepared))[0]
                if "validation_loss" in row:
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
