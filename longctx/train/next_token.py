"""The next-token objective: a weighted cross-entropy on every row, with AdamW."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import Accelerator

from longctx.batch import Batch
from longctx.config.sections.train import TrainSettings
from longctx.metrics import Metrics
from longctx.model import surgery
from longctx.model.language import LanguageModel, Scores
from longctx.model.loss import Smoothing
from longctx.runtime import devices, processes
from longctx.train.loop import optimise
from longctx.train.parameters import new_optimizer
from longctx.train.step import accumulate, own_share

Validate = Callable[[Callable[[Batch], Scores]], dict[str, float]]
"""Given a way to score a batch, returns figures that include `validation_loss`."""
Passes = tuple[list[Batch], float, int]
"""This process's passes, the step's total loss weight, and its tokens."""


class Steps(Protocol):
    """The rows of each step, for all processes together."""

    def __len__(self) -> int: ...
    def __getitem__(self, step: int) -> list[Batch]: ...


class NextToken:
    def __init__(self, model: LanguageModel, steps: Steps, settings: TrainSettings, validate: Validate | None) -> None:
        self.module = model
        self.steps, self.settings, self._validate = steps, settings, validate
        self.rank = processes.state().process_index // devices.context_parallel_size()
        self.replicas = processes.count() // devices.context_parallel_size()

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, step: int) -> Passes:
        rows = self.steps[step]
        weight = sum(float(row.weights.sum()) for row in rows) or 1.0
        passes = own_share(rows, self.rank, self.replicas, self.module.settings.micro_batch_tokens)
        return passes, weight, sum(row.ids.numel() for row in rows)

    def optimizer(self) -> torch.optim.Optimizer:
        return new_optimizer(self.module, self.settings)

    def gradient(self, accelerator: Accelerator, prepared: Any, inputs: Passes) -> dict[str, float]:
        passes, weight, tokens = inputs
        row = accumulate(accelerator, prepared, passes, weight)
        perplexity = math.exp(min(row.pop("nll"), 700))
        return row | {"perplexity": perplexity, "tokens": tokens}

    def validate(self, prepared: Any) -> dict[str, float]:
        if self._validate is None:
            return {}
        # Only the inner model leaves training mode: dropout stops, and every process still runs every layer whole.
        self.module.model.eval()
        with torch.no_grad():
            figures = self._validate(prepared)
        self.module.model.train()
        return figures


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
    model.smoothing = Smoothing(settings.label_smoothing, settings.entropy_weight)
    if model.settings.compile:
        for layer in surgery.layer_list(model.model)[1]:
            layer.compile()
    objective = NextToken(model, steps, settings, validate)
    idle_experts = model.stack is None or any("expert" in name for name, _ in model.named_parameters())
    return optimise(objective, settings, model.settings, folder, metrics, seed, unused_parameters=idle_experts)
