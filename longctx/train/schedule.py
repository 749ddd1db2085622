"""The learning rate as a function of the step. With no scheduler object, it cannot depend on the process count."""

import math

from longctx.config.sections.train import TrainSettings


def learning_rate(settings: TrainSettings, step: int, total: int) -> float:
    """`step` counts from 0. A decaying schedule reaches its floor on the last step."""
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / max(total - 1 - settings.warmup_steps, 1)
    if settings.schedule == "cosine_restarts" and done < 1:
        done = done * settings.cycles % 1
    cosine = (1 + math.cos(math.pi * done)) / 2
    height = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": cosine,
        "cosine_restarts": cosine,
        "wsd": min(1.0, (1 - done) / settings.decay_share),
    }[settings.schedule]
    return settings.lr * (settings.min_lr_share + (1 - settings.min_lr_share) * height)
