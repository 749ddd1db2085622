"""`longctx report`: gather what a run has written so far."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import tables
from longctx.errors import LongctxError
from longctx.metrics import read_rows
from longctx.report.page import PAGE, is_report, write_page
from longctx.report.record import StageRecord
from longctx.store.folder import COMPARISON, DEFAULT_RUN_DIR, MANIFEST, METRICS, SEARCH, RunFolder, read_search
from longctx.store.outcome import summarise


def _title(model: dict[str, Any], target: int) -> str:
    source = model.get("source") or f"A new {model.get('type', 'llama')} model"
    name = Path(source).name if Path(source).is_absolute() else source
    return f"{name} to {target:,} tokens" if target else name


def _comparison(root: Path, records: Sequence[StageRecord]) -> dict[str, Any] | None:
    """Only while it is about weights that the run still has."""
    if not (root / COMPARISON).exists():
        return None
    found = files.read_record(root / COMPARISON, "Move it away and run longctx compare again.")
    current = [each.verdict.checkpoint_digest for each in records if each.verdict and each.state != "outdated"]
    return found if found["checkpoint_digest"] in current else None


def write_report(run_dir: str | Path = DEFAULT_RUN_DIR, out: str | Path | None = None) -> Path:
    """Write `report.html` and its PNG plots for a run, finished or not, or for a search's checkpoint."""
    root = files.user_path(run_dir)
    folder = files.user_path(out or root / "report")
    if (folder / PAGE).exists() and not is_report(folder / PAGE):
        raise LongctxError(f"{folder / PAGE} is not a longctx report, so it is left alone. Choose another --out.")
    if search := read_search(root) if (root / SEARCH).exists() else None:
        records = [StageRecord("search", "not gated", None, search, read_rows(root / METRICS))]
        settings = files.read_record(root / MANIFEST)["settings"] if (root / MANIFEST).exists() else {}
        target, summary = search["length"], None
    else:
        run = RunFolder(root)
        stages = run.status()
        records = [
            StageRecord(s.label, s.state, s.verdict, read_search(root / s.name), read_rows(root / s.name / METRICS))
            for s in stages
        ]
        settings = tables.merge(run.remembered()["table"], run.remembered()["overrides"])
        target, summary = max(each.stage.target for each in stages), summarise(run, stages)
    return write_page(_title(settings.get("model", {}), target), records, folder, _comparison(root, records), summary)
