"""What a changed setting or text means for a stage that has begun: nothing, phases to redo, or a refusal."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from longctx import files
from longctx.config import tables
from longctx.config.schema import Recipe
from longctx.config.stage import Stage
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.runtime import console
from longctx.store.folder import STATE, RunFolder
from longctx.store.lineage import CHAT_READING, ROLES, Origin
from longctx.store.snapshots import damage, phase_of, snapshots_in
from longctx.store.verdict import Verdict

_MOST_NAMED = 8


def listed(changes: Sequence[str]) -> str:
    more = f"; and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
    return "; ".join(changes[:_MOST_NAMED]) + more


def new_origin(
    stage: Stage, recipe: Recipe, parent: Stage | None, parent_digest: str | None, texts: Sequence[Corpus]
) -> Origin:
    fingerprints = [corpus.fingerprint for corpus in texts]
    name, tracker_id = parent.name if parent else None, secrets.token_hex(8)
    return Origin(name, parent_digest, fingerprints, tracker_id, stage.inputs(recipe), chat_reading=CHAT_READING)


def refuse_another_model(stored: Origin, stage: Stage, recipe: Recipe, folder: Path) -> None:
    changes = [text for key, text in stored.changes(stage.inputs(recipe)).items() if key.startswith("model.")]
    if changes:
        raise LongctxError(
            f"{folder} was started with another model: {listed(changes)}. Go back to it, or use another --run-dir."
        )


def updated(
    stored: Origin, stage: Stage, recipe: Recipe, texts: Callable[[], Sequence[Corpus]], folder: Path
) -> Origin:
    """The origin under today's recipe. Text may change only by a setting that asks for it, never by accident.

    Deferring a gate that has run changes nothing, so it neither loses a pass nor hides a failure.
    """
    settings = stage.inputs(recipe)
    changed = stored.changes(settings)
    fingerprints = [corpus.fingerprint for corpus in texts()]
    reread = any(key.startswith("data.") and key not in ("data.source", "data.more") for key in changed)
    other_chats = any(
        key in changed for key in ("finetune.data", "finetune.column", "finetune.chat_template", "finetune.rules")
    )
    differing = [
        role
        for role, then, now in zip(ROLES, stored.data, fingerprints, strict=False)
        if then != now and not reread and not (role == "chat" and other_chats)
    ]
    if differing == ["chat"] and stored.chat_reading < CHAT_READING and recipe.finetune.rules > 1:
        console.say(
            f"Warning: the conversations of {folder} read differently now. Either the release that began it "
            "misread some, or the file has changed. Its training is kept, and any more uses them as they read now."
        )
        return replace(stored, settings=settings)
    if differing:
        raise LongctxError(
            f"The text has changed since {folder} was started: its {differing[0]} part differs. Restore it, name its "
            "new place with --data, or use another folder."
        )
    now = replace(stored, data=fingerprints, settings=settings, chat_reading=CHAT_READING)
    undeferred = replace(now, settings=tables.merge(settings, {stage.kind: {"gate": {"deferred": False}}}))
    has_run = (verdict := Verdict.read(folder)) is not None and not verdict.deferred
    return undeferred if has_run and not stored.first_outdated(stage, undeferred) else now


def outdated_phase(folder: RunFolder, stage: Stage, changed: Mapping[Stage, Origin]) -> str | None:
    return folder.origin(stage).first_outdated(stage, changed[stage]) if stage in changed else None


def abandoned(folder: RunFolder, before: Sequence[Stage], now: Sequence[Stage]) -> list[Stage]:
    """When the targets change: the extensions that lead to none of the new ones, and whatever was built on them."""
    targets, found = {stage.target for stage in now}, list[Stage]()
    if not before or {stage.target for stage in before} == targets:
        return []
    for stage in folder.started():
        astray = stage.target not in targets and (stage.target > max(targets) or not folder.status_of(stage).usable)
        if astray or Stage.named(folder.origin(stage).parent or "") in found:
            found.append(stage)
    return found


def keeps_weights(folder: RunFolder, stage: Stage, changed: Mapping[Stage, Origin]) -> bool:
    """Whether at most its gate is left to do, unless it starts afresh."""
    return bool(folder.status_of(stage).checkpoint) and outdated_phase(folder, stage, changed) in (None, "gate")


def pending(
    folder: RunFolder, stages: Sequence[Stage], changed: Mapping[Stage, Origin], gone: Sequence[Stage]
) -> dict[Stage, bool]:
    """The stages that have work to do, and for each whether it will start afresh."""
    found, new_weights = {}, set[Stage]()
    there = {*stages, *(each for each in folder.started() if each not in gone and folder.status_of(each).usable)}
    for stage in stages:
        status, phase = folder.status_of(stage), outdated_phase(folder, stage, changed)
        if not (afresh := stage in gone or status.state in ("pending", "outdated")):
            parent = Stage.named(folder.origin(stage).parent or "")
            newest = max(each for each in there if each < stage) if stage.follows else parent
            afresh = bool(parent and newest and (newest in new_weights or newest > parent))
        if afresh or phase or not status.finished:
            found[stage] = afresh
        if afresh or not keeps_weights(folder, stage, changed):
            new_weights.add(stage)
    return found


def apply(folder: RunFolder, changed: Mapping[Stage, Origin], gone: Sequence[Stage], chosen: Sequence[Stage]) -> None:
    """Move what is outdated to `superseded/`, and store the new origins."""
    if gone:
        console.say(f"The target has changed, so {' and '.join(map(str, gone))} will be kept in superseded/.")
        folder.set_aside([folder.of(stage) for stage in reversed(gone)])
    for stage, now in changed.items():
        stored = folder.origin(stage)
        if phase := stored.first_outdated(stage, now):
            when = "It is done again" if stage in chosen else "When it is next run, it is done again"
            console.say(
                f"{stage} has other settings: {listed(list(stored.changes(now.settings).values()))}. "
                f"{when} from its {phase} phase on, and what that outdates moves to superseded/."
            )
            folder.reopen(stage, phase)
        if now != stored:
            now.write(folder.of(stage), stage)


def rewind(folder: RunFolder, name: str) -> None:
    """Make the snapshot that `--resume-from` names the newest thing in its stage."""
    kept = {
        path: stage
        for stage in folder.started()
        for phase in stage.phases
        for path in snapshots_in(folder.of(stage) / STATE, phase)
    }
    meant = (files.user_path(name).resolve(), (folder.path / name).resolve())
    found = [path for path in kept if path.resolve() in meant] or [path for path in kept if path.name == name]
    if not found:
        listing = ", ".join(map(str, list(kept)[-12:])) or "none"
        raise LongctxError(f"--resume-from: no snapshot {name} in {folder.path}. It has: {listing}.")
    snapshot, stage = found[-1], kept[found[-1]]
    if problem := damage(snapshot):
        raise LongctxError(problem)
    if later := [each for each in folder.started() if folder.origin(each).parent == stage.name]:
        raise LongctxError(f"Cannot go back to {snapshot}: {later[0]} was built on {stage}. Remove it first.")
    folder.reopen(stage, phase_of(snapshot), keep_until=snapshot)
