"""What a run reads, for a person to check before it trains."""

import itertools
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.data.corpus import Corpus
from longctx.data.splits import Splits

_SHARES_OF_THE_TARGET = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2)
_ROLES = ("train", "validation", "test")


def listing(splits: Splits) -> list[dict[str, Any]]:
    """Each source's files. It reads none of them."""
    weights = splits.settings.weights or [None] * len(splits.each)
    return [
        {"source": source.name, "weight": weight, "revision": source.revision, "left_out": source.left_out}
        | {"files": {role: source.splits[role].files for role in _ROLES if role in source.splits}}
        for source, weight in zip((each.source for each in splits.each), weights, strict=True)
    ]


def _named(names: list[str], most: int | None) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if most and len(names) > most else "")


def lines(sources: list[dict[str, Any]], most: int | None = 6) -> list[str]:
    """With up to `most` names on a line."""
    found = []
    for source in sources:
        about = [f"{key} {source[key]}" for key in ("weight", "revision") if source[key]]
        found.append(", ".join([f"Text: {source['source']}", *about]))
        found += [f"  {role}: {_named(names, most)}" for role, names in source["files"].items()]
        for reason in dict.fromkeys(source["left_out"].values()):
            names = [name for name, why in source["left_out"].items() if why == reason]
            found.append(f"  left out ({reason}): {_named(names, most)}")
    return found


def lengths(corpus: Corpus, target: int) -> list[dict[str, Any]]:
    """A histogram of the documents' lengths, with an edge at the target."""
    edges = sorted({0, *(int(share * target) for share in _SHARES_OF_THE_TARGET)})
    counts = np.bincount(np.searchsorted(edges, corpus.sizes) - 1, minlength=len(edges))
    labels = [
        f"{low + 1:,} to {high:,}" + " (the target)" * (high == target) for low, high in itertools.pairwise(edges)
    ]
    return [
        {"above": low, "label": label, "documents": int(count)}
        for low, label, count in zip(edges, [*labels, f"over {edges[-1]:,}"], counts, strict=True)
    ]


def marked(corpus: Corpus, index: int, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """One document's text, in runs that are scored or not."""
    places = np.arange(*corpus.starts[index : index + 2])
    runs = np.split(places, np.flatnonzero(np.diff(corpus.scored(places))) + 1)
    return [{"text": tokenizer.decode(corpus.ids(run)), "scored": bool(corpus.scored(run)[0])} for run in runs]
