"""Far-token loss: a long text's last tokens after the whole window, against after only the base's window of it."""

import numpy as np

from longctx.config.sections.gate import FarLossSettings
from longctx.evals import intervals
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.reading import readings
from longctx.evals.result import Figure, Result, between


def measure(subject: EvalModel, ctx: EvalContext, settings: FarLossSettings, length: int) -> Result:
    found = readings(subject, ctx, length, settings.texts)
    whole, cropped = (np.concatenate([each[key] for each in found]) for key in ("whole", "cropped"))
    ratio = intervals.perplexity(float((whole - cropped).mean()))
    interval = intervals.perplexity_interval(intervals.block_means(whole - cropped))
    row = {"length": length, "tokens": len(whole), "loss": float(whole.mean()), "cropped_loss": float(cropped.mean())}
    figures = [
        Figure(f"Far-token loss at {length:,}", f"{whole.mean():.3f}"),
        Figure(
            f"  its perplexity against only the last {ctx.base.window:,}",
            f"{ratio - 1:+.1%}",
            between(interval, "+.1%", -1),
        ),
    ]
    failure = (
        f"the whole {length:,} tokens make perplexity {ratio:.3f} times that with only the last {ctx.base.window:,}, "
        f"above {settings.max_ratio:g}"
    )
    return Result(
        "far_loss", [row | {"ratio": ratio, "interval": interval}], figures, [failure] * (ratio > settings.max_ratio)
    )
