"""Which parameters train, and how."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from longctx.config.sections.train import TrainSettings
from longctx.errors import LongctxError
from longctx.model import surgery


def require_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise LongctxError("lora_rank needs the peft package. Install it with: pip install peft") from error
    return peft


class _Rows(nn.Module):
    """A parametrization that adds a trained change to a few rows of a frozen table."""

    def __init__(self, tokens: Sequence[int], width: int) -> None:
        super().__init__()
        self.tokens = list(tokens)
        self.change = nn.Parameter(torch.zeros(len(tokens), width))

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_add(0, torch.tensor(self.tokens, device=table.device), self.change.to(table.dtype))


def _tables(model: PreTrainedModel) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _train_rows(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    rows = {id(table.weight): _Rows(tokens, table.weight.shape[1]) for table in _tables(model)}  # tied ones share
    for table in _tables(model):
        parametrize.register_parametrization(table, "weight", rows[id(table.weight)])


def choose_trainable(model: PreTrainedModel, settings: TrainSettings, seed: int, tokens: Sequence[int] = ()) -> Any:
    """Freeze what the settings say and add any LoRA adapters, in place. Returns what `merged` needs.

    Under LoRA the embeddings of `tokens` train too: a base may never have seen those that open and end a turn.
    """
    adapters = None
    if settings.lora_rank:
        peft = require_peft()
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
        adapters = peft.get_peft_model(model, config)
        if tokens and not settings.freeze_embeddings:
            _train_rows(model, tokens)
    surgery.freeze(model, settings.freeze_layers, settings.freeze_embeddings)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LongctxError("Every parameter is frozen, so there is nothing to train. Lower freeze_layers.")
    return adapters


@torch.no_grad()
def merged(model: PreTrainedModel, adapters: Any) -> PreTrainedModel:
    changed = [(table, table.weight) for table in _tables(model) if parametrize.is_parametrized(table)]
    for table, weight in changed:
        parametrize.remove_parametrizations(table, "weight", leave_parametrized=False)
        table.weight.copy_(weight)
    return model if adapters is None else adapters.merge_and_unload()


def new_optimizer(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Matrices decay; norms and biases, which are vectors, do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], settings.lr, settings.betas, fused=True)
