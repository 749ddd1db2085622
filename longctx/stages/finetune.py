"""Fine-tune on conversations, and check that the long window survived it."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from longctx import files
from longctx.data import survey
from longctx.data.chat import last_closing, turn_ender
from longctx.data.corpus import Corpus
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.examples.conversations import Conversations
from longctx.examples.mixture import Mixture
from longctx.phases import gating, training
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def _with_template(ctx: StageContext) -> StageContext:
    if template := ctx.recipe.finetune.chat_template:
        ctx = replace(ctx, splits=copy.copy(ctx.splits))
        ctx.splits.tokenizer = copy.deepcopy(ctx.tokenizer)
        ctx.tokenizer.chat_template = files.read_text(Path(template))
    return ctx


def conversations(ctx: StageContext) -> Splits:
    settings = ctx.recipe.finetune
    if settings.data is None:
        raise LongctxError("The finetune stage needs conversations. Name them with --set finetune.data=FILE.")
    source: dict[str, Any] = {"source": settings.data, "more": (), "weights": (), "column": settings.column}
    source |= {"subset": None, "split": None, "revision": None, "rules": settings.rules}
    return Splits(ctx.recipe.data.model_copy(update=source), _with_template(ctx).tokenizer, chat=True)


def texts(ctx: StageContext) -> list[Corpus]:
    return [*ctx.texts(), conversations(ctx).train]


def _mixture(ctx: StageContext, base_window: int, window: int) -> tuple[Mixture, Corpus | Conversations]:
    """And the held-out conversations."""
    settings, splits = ctx.recipe.finetune, conversations(ctx)
    target = window if window > base_window else None
    mixture = replace(training.mixture_for(ctx, settings.train, settings.gate, base_window, target), chat=splits.train)
    if settings.rules == 1:
        splits.validation.require(max(mixture.lengths), "a validation window")
        return mixture, splits.validation
    return replace(mixture, whole=Conversations(splits.train, window)), Conversations(splits.validation, window)


def check(ctx: StageContext, base: Base, window: int) -> None:
    ctx = _with_template(ctx)
    mixture, _ = _mixture(ctx, base.original_window, window)
    training.check_training(ctx, mixture, base)
    console.say("\n".join(survey.lines(survey.listing(conversations(ctx)))))
    if mixture.whole:
        console.say(mixture.whole.describe())
    if not last_closing(ctx.tokenizer):
        console.say("Warning: the template puts nothing after a last answer, so only earlier ones teach it to stop.")
    elif (ender := turn_ender(ctx.tokenizer)) not in ctx.tokenizer.get_added_vocab():
        console.say(f"Warning: the template ends a turn with {ender!r}, which is no token, so no server stops on it.")
    gating.check(ctx, base, window)


def run(ctx: StageContext, parent: Checkpoint) -> Verdict:
    ctx, before = _with_template(ctx), parent.manifest
    mixture, held_out = _mixture(ctx, before.base_window, before.window)
    if not ctx.has_checkpoint:
        model = training.fit(ctx, lambda: training.start_from(ctx, parent), mixture, before.factors, held_out)
        # The short set was searched for the weights as they were, so it is not carried over.
        ctx.save(Trained(model), ctx.manifest(parent, mixture.short_share < 1, short_factors=None))
        del model
    return gating.gate(ctx, trained_on=mixture.window_kind)
