"""`longctx report`: gather what a run has written so far."""

from pathlib import Path

from longctx.metrics import read_rows
from longctx.report.page import write_page
from longctx.report.record import StageRecord
from longctx.store.folder import DEFAULT_RUN_DIR, SEARCH, read_search, run_status


def write_report(run_dir: str | Path = DEFAULT_RUN_DIR, out: str | Path | None = None) -> Path:
    """Write `report.html` and its PNG plots for a run, finished or not, or for a search's checkpoint."""
    root = Path(run_dir)
    if (root / SEARCH).exists():
        records = [StageRecord("search", "not gated", None, read_search(root), read_rows(root / "metrics.jsonl"))]
    else:
        records = [
            StageRecord(
                s.name, s.state, s.verdict, read_search(root / s.name), read_rows(root / s.name / "metrics.jsonl")
            )
            for s in run_status(root)
        ]
    # A name such as <b>x</b> is two folders, so the title is the path as it was given.
    return write_page(str(run_dir), records, Path(out or root / "report"))
