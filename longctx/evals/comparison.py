"""Was the run worth it? The result beside what costs nothing: its base cropped to its window, and YaRN."""

from collections.abc import Mapping, Sequence
from typing import Any

from scipy.stats import binomtest

from longctx.evals.result import Result

CROPPED, YARN, RESULT = "base, cropped", "YaRN", "result"
_LEVEL = 0.05

Results = Mapping[str, Sequence[Result]]
"""Each model's results, by its label."""


def table(results: Results) -> list[list[str]]:
    """A header, then a row for each figure. A cell has the figure and its 95% interval."""
    cells = {
        label: {f.label: f.text + (f" ({f.interval})" if f.interval else "") for each in found for f in each.figures}
        for label, found in results.items()
    }
    return [["", *cells], *([name, *(own.get(name, "-") for own in cells.values())] for name in cells[RESULT])]


def _recalled(found: Sequence[Result], length: int) -> list[bool]:
    return [trial["correct"] for each in found for trial in each.trials if trial["length"] == length]


def _recalls_more(ours: list[bool], theirs: list[bool]) -> bool:
    """A one-sided sign test on the questions that just one of the two got right."""
    wins, losses = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((ours, theirs), (theirs, ours)))
    return wins > losses and bool(binomtest(wins, wins + losses, alternative="greater").pvalue < _LEVEL)


def _mean_kl(found: Sequence[Result]) -> float:
    values = [row["kl"] for each in found if each.name == "drift" for row in each.results]
    return sum(values) / len(values)


def judge(results: Results, length: int) -> dict[str, Any]:
    ours, sentences, beats = _recalled(results[RESULT], length), [], {}
    for label, name in ((YARN, "free YaRN"), (CROPPED, "the base cropped to its window")):
        theirs = _recalled(results[label], length)
        beats[label] = _recalls_more(ours, theirs)
        scores = f"{sum(ours)} against {sum(theirs)} of {len(ours)}"
        if beats[label]:
            sentences.append(f"At {length:,} tokens the result recalls more than {name}: {scores}.")
        else:
            caveat = ", which could be chance" if sum(ours) > sum(theirs) else ""
            sentences.append(f"On recall at {length:,} tokens the result is no better than {name}: {scores}{caveat}.")
    kl, free = _mean_kl(results[RESULT]), _mean_kl(results[YARN])
    verb = "stays closer to the base" if kl < free else "is no closer to the base"
    sentences.append(f"On short inputs it {verb} than YaRN: a mean KL of {kl:.4f} against {free:.4f}.")
    return {"better": all(beats.values()) and kl < free, "conclusion": sentences}
