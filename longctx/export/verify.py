"""An export must compute what longctx computed, below, at and above the original window."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model import frozen
from longctx.model.build import auto_class
from longctx.model.language import LanguageModel
from longctx.runtime import devices
from longctx.store.checkpoint import Checkpoint

TOLERANCE = 0.02
"""On the mean change of a log-probability, in nats. Half-precision weights get five times as much."""
_FEWER_TOKENS, _MOST_TOKENS = 256, 1024
_COLUMNS = 32
_TEXT = "In 1851 the ship left port. Nobody aboard knew, as the captain did, how long 12,000 miles can be!\n\n  Café; "


def _batch(ids: list[int], span: int, most: int) -> Batch:
    """A long span is covered by spreading the positions, which tests every frequency for the cost of a short input."""
    count = min(span, most)
    positions = torch.linspace(0, span - 1, count, dtype=torch.float64).round().long()[None]
    return replace(Batch.of(torch.from_numpy(np.random.default_rng(0).choice(ids, count))), positions=positions)


@torch.no_grad()
def _reference(checkpoint: Checkpoint, dtype: torch.dtype, two_sets: bool) -> LanguageModel:
    """On the CPU, with its matrices as they are stored. So it fits even where a run had to quantize them."""
    stock, manifest = checkpoint.weights(), checkpoint.manifest
    for parameter in stock.parameters() if dtype not in (torch.float32, stock.dtype) else ():
        parameter.copy_(parameter.to(dtype))
    frozen.compute_in_float32(stock)
    model = LanguageModel(stock, RuntimeSettings(precision="fp32"))
    if manifest.factors:
        model.install(manifest.factors, manifest.short_factors if two_sets else None)
    if model.stack:
        model.stack.close_gaps = False
    return model


def verify(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, two_sets: bool) -> dict[int, float]:
    """For each length tried, how far stock transformers' log-probabilities are from longctx's."""
    manifest, ids = checkpoint.manifest, checkpoint.tokenizer.encode(_TEXT)
    model = _reference(checkpoint, dtype, two_sets)
    switch = model.rotary.geometry.switch if model.extensible else manifest.base_window
    spans = sorted({switch // 2, switch, min(switch + 1, manifest.window), manifest.window})
    counts = [*[_FEWER_TOKENS] * (len(spans) - 1), _MOST_TOKENS]
    batches = [
        _batch(ids, span if model.extensible else min(span, most), most)
        for span, most in zip(spans, counts, strict=True)
    ]
    cases = [(b.ids, b.positions, torch.linspace(0, b.length - 1, _COLUMNS).long().unique()) for b in batches]
    with torch.no_grad():
        expected = [model.logits(b, case[2]) for b, case in zip(batches, cases, strict=True)]
    del model
    devices.release_memory()
    loader = auto_class(checkpoint.config).__name__
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch) / "exchange.pt"
        torch.save({"cases": cases, "text": _TEXT, "class": loader}, exchange)
        script = Path(__file__).with_name("stock_logits.py")
        done = subprocess.run([sys.executable, "-P", script, folder, exchange], capture_output=True, text=True)
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
            raise LongctxError(f"Stock transformers cannot run the export, so it was not kept: {reason}")
        stock = torch.load(exchange)
    if (stock["ids"], stock["templates"]) != (ids, checkpoint.tokenizer.chat_template):
        raise LongctxError(
            "The exported tokenizer gives other tokens or chats than the checkpoint's, so it was not kept."
        )
    gaps = {
        span: float((ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().mean())
        for span, ours, theirs in zip(spans, expected, stock["logits"], strict=True)
    }
    for span, gap in gaps.items():
        if not gap <= TOLERANCE * (1 if dtype == torch.float32 else 5):
            raise LongctxError(
                f"At {span:,} tokens the export's log-probabilities are off by {gap:.3g}, so it was not kept."
            )
    return gaps
