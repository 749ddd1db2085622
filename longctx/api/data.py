"""`longctx data`."""

from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import recipes
from longctx.config.recipes import Data, Overrides
from longctx.config.sections.data import DataSettings
from longctx.data import survey
from longctx.data.sources import open_sources
from longctx.data.splits import Splits
from longctx.examples.conversations import Conversations
from longctx.model import build
from longctx.phases.base import Base
from longctx.runner.request import Request


def _holds_conversations(settings: DataSettings) -> bool:
    split = next(iter(open_sources(settings)[0].splits.values()))
    first = next((each for each in split.documents() if each.conversation or each.ids is not None or each.blocks), None)
    return first is not None and first.conversation is not None


def describe_data(
    source: Data,
    model: str | Path,
    *,
    target: int | str | None = None,
    recipe: str | Path | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """What a run would read from `source`, which holds text or conversations. It loads no weights.

    Lengths are set against `target`, by default the model's window.
    """
    request = Request.build(recipe, model, source, overrides, usual="adopt" if target is None else "distil")
    whole, settings = request.recipe, request.recipe.data
    build.import_packages(whole.model.imports)
    base = Base.adopt(whole, request.model_source() or "")
    window = base.window if target is None else recipes.exact(recipes.target(target, "--target"), base.window)
    if whole.finetune.chat_template:
        base.tokenizer.chat_template = files.read_text(Path(whole.finetune.chat_template))
    own_column = "column" in whole.finetune.model_fields_set
    chat = own_column or _holds_conversations(settings)
    if chat and (own_column or settings.column == "text"):
        settings = settings.model_copy(update={"column": whole.finetune.column})
    splits = Splits(settings, base.tokenizer, chat)
    corpora = {role: getattr(splits, role) for role in ("train", "validation", *["test"] * (not chat))}
    notes, example = [note for each in splits.each for note in each.notes], None
    for each in splits.each:
        for role, split in each.source.splits.items():
            if each.given(role).is_cut:
                key = "train_tokens" if role == "train" else "eval_tokens"
                notes.append(f"Reading of {split.name} stops at data.{key}, so its later documents are not used.")
    if chat:
        conversations = Conversations(splits.train, window)
        notes.append(conversations.describe())
        example = survey.marked(splits.train, conversations.usable[0], base.tokenizer)
    else:
        share = splits.train.sizes[splits.train.sizes >= window].sum() / len(splits.train)
        notes.append(f"{share:.0%} of the training tokens are in documents of at least {window:,} tokens.")
    sources = survey.listing(splits)
    return {
        "sources": sources,
        "listing": survey.lines(sources, None),
        "chat": chat,
        "target": window,
        "splits": {role: {"tokens": len(each), "documents": len(each.sizes)} for role, each in corpora.items()},
        "lengths": survey.lengths(splits.train, window),
        "notes": notes,
        "example": example,
    }
