"""Which parameters train, and how."""

from typing import Any

import torch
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


def choose_trainable(model: PreTrainedModel, settings: TrainSettings, seed: int) -> Any:
    """Freeze what the settings say and add any LoRA adapters, in place. Returns what `merged` needs."""
    adapters = None
    if settings.lora_rank:
        peft = require_peft()
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
        adapters = peft.get_peft_model(model, config)
    surgery.freeze(model, settings.freeze_layers, settings.freeze_embeddings)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LongctxError("Every parameter is frozen, so there is nothing to train. Lower freeze_layers.")
    return adapters


def merged(model: PreTrainedModel, adapters: Any) -> PreTrainedModel:
    return model if adapters is None else adapters.merge_and_unload()


def new_optimizer(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Matrices decay; norms and biases, which are vectors, do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], settings.lr, settings.betas, fused=True)
