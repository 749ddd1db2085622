"""Fine-tune on conversations, and check that the long window survived it."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from longctx import files
from longctx.data import survey
from longctx.data.chat import turn_ender
from longctx.data.conversations import Conversations
from longctx.data.corpus import Corpus
from longctx.data.mixture import Mixture
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.phases import gating, training
from longctx.phases.base import Base
from longctx.phases.workspace import Workspace
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def _with_template(work: Workspace) -> Workspace:
    if template := work.recipe.finetune.chat_template:
        work = replace(work, splits=copy.copy(work.splits))
        work.splits.tokenizer = copy.deepcopy(work.tokenizer)
        work.tokenizer.chat_template = files.read_text(Path(template))
    return work


def conversations(work: Workspace) -> Splits:
    settings = work.recipe.finetune
    if settings.data is None:
        raise LongctxError("The finetune stage needs conversations. Name them with --set finetune.data=FILE.")
    source: dict[str, Any] = {"source": settings.data, "more": (), "weights": (), "column": settings.column}
    source |= {"subset": None, "split": None, "revision": None, "rules": settings.rules}
    return Splits(work.recipe.data.model_copy(update=source), _with_template(work).tokenizer, chat=True)


def texts(work: Workspace) -> list[Corpus]:
    return [*work.texts(), conversations(work).train]


def _mixture(work: Workspace, base_window: int, window: int) -> tuple[Mixture, Corpus | Conversations]:
    """And the held-out conversations."""
    settings, splits = work.recipe.finetune, conversations(work)
    target = window if window > base_window else None
    mixture = replace(training.mixture_for(work, settings.train, settings.gate, base_window, target), chat=splits.train)
    if settings.rules == 1:
        splits.validation.require(max(mixture.lengths), "a validation window")
        return mixture, splits.validation
    return replace(mixture, whole=Conversations(splits.train, window)), Conversations(splits.validation, window)


def check(work: Workspace, base: Base, window: int) -> None:
    work = _with_template(work)
    mixture, _ = _mixture(work, base.original_window, window)
    training.check_training(work, mixture, base)
    console.say("\n".join(survey.lines(survey.listing(conversations(work)))))
    if mixture.whole:
        console.say(mixture.whole.describe())
    if (ender := turn_ender(work.tokenizer)) not in work.tokenizer.get_added_vocab():
        console.say(f"Warning: the template ends a turn with {ender!r}, which is no token, so no server stops on it.")
    gating.check(work, base, window)


def run(work: Workspace, parent: Checkpoint) -> Verdict:
    work, before = _with_template(work), parent.manifest
    mixture, held_out = _mixture(work, before.base_window, before.window)
    if not work.has_checkpoint:
        model = training.fit(work, lambda: training.start_from(work, parent), mixture, before.factors, held_out)
        # The short set was searched for the weights as they were, so it is not carried over.
        work.save(model, work.manifest(parent, mixture.short_share < 1, short_factors=None))
        del model
    return gating.gate(work, trained_on=mixture.window_kind)
