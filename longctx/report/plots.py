"""The plots of searches and training. Each function returns None while the run has nothing for it to show."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longctx.report.record import StageRecord

Stages = Sequence[StageRecord]
_COLOURS = {"unscaled": "#999999", "PI": "#E69F00", "NTK": "#009E73", "YaRN": "#CC79A7", "searched": "#0072B2"}
_DRILLS_AVERAGED = 15


def _panels(stages: Stages, ylabel: str, xlabel: str) -> tuple[Figure, Iterator[tuple[StageRecord, Axes]]]:
    columns = min(len(stages), 4 if len(stages) == 4 else 3)
    rows = -(-len(stages) // columns)
    figure = Figure(figsize=(max(6.0, min(11.0, 4.0 * columns)), 3.1 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(stages))]
    for index, (stage, axis) in enumerate(zip(stages, axes, strict=True)):
        axis.set(title=stage.name, xlabel=xlabel, ylabel="" if index % columns else ylabel)
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, zip(stages, axes, strict=True)


def _short(value: float, _position: Any = None) -> str:
    return f"{value / 1000:,.4g}k" if abs(value) >= 10_000 else f"{value:,.4g}"


def _log_y(axis: Axes) -> None:
    low, high = axis.dataLim.intervaly
    if high > 4 * low:
        axis.set_yscale("log")
        axis.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        axis.yaxis.set_minor_formatter(ticker.NullFormatter())
        axis.yaxis.set_major_formatter(_short)


def _line(axis: Axes, x: Any, y: Any, method: str) -> None:
    """The searched line is wide and lies underneath, so that a baseline that it follows still shows."""
    width, order = (3.6, 2) if method == "searched" else (1.3, 3)
    axis.plot(x, y, label=method, color=_COLOURS.get(method, "#D55E00"), linewidth=width, zorder=order)


def _legend(figure: Figure) -> Figure:
    found = {label: line for axis in figure.axes for line, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    figure.legend(found.values(), found, loc="outside upper center", ncols=len(found), frameon=False)
    return figure


def _perplexity(stages: Stages, cumulative: bool) -> Figure | None:
    if not (compared := [stage for stage in stages if stage.search and stage.search["results"]]):
        return None
    figure, panels = _panels(compared, "Perplexity", "Length, tokens" if cumulative else "Position in the window")
    for stage, axis in panels:
        assert stage.search is not None
        axis.set_title(f"{stage.name}\n{stage.search['windows']['report']} windows", fontsize=10)
        for row in stage.search["results"]:
            losses, counts = np.array(row["loss_by_position"]), np.array(row["tokens_by_position"])
            ends = (np.arange(len(counts)) + (1 if cumulative else 0.5)) * stage.search["length"] / len(counts)
            means = losses.cumsum() / counts.cumsum().clip(1) if cumulative else losses / counts.clip(1)
            _line(axis, ends[counts > 0], np.exp(means[counts > 0].clip(max=30)), row["method"])
        axis.xaxis.set_major_formatter(_short)
        axis.locator_params("x", nbins=5)
        _log_y(axis)
    return _legend(figure)


def perplexity_by_length(stages: Stages) -> Figure | None:
    return _perplexity(stages, cumulative=True)


def perplexity_by_position(stages: Stages) -> Figure | None:
    return _perplexity(stages, cumulative=False)


def factors(stages: Stages) -> Figure | None:
    if not (searched := [stage for stage in stages if stage.search]):
        return None
    figure, panels = _panels(searched, "Factor", "Rotary pair, fastest first")
    for stage, axis in panels:
        assert stage.search is not None
        for method, found in {**stage.search["baselines"], "searched": stage.search["factors"]}.items():
            if method != "unscaled":
                _line(axis, range(len(found["factors"])), found["factors"], method)
        winner, scale = stage.search["winner"], stage.search["factors"]["attention_scale"]
        kept = "" if winner == "searched" else f", kept {winner}"
        axis.set_title(f"{stage.name}{kept}\nattention scale {scale:.3f}", fontsize=10)
        axis.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        _log_y(axis)
    return _legend(figure)


def search_progress(stages: Stages) -> Figure | None:
    if not (searching := [stage for stage in stages if stage.series("search", "loss")[0]]):
        return None
    figure, panels = _panels(searching, "Loss", "Seconds of scoring")
    for stage, axis in panels:
        seconds, losses = stage.series("search", "loss", by="seconds")
        axis.step(seconds, np.minimum.accumulate(losses), where="post", color="#0072B2", label="best so far")
        axis.plot(seconds, losses, "o", color="#56B4E9", markersize=4, label="a generation's leader")
        axis.ticklabel_format(axis="y", useOffset=False)
    return _legend(figure)


def _share_axis(axis: Axes) -> Axes:
    right = axis.twinx()
    right.set(ylim=(-0.03, 1.03), yticks=(0, 0.5, 1))
    right.spines["top"].set_visible(False)
    return right


def training(stages: Stages) -> Figure | None:
    if not (trained := [stage for stage in stages if stage.series("train", "loss")[0]]):
        return None
    figure, panels = _panels(trained, "Loss", "Step")
    for stage, axis in list(panels):
        axis.plot(*stage.series("train", "loss"), color="#56B4E9", linewidth=0.6, label="training loss")
        axis.plot(
            *stage.series("train", "validation_loss"),
            "o-",
            color="#0072B2",
            markersize=3,
            label="validation loss",
        )
        drills = stage.series("train", "drill_accuracy")
        if drills[0]:  # one drill a step is noisy, so it is a running mean
            span = min(len(drills[0]) // 3 + 1, _DRILLS_AVERAGED)
            mean = np.convolve(drills[1], np.ones(span) / span, "valid")
            _share_axis(axis).plot(drills[0][span - 1 :], mean, color="#D55E00", label="drill accuracy (right)")
        if (accuracy := stage.series("train", "passkey_accuracy"))[0]:
            _share_axis(axis).plot(*accuracy, "s--", color="#D55E00", markersize=3, label="passkey accuracy (right)")
    return _legend(figure)


def short_inputs(stages: Stages) -> Figure | None:
    measured = next((stage.verdict.perplexity for stage in stages if stage.verdict and stage.verdict.perplexity), None)
    if not measured:
        return None
    names = {"base": "base"} | {
        f"{when}_{which}": f"{which} set, {when} recovery"
        for which in ("long", "short")
        for when in ("before", "after")
    }
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axis, colours = figure.add_subplot(), ["#999999", "#9ecae1", "#0072B2", "#a1d9c5", "#009E73"]
    axis.bar_label(
        axis.barh(list(names.values()), [measured[key] for key in names], color=colours), fmt="%.4g", padding=3
    )
    axis.axvline(measured["base"], color="#555555", linewidth=0.8, linestyle=":")
    axis.set_xlabel("Perplexity at the base's window")
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    return figure
