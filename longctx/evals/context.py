"""Gain: the loss that a far passage saves on its own sequel, as a share of what it saves the base in its window.

Many passages lie in one haystack. Each sequel is scored twice after it: as it is, and with its passage's keys masked.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from longctx.config.sections.gate import ContextSettings, GateSettings
from longctx.data import builtin
from longctx.data.corpus import Corpus
from longctx.data.tokenizer import encode
from longctx.evals import intervals
from longctx.evals.model import EvalContext, EvalModel, cropped, cropped_spans
from longctx.evals.result import QUARTERS, Result, quarter
from longctx.examples.passages import Pair, draw_pairs
from longctx.model.branches import Branch
from longctx.model.decode import Decoder, Report
from longctx.runtime import console
from longctx.store.figures import Figure, between

VERSION = 1
KINDS = ("code", "text")
_PASSAGE = 256
_BREAK_TOKENS = 2
"""Room for the blank line before a passage."""
_FILLER_SHARE = 0.25
_LEAST_BASE_GAIN = 0.01
"""In nats a token. A share of less would be noise."""


@dataclass(frozen=True)
class Layout:
    """Where the passages lie in a prompt of `length` tokens, the sequel included."""

    length: int
    base_window: int

    @property
    def passage(self) -> int:
        return min(_PASSAGE, self.base_window // 8)

    @property
    def sequel(self) -> int:
        return self.passage // 2

    @property
    def far(self) -> int:
        """They lie in this many first tokens: beyond the base's window, or in its own first two thirds."""
        return max(self.length - self.base_window, min(self.length, self.base_window) * 2 // 3)

    def haystacks(self, passages: int) -> int:
        return -(-passages // max(1, (self.far - 2 * _BREAK_TOKENS) // (self.passage + _BREAK_TOKENS)))


@dataclass(frozen=True)
class Passages:
    """Those of one kind, and the other text of that kind that they lie in."""

    pairs: list[Pair]
    filler: Corpus
    source: str
    copies: int
    """Pairs that were left out."""

    @classmethod
    def draw(cls, kind: str, model: EvalModel, ctx: EvalContext, layout: Layout, count: int) -> Self:
        corpus = builtin.code(model.checkpoint.tokenizer, "test") if kind == "code" else ctx.text
        source, filler = corpus.divide(_FILLER_SHARE, ("passage", "filler"), slack=1)
        rng = np.random.default_rng([ctx.seed, VERSION])
        pairs, copies = draw_pairs(source, layout.passage, layout.sequel, count, rng)
        return cls(pairs, filler, corpus.name, copies)


def blank_line(model: EvalModel) -> np.ndarray:
    return encode(model.checkpoint.tokenizer, "\n\n")[-_BREAK_TOKENS:]


def filler_ids(filler: Corpus, count: int, beyond: int = 0) -> np.ndarray:
    """At every length the first `count` end in the same tokens."""
    return filler.ids((len(filler) // 2 + np.arange(-count, beyond)) % len(filler))


def plant(ids: np.ndarray, pairs: Sequence[Pair], gap: np.ndarray, first: int, end: int) -> list[tuple[int, int]]:
    """Write the passages over `ids`, each in the middle of an equal part of that range, and return their spans."""
    room, spans = (end - first) / len(pairs), []
    for number, pair in enumerate(pairs):
        size = len(gap) + len(pair.passage)
        start = first + int(number * room + max(0, room - size) / 2)
        ids[start : start + size] = np.concatenate([gap, pair.passage])
        spans.append((start + len(gap), start + size))
    return spans


def haystack(
    pairs: Sequence[Pair], filler: Corpus, layout: Layout, gap: np.ndarray
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The passages at even depths in filler, and the span of each."""
    head = filler.start_tokens
    ids = np.concatenate([head, filler_ids(filler, layout.length - layout.sequel - len(gap) - len(head))])
    return ids, plant(ids, pairs, gap, len(head) + 1, layout.far)


def score_sequels(
    model: EvalModel,
    decoder: Decoder,
    ids: np.ndarray,
    passages: Sequence[tuple[Pair, tuple[int, int]]],
    layout: Layout,
    head: int = 0,
    report: Report = lambda _: None,
) -> list[dict[str, float]]:
    """Each pair's losses after a haystack that holds its passage in that span. Cropping keeps the first `head`."""
    total, gap = model.reads(layout.length), blank_line(model)
    cut, branches = layout.length - total, []
    for pair, own in passages:
        # Other passages of its document are related text too, so they are masked unless they are most of the haystack.
        related = [span for other, span in passages if other.document == pair.document]
        related = related if 2 * len(related) <= len(passages) else [own]
        for masked in ([span for span in related if span != own], related):
            shifted = cropped_spans(tuple(masked), head, cut)
            branches.append(Branch(torch.from_numpy(np.concatenate([gap[-1:], pair.sequel])), shifted))
    losses = [float(each.mean()) for each in decoder.losses(cropped(ids, head, cut), branches, total, report)]
    return [
        {"depth": round((low + high) / 2 / layout.far, 4), "with": losses[2 * at], "without": losses[2 * at + 1]}
        for at, (_, (low, high)) in enumerate(passages)
    ]


def _trials(
    model: EvalModel, ctx: EvalContext, kind: str, pairs: Sequence[Pair], filler: Corpus, length: int
) -> list[dict[str, float]]:
    layout, decoder = Layout(length, ctx.base.window), functools.cache(model.decoder)
    groups = np.array_split(np.arange(len(pairs)), layout.haystacks(len(pairs)))
    prefill_share = length / (length + 4 * len(groups[0]) * layout.sequel)  # the sequels attend to twice its mean
    with console.progress(f"{model.label}: gain on {kind} at {length:,}", len(groups), None) as advance:

        def score(index: int) -> list[dict[str, float]]:
            remark = f"haystack {index + 1} of {len(groups)}"
            decoder().report = lambda share: advance(index + share * prefill_share, remark)
            own = [pairs[at] for at in groups[index]]
            ids, spans = haystack(own, filler, layout, blank_line(model))
            passages = list(zip(own, spans, strict=True))

            def report(share: float) -> None:
                advance(index + prefill_share + share * (1 - prefill_share), remark)

            found = score_sequels(model, decoder(), ids, passages, layout, len(filler.start_tokens), report)
            advance(index + 1, remark)
            return found

        key = ["context", VERSION, filler.fingerprint, len(pairs), ctx.key(model, length)]
        return [trial for found in ctx.cache.each(key, range(len(groups)), score) for trial in found]


def _share(gains: np.ndarray, base_gains: np.ndarray) -> float | None:
    return float(gains.mean() / base_gains.mean()) if len(gains) and base_gains.mean() >= _LEAST_BASE_GAIN else None


def _row(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    column = {key: np.array([trial[key] for trial in trials]) for key in trials[0]}
    gains, base_gains = (column[f"{who}without"] - column[f"{who}with"] for who in ("", "base_"))
    excess, base_bounds = column["without"] - column["base_without"], intervals.mean_interval(base_gains.tolist())
    share = _share(gains, base_gains) if base_bounds and base_bounds[0] > 0 else None
    quarters = [np.array([quarter(depth) == at for depth in column["depth"]]) for at in range(QUARTERS)]
    return {
        "passages": len(trials),
        "gain": float(gains.mean()),
        "base_gain": float(base_gains.mean()),
        "median_gain": float(np.median(gains)),
        "base_median_gain": float(np.median(base_gains)),
        "share": share,
        "interval": None if share is None else intervals.ratio_interval(gains, base_gains),
        "by_depth": [None if share is None else _share(gains[at], base_gains[at]) for at in quarters],
        "excess_loss": float(excess.mean()),
        "excess_interval": intervals.mean_interval(excess.tolist()),
    }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _judged(row: dict[str, Any], settings: ContextSettings) -> tuple[list[Figure], list[str]]:
    kind, length, share, excess = row["kind"], row["length"], row["share"], row["excess_loss"]
    least = (settings.min_code_share if kind == "code" else settings.min_text_share) - settings.margin
    gains, holds = (None, None) if share is None else (share >= least, excess <= settings.max_excess_loss)
    own, usual = (f"{row[who + 'gain']:.3f}, {row[who + 'median_gain']:.3f}" for who in ("", "base_"))
    interval, most = between(row["interval"], ".0%"), f"{settings.max_excess_loss:+.2f} or less"
    figures = [
        Figure(f"Gain on {kind} at {length:,}", _percent(share), interval, "100%", f"{least:.0%} or more", gains),
        Figure(f"  {kind}: by quarter, farthest first", " ".join(map(_percent, row["by_depth"]))),
        Figure(f"  {kind}: mean and median, in nats", own, base=usual),
        Figure(
            f"  {kind}: loss without the passage",
            f"{excess:+.3f}",
            between(row["excess_interval"], "+.3f"),
            "+0.000",
            most,
            holds,
        ),
    ]
    failures = {
        f"far {kind} gives {_percent(share)} of the base's gain at {length:,} tokens, below {least:.0%}": gains,
        f"without its passage, {kind} at {length:,} tokens has a loss {excess:.3f} above the base's": holds,
    }
    return figures, [text for text, passed in failures.items() if passed is False]


def measure(
    model: EvalModel,
    ctx: EvalContext,
    gate: GateSettings,
    length: int,
    kinds: Sequence[str] = KINDS,
    mixed: Mapping[str, list[dict[str, float]]] | None = None,
) -> Result:
    """`mixed` is the model's trials of each kind, if a mixed haystack has given them."""
    settings, layout, result = gate.context, Layout(length, ctx.base.window), Result("context", [], [], [])
    for kind in kinds:
        drawn = Passages.draw(kind, model, ctx, layout, settings.passages)
        pairs, filler = drawn.pairs, drawn.filler
        if len(pairs) < settings.passages:
            result.notes.append(
                f"{drawn.source} gives only {len(pairs)} of {settings.passages} passages for the gain. Each needs "
                f"{layout.passage + layout.sequel} tokens of one document."
            )
        if not pairs:
            continue
        if len(filler) < (length // len(KINDS) if mixed else length - layout.sequel):
            result.notes.append(
                f"{drawn.source} gives {len(filler):,} tokens of filler for the gain, so they repeat at {length:,}."
            )
        base = _trials(ctx.base, ctx, kind, pairs, filler, ctx.base.window)
        if mixed:
            own = mixed[kind]
        elif model.identity == ctx.base.identity and model.reads(length) <= length - layout.far:
            own = [each | {"with": each["without"]} for each in base]  # cropping leaves it no passage
        else:
            own = _trials(model, ctx, kind, pairs, filler, length)
        about = {"length": length, "kind": kind}
        trials = [
            about | ours | {f"base_{key}": value for key, value in theirs.items()}
            for ours, theirs in zip(own, base, strict=True)
        ]
        row = about | _row(trials) | {"copies_left_out": drawn.copies}
        figures, failures = _judged(row, settings)
        result.results.append(row)
        result.trials.extend(trials)
        result.figures.extend(figures)
        result.failures.extend(failures)
        if row["share"] is None:
            result.notes.append(f"The base shows no clear gain from a passage of {kind}, so that gate cannot fail.")
    return result
