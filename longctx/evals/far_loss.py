"""Far-token loss: a long text's last tokens after the whole window, against after only the base's window of it."""

from typing import Any

import numpy as np

from longctx.config.sections.gate import GateSettings
from longctx.evals import intervals
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.passes import passes, sets_by_document
from longctx.evals.result import Result
from longctx.store.figures import Figure, between


def measure(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    found, most = passes(model, ctx, length, gate.far_loss.texts, gate.recall.facts), gate.far_loss.max_ratio
    whole, cropped = (np.concatenate([each[key] for each in found]) for key in ("whole", "cropped"))
    ratio = intervals.perplexity(float((whole - cropped).mean()))
    interval = intervals.perplexity_interval(intervals.block_means(whole - cropped))
    row: dict[str, Any] = {
        "length": length,
        "tokens": len(whole),
        "loss": float(whole.mean()),
        "cropped_loss": float(cropped.mean()),
    }
    label, bounds = f"  its perplexity against only the last {ctx.base.window:,}", between(interval, "+.1%", -1)
    figures = [
        Figure(f"Far-token loss at {length:,}", f"{whole.mean():.3f}"),
        Figure(label, f"{ratio - 1:+.1%}", bounds, "+0.0%", f"{most - 1:+.1%} or less", ratio <= most),
    ]
    failure = (
        f"the whole {length:,} tokens make perplexity {ratio:.3f} times that with only the last {ctx.base.window:,}, "
        f"above {most:g}"
    )
    usual = len(sets_by_document(gate.far_loss.texts, length, ctx.base.window))
    notes = [f"{ctx.text.name} is long enough for only {len(found)} of far-token loss's {usual} texts."]
    row |= {"ratio": ratio, "interval": interval}
    return Result("far_loss", [row], figures, [failure] * (ratio > most), notes * (len(found) < usual))
