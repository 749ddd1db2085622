"""Which model a run stands for, and whether it can ship. `status`, `export` and `clean` all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longctx import files
from longctx.config.stage import PRETRAIN, Stage
from longctx.errors import LongctxError
from longctx.runtime import console
from longctx.store.folder import CHECKPOINT, RUN, SUPERSEDED, RunFolder, StageStatus
from longctx.store.lineage import SETTINGS
from longctx.store.verdict import VERDICT, Verdict


@dataclass(frozen=True)
class Summary:
    headline: str
    verdict: Verdict | None
    """The gate that the headline is about."""
    result: Path | None
    """The checkpoint that the run folder means."""
    remark: str = ""
    """Why that is not simply the last stage's, or why there is none."""


def reserve(folder: RunFolder, stages: Sequence[StageStatus]) -> StageStatus | None:
    """Until every stage has passed again, the furthest model in `superseded/` that passed. Of equals, the newest."""
    if all(each.verdict and each.finished and each.verdict.passed for each in stages):
        return None
    found = []
    for path in folder.path.glob(f"{SUPERSEDED}/*/*/{VERDICT}"):
        stage, number = Stage.named(path.parent.name), path.parent.parent.name
        if stage and stage != PRETRAIN and number.isdecimal() and any(path.parent.glob(f"{CHECKPOINT}/*.safetensors")):
            verdict = Verdict.read(path.parent)
            if verdict and verdict.passed and stage.kind in {each.stage.kind for each in stages}:
                found.append((stage, int(number), StageStatus(stage.name, "passed", path.parent / CHECKPOINT, verdict)))
    return max(found, key=lambda each: each[:2])[-1] if found else None


def _window(status: StageStatus) -> int:
    return status.verdict.window if status.verdict else 0


def _result(folder: RunFolder, stages: Sequence[StageStatus]) -> tuple[Path | None, str]:
    last = next((each for each in reversed(stages) if each.usable), None)
    later = stages[stages.index(last) + 1 :] if last else stages
    failed = next((each for each in later if each.state == "failed"), None)
    begun = next((each for each in later if each.state != "pending"), None)
    # An outdated stage still holds the model that it passed with, until it is done again.
    kept = [each for each in later if each.state == "outdated" and each.verdict and each.verdict.passed]
    spare = reserve(folder, stages) if later else None
    earlier = max(filter(None, [spare, *kept]), key=lambda each: (each.stage, each is not spare), default=None)
    if earlier and (not last or failed or (earlier.stage > last.stage and _window(earlier) >= _window(last))):
        return (
            earlier.checkpoint,
            f"Until {later[-1].label} passes, the run means the last model that did: {earlier.checkpoint}.",
        )
    if last is None:
        return None, f"No stage of {folder.path} has passed. Name a stage's checkpoint, or finish the run."
    if failed:
        return None, (
            f"{failed.name} failed its gate, so {folder.path} has no result. To use that model anyway, name "
            f"{failed.checkpoint}. The last one that passed is {last.checkpoint}."
        )
    if begun and last.stage == PRETRAIN:
        state = f"{begun.name} is {begun.state}, so {folder.path} holds only its base."
        return None, f"{state} Finish it, or name {last.checkpoint}."
    return last.checkpoint, f"{later[-1].name} is still to run, so {folder.path} means {last.label}." if later else ""


def summarise(folder: RunFolder, stages: Sequence[StageStatus]) -> Summary:
    result, remark = _result(folder, stages)
    failed = next((each for each in stages if each.state == "failed" and not each.usable), None)
    waiting = [each.label for each in stages if not each.finished]
    shown = failed or next((each for each in reversed(stages) if each.finished), None)
    verdict = shown.verdict if shown else None
    if shown and verdict and verdict.deferred and not waiting:
        headline = f"UNFINISHED: the gate of {shown.label} is deferred, so nothing has been measured."
    elif shown and verdict and (failed or not (waiting or verdict.passed)):
        accepted = ", which was accepted" * verdict.accepted
        headline = f"FAILED: {shown.label} failed its gate{accepted}: {'; '.join(verdict.failures)}."
    elif waiting or not (shown and verdict):
        headline = f"UNFINISHED: {' and '.join(waiting)} {'is' if len(waiting) == 1 else 'are'} still to run."
    elif verdict.gated:
        headline = f"PASSED: the model passed every gate of {shown.label} at {verdict.window:,} tokens."
    else:
        headline = f"MEASURED: {shown.label} has no gate to pass, at {verdict.window:,} tokens."
    verdict = None if verdict and verdict.deferred else verdict
    is_another = result is not None and result != (shown and shown.checkpoint)
    return Summary(" ".join([headline, *[remark] * bool(is_another and remark)]), verdict, result, remark)


def resolve_checkpoint(source: str | Path) -> str:
    """A run folder means its result, and a stage's folder its checkpoint."""
    path = files.user_path(source)
    if not (path / RUN).exists():
        return str(path / CHECKPOINT if (path / SETTINGS).exists() else path if path.exists() else source)
    summary = summarise(RunFolder(path), RunFolder(path).status())
    if summary.result is None:
        raise LongctxError(summary.remark)
    if summary.remark:
        console.say(summary.remark)
    return str(summary.result)
