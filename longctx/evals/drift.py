"""Drift: how far a model has moved from its base on short inputs, under the factors that it is served with."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longctx.batch import Batch
from longctx.config.sections.gate import GateSettings
from longctx.data import builtin
from longctx.data.corpus import Corpus
from longctx.data.stops import stop_tokens
from longctx.evals import intervals
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result
from longctx.examples import prompts
from longctx.examples.windows import cut_window
from longctx.model.decode import continue_all
from longctx.model.language import LanguageModel
from longctx.model.loss import chunk_rows
from longctx.runtime import console
from longctx.store.figures import Figure, between

VERSION = 2
CHAT_TOKENS = 128
_CHAT = "its own answers"
_ENOUGH_STOPS, _SPARE_STOPS = 0.75, 2
"""Greedy answers part ways at the first near tie, so even a faithful model ends a few more or fewer in time."""


def kinds(text: Corpus, tokenizer: PreTrainedTokenizerBase) -> dict[str, Corpus]:
    return {
        "test text": text,
        "code": builtin.code(tokenizer, "test"),
        "technical prose": builtin.technical_prose(tokenizer),
    }


def _windows(corpus: Corpus, length: int, count: int) -> list[Batch]:
    """Evenly spread, and fewer than `count` where so many would overlap."""
    corpus.require(length, "a drift window")
    count = max(1, min(count, len(corpus) // length - 1))
    return [cut_window(corpus, int((at + 0.5) / count * (len(corpus) - length)), length) for at in range(count)]


@dataclass(frozen=True)
class Answers:
    rows: list[Batch]
    """Each prompt and its greedy answer, which alone is scored."""
    stops: int


def _answers(model: EvalModel, ctx: EvalContext) -> Answers:
    tokenizer = ctx.base.checkpoint.tokenizer
    asked = [prompts.in_chat(tokenizer, text) for text in prompts.HELD_OUT]
    length = max(map(len, asked)) + min(CHAT_TOKENS, ctx.base.window // 2)
    enders, rows, stops = stop_tokens(tokenizer), [], 0
    written = ctx.cache.get(
        ["answers", VERSION, model.identity], lambda: continue_all(model.load(), asked, length, stop=enders)
    )
    for prompt, ids in zip(asked, written, strict=True):
        end = next((at for at in range(len(prompt), len(ids)) if ids[at] in enders), None)
        stops += end is not None
        rows.append(Batch.of(torch.tensor(ids[: (end or length) + 1])))
        rows[-1].weights[:, : len(prompt)] = 0
    return Answers(rows, stops)


@torch.no_grad()
def _features(loaded: LanguageModel, batch: Batch) -> Tensor:
    return loaded.hidden_states(batch, batch.weights[0].nonzero()[:, 0].to(loaded.device) - 1)[0]


@torch.no_grad()
def _divergence(
    loaded: LanguageModel, base_head: Callable[[Tensor], Tensor], theirs: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """For each scored token: the KL divergence from the base, and the loss above the base's."""
    labels, size = batch.ids[batch.weights > 0].to(loaded.device), chunk_rows(loaded.config.vocab_size)
    kl, excess = [], []
    for own, other, label in zip(
        _features(loaded, batch).split(size), theirs.split(size), labels.split(size), strict=True
    ):
        expected = base_head(other).log_softmax(-1)
        gap = expected - loaded.head(own).log_softmax(-1)
        kl.append((expected.exp() * gap).sum(-1))
        excess.append(gap.gather(1, label[:, None])[:, 0])
    return torch.cat(kl).cpu(), torch.cat(excess).cpu()


def _rows(model: EvalModel, base: EvalModel, inputs: dict[str, list[Batch]]) -> list[dict[str, Any]]:
    """The base reads first, and only its head is kept while the model does."""
    loaded = base.load()
    theirs = {kind: [_features(loaded, batch) for batch in batches] for kind, batches in inputs.items()}
    base_head = copy.deepcopy(loaded.head)  # any one tensor of a weights file keeps all of that file mapped
    del loaded
    loaded, rows = model.load(), []
    with console.progress(f"{model.label}: drift", len(inputs)) as advance:
        for kind, batches in inputs.items():
            found = [_divergence(loaded, base_head, *pair) for pair in zip(theirs[kind], batches, strict=True)]
            kl, excess = (np.concatenate(each).astype(float) for each in zip(*found, strict=True))
            row = {"kind": kind, "tokens": len(kl), "kl": float(kl.mean())}
            row["kl_interval"] = intervals.mean_interval(intervals.block_means(kl))
            row["ratio"] = intervals.perplexity(float(excess.mean()))
            rows.append(row | {"interval": intervals.perplexity_interval(intervals.block_means(excess))})
            advance(len(rows), kind)
    return rows


def measure(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    settings = gate.drift
    short, texts = min(settings.length, ctx.base.window), kinds(ctx.text, ctx.base.checkpoint.tokenizer)
    inputs = {kind: _windows(corpus, short, settings.windows) for kind, corpus in texts.items()}
    counts = {kind: len(windows) for kind, windows in inputs.items()}
    notes = [
        f"The {kind} is long enough for only {count} of {settings.windows} short inputs."
        for kind, count in counts.items()
        if count < settings.windows
    ]
    if ctx.base.checkpoint.tokenizer.chat_template:
        usual = _answers(ctx.base, ctx)
        inputs[_CHAT] = usual.rows
    key = ["drift", VERSION, model.identity, ctx.base.identity, short, counts]
    key += [[corpus.fingerprint, len(corpus)] for corpus in texts.values()]
    rows = ctx.cache.get(key, functools.partial(_rows, model, ctx.base, inputs))
    figures, divergences, failures = [], [], []
    for row in rows:
        kind, kl, ratio, most = row["kind"], row["kl"], row["ratio"], settings.max_perplexity_ratio
        divergence = Figure(f"KL from the base, {kind}", f"{kl:.4f}", between(row["kl_interval"], ".4f"), "0")
        if kind == _CHAT:
            most = settings.max_chat_kl
            divergence = replace(divergence, limit=f"{most:g} or less", passed=kl <= most)
            failures += [f"KL from the base on {kind} is {kl:.4f}, above {most:g}"] * (kl > most)
        else:
            label, interval = f"Short-input perplexity, {kind}", between(row["interval"], "+.1%", -1)
            figures.append(
                Figure(label, f"{ratio - 1:+.1%}", interval, "+0.0%", f"{most - 1:+.1%} or less", ratio <= most)
            )
            failure = f"short-input perplexity on {kind} is {ratio:.3f} times the base's, above {most:g}"
            failures += [failure] * (ratio > most)
        divergences.append(divergence)
    figures += divergences
    if _CHAT in inputs:
        stops, asked = _answers(model, ctx).stops, len(usual.rows)
        needed = max(0, min(int(_ENOUGH_STOPS * usual.stops + 0.5), usual.stops - _SPARE_STOPS))
        rows = [*rows[:-1], rows[-1] | {"prompts": asked, "stops": stops, "base_stops": usual.stops}]
        scores = {"text": f"{stops}/{asked}", "base": f"{usual.stops}/{asked}", "limit": f"{needed} or more"}
        figures.append(Figure("Answers that end their turn in time", **scores, passed=stops >= needed))
        failures += [f"it ends {stops} of {asked} turns, and the base ends {usual.stops}"] * (stops < needed)
    return Result("drift", [row | {"length": short} for row in rows], figures, failures, notes)
