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


def _right(found: Sequence[Result], name: str, length: int) -> list[bool]:
    trials = (trial for each in found if each.name == name for trial in each.trials)
    return [trial["correct"] for trial in trials if trial["length"] == length]


def _far_text(results: Results, length: int) -> list[str]:
    rows = [row for each in results[RESULT] if each.name == "context" for row in each.results]
    shares = [f"{row['share']:.0%} on {row['kind']}" for row in rows if row["share"] is not None]
    sentences = [f"From a far passage, the result keeps this much of the base's gain: {' and '.join(shares)}."] * bool(
        shares
    )
    poor = [each for each in results[YARN] if each.name == "context" and any("without" in f for f in each.failures)]
    sentences += ["YaRN's gain is no merit: it is poor without the passage."] * bool(poor)
    if asked := _right(results[RESULT], "questions", length):
        counts = (sum(_right(results[label], "questions", length)) for label in (RESULT, YARN, CROPPED))
        nearby = next(each.results[0]["base"]["correct"] for each in results[RESULT] if each.name == "questions")
        sentences.append(
            "Of {} questions the result answers {}, YaRN {} and the cropped base {}. ".format(len(asked), *counts)
            + f"With each document alone, the base answers {nearby}."
        )
    return sentences


def _recalls_more(ours: list[bool], theirs: list[bool]) -> bool:
    """A one-sided sign test on the questions that just one of the two got right."""
    wins, losses = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((ours, theirs), (theirs, ours)))
    return wins > losses and bool(binomtest(wins, wins + losses, alternative="greater").pvalue < _LEVEL)


def _mean_kl(found: Sequence[Result]) -> float:
    values = [row["kl"] for each in found if each.name == "drift" for row in each.results]
    return sum(values) / len(values)


def judge(results: Results, length: int) -> dict[str, Any]:
    ours, sentences, beats = _right(results[RESULT], "recall", length), _far_text(results, length), {}
    for label, name in ((YARN, "free YaRN"), (CROPPED, "the base cropped to its window")):
        theirs = _right(results[label], "recall", length)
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
