"""What a changed setting or text means for a stage that has begun: nothing, phases to redo, or a refusal."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from longctx.config.schema import Recipe
from longctx.config.stage import Stage
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.store.lineage import ROLES, Origin

_MOST_NAMED = 8


def listed(changes: Sequence[str]) -> str:
    more = f"; and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
    return "; ".join(changes[:_MOST_NAMED]) + more


def new_origin(
    stage: Stage, recipe: Recipe, parent: Stage | None, parent_digest: str | None, texts: Sequence[Corpus]
) -> Origin:
    fingerprints = [corpus.fingerprint for corpus in texts]
    return Origin(
        parent.name if parent else None, parent_digest, fingerprints, secrets.token_hex(8), stage.inputs(recipe)
    )


def refuse_another_model(stored: Origin, stage: Stage, recipe: Recipe, folder: Path) -> None:
    changes = [text for key, text in stored.changes(stage.inputs(recipe)).items() if key.startswith("model.")]
    if changes:
        raise LongctxError(
            f"{folder} was started with another model: {listed(changes)}. Go back to it, or use another --run-dir."
        )


def updated(
    stored: Origin, stage: Stage, recipe: Recipe, texts: Callable[[], Sequence[Corpus]], folder: Path
) -> Origin:
    """The origin under today's recipe. Text may change only by a setting that asks for it, never by accident."""
    settings = stage.inputs(recipe)
    changed = stored.changes(settings)
    fingerprints = [corpus.fingerprint for corpus in texts()]
    reread = any(key.startswith("data.") and key not in ("data.source", "data.more") for key in changed)
    other_chats = any(
        key in changed for key in ("finetune.data", "finetune.column", "finetune.chat_template", "finetune.rules")
    )
    for role, then, now in zip(ROLES, stored.data, fingerprints, strict=False):
        if then != now and not reread and not (role == "chat" and other_chats):
            raise LongctxError(
                f"The text has changed since {folder} was started: its {role} part differs. Restore it, name its new "
                "place with --data, or use another folder."
            )
    return replace(stored, data=fingerprints, settings=settings)
