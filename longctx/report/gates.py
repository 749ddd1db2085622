"""The gates' pictures, by length and depth, beside the base. Each is None while the run has nothing for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.figure import Figure

from longctx.report.plots import Stages

Trials = Sequence[dict[str, Any]]
_SUITE_BINS, _QUARTERS = 10, 4


def _last(stages: Stages, name: str) -> dict[str, Any] | None:
    verdicts = (stage.verdict for stage in reversed(stages) if stage.verdict and stage.state != "outdated")
    return next((each for verdict in verdicts for each in verdict.measurements if each["name"] == name), None)


def _binned(trials: Trials, bins: int) -> list[Trials]:
    return [[each for each in trials if min(int(each["depth"] * bins), bins - 1) == at] for at in range(bins)]


def _heat_map(rows: Sequence[tuple[str, Sequence[Sequence[int]]]], what: str, columns: Sequence[str] = ()) -> Figure:
    """A row has a label, and right answers and trials for each column. Unnamed columns divide the depth evenly."""
    right, tried = np.array([cells for _, cells in rows]).transpose(2, 0, 1)
    figure = Figure(figsize=(9, 1.0 + 0.4 * len(rows)), layout="constrained")
    axis, share = figure.add_subplot(), np.ma.masked_where(tried == 0, right / np.maximum(tried, 1))
    axis.pcolormesh(share, cmap=colormaps["RdYlBu"], vmin=-0.15, vmax=1.25, edgecolors="white", linewidth=1.5)
    for y, x in np.argwhere(tried):
        axis.text(x + 0.5, y + 0.5, f"{right[y, x]}/{tried[y, x]}", ha="center", va="center", fontsize=9)
    axis.set_yticks(np.arange(len(rows)) + 0.5, [label for label, _ in rows])
    if columns:
        axis.set_xticks(np.arange(len(columns)) + 0.5, columns)
    else:
        edges = np.arange(right.shape[1] + 1)
        axis.set_xticks(edges, [f"{share:.0%}" for share in edges / edges[-1]])
    axis.set_xlabel(f"Depth of the {what}, from the prompt's start")
    axis.invert_yaxis()
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)
    return figure


def _tally(trials: Trials, key: str = "correct") -> list[int]:
    return [sum(each[key] for each in trials), len(trials)]


def retrieval(stages: Stages) -> Figure | None:
    rows = []
    for name, verdict in ((stage.name, stage.verdict) for stage in stages if stage.verdict):
        for length in (row["length"] for row in verdict.results):
            trials = [each for each in verdict.trials if each["length"] == length and not each["control"]]
            rows.append((f"{name} at {length:,}", list(map(_tally, _binned(trials, _SUITE_BINS)))))
    return _heat_map(rows, "needle") if rows else None


def recall(stages: Stages) -> Figure | None:
    if not (found := _last(stages, "recall")):
        return None
    rows = [("base", found["results"][0]["base"]), *(("result", row) for row in found["results"])]
    return _heat_map(
        [(f"{who} at {row['length']:,}", row["by_depth"]) for who, row in rows if "by_depth" in row], "number"
    )


def questions(stages: Stages) -> Figure | None:
    if not (found := _last(stages, "questions")):
        return None
    depths = list(dict.fromkeys(each["depth"] for each in found["trials"]))
    groups = [[each for each in found["trials"] if each["depth"] == depth] for depth in depths]
    labels = {"base_correct": "base, document alone", "correct": f"result at {found['results'][0]['length']:,}"}
    rows = [(label, [_tally(group, key) for group in groups]) for key, label in labels.items()]
    return _heat_map(rows, "document", ["long documents" if depth is None else f"{depth:.0%}" for depth in depths])


def gain(stages: Stages) -> Figure | None:
    if not (found := _last(stages, "context")) or not found["results"]:
        return None
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for number, row in enumerate(found["results"], 1):
        axis = figure.add_subplot(1, len(found["results"]), number)
        trials = [each for each in found["trials"] if each["kind"] == row["kind"]]
        groups = list(filter(None, _binned(trials, _QUARTERS)))
        depths = np.array([np.mean([each["depth"] for each in group]) for group in groups])
        lines = (
            ("base_", "base, in its own window", "#999999", -0.01),
            ("", f"result at {row['length']:,}", "#0072B2", 0.01),
        )
        for who, label, colour, shift in lines:
            gains = [[each[f"{who}without"] - each[f"{who}with"] for each in group] for group in groups]
            errors = [1.96 * np.std(each) / np.sqrt(max(len(each) - 1, 1)) for each in gains]
            axis.errorbar(
                depths + shift, list(map(np.mean, gains)), errors, fmt="o-", color=colour, label=label, capsize=3
            )
        axis.axhline(0, color="#555555", linewidth=0.8)
        axis.set(title=row["kind"].capitalize(), xlim=(0, 1), xlabel="Depth in the far text; 0% is farthest back")
        axis.xaxis.set_major_formatter(ticker.PercentFormatter(1))
        axis.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Gain, nats a token")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
