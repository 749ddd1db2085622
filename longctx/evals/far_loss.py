"""Far-token loss: a long text's last tokens after the whole window, against after only the base's window of it."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from longctx.config.sections.gate import GateSettings
from longctx.evals import intervals
from longctx.evals.model import EvalContext, EvalModel, cropped
from longctx.evals.passes import Reading, each_text, passes, sets_by_document
from longctx.evals.result import Result
from longctx.model.decode import Decoder
from longctx.store.figures import Figure, between


def after_near_windows(decoder: Decoder, text: Reading, length: int, near: int) -> list[float]:
    """The scored tokens' losses, each block after only the last `near` of the text's `length` tokens."""
    report, ids, losses = decoder.report, text.document.ids, list[torch.Tensor]()
    decoder.report = lambda share: report((len(losses) + share) / text.blocks)
    for back in range((text.blocks - 1) * text.size, -1, -text.size):
        window = cropped(ids[: len(ids) - back], text.head, length - near - back)
        losses.append(decoder.read(window, text.size, near))
    return torch.cat(losses)[text.scored].tolist()


def near_losses(model: EvalModel, ctx: EvalContext, length: int, count: int, facts: int) -> list[list[float]]:
    """For each text of `passes`: the same tokens' losses, each block after only the base's window."""
    read = functools.partial(after_near_windows, length=length, near=ctx.base.window)
    return each_text("near windows", read, model, ctx, length, count, facts)


def measure(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    texts = model, ctx, length, gate.far_loss.texts, gate.recall.facts
    found = passes(*texts)
    whole = np.concatenate([each["whole"] for each in found])
    near = np.concatenate(near_losses(*texts)) if model.reads(length) > ctx.base.window else whole
    usual = len(sets_by_document(gate.far_loss.texts, length, ctx.base.window))
    notes = [f"{ctx.text.name} is long enough for only {len(found)} of far-token loss's {usual} texts."]
    return replace(judged(whole, near, ctx, gate, length), notes=notes * (len(found) < usual))


def judged(whole: np.ndarray, near: np.ndarray, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    most = gate.far_loss.max_ratio
    ratio = intervals.perplexity(float((whole - near).mean()))
    interval = intervals.perplexity_interval(intervals.block_means(whole - near))
    row: dict[str, Any] = {
        "length": length,
        "tokens": len(whole),
        "loss": float(whole.mean()),
        "cropped_loss": float(near.mean()),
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
    row |= {"ratio": ratio, "interval": interval}
    return Result("far_loss", [row], figures, [failure] * (ratio > most))
