"""`longctx clean`: free what a run no longer needs. Nothing here imports torch."""

import re
from pathlib import Path
from typing import Any

from longctx import files
from longctx.store.folder import DEFAULT_RUN_DIR, STATE, SUPERSEDED, RunFolder
from longctx.store.locks import lock
from longctx.store.outcome import reserve

_SNAPSHOT = re.compile(r"(damaged-)?(search|train|gate)-\d{8}|\.(search|train|gate)\.partial")


def clean_run(run_dir: str | Path = DEFAULT_RUN_DIR, *, superseded: bool = False) -> dict[str, Any]:
    """Remove the snapshots of passed stages and, if asked, of superseded ones with their weights.

    Only what longctx wrote goes. Checkpoints in use, verdicts, searches and metrics stay, and so does the last
    model that passed, until its replacement has.
    """
    folder = RunFolder(files.user_path(run_dir))
    stages = folder.status()
    with lock(folder.path):
        states = [folder.of(each.stage) / STATE for each in stages if each.usable]
        states += folder.path.glob(f"{SUPERSEDED}/*/*/{STATE}") if superseded else []
        doomed = [path for state in states for path in sorted(state.glob("*")) if _SNAPSHOT.fullmatch(path.name)]
        kept = reserve(folder, stages)
        weights = sorted(folder.path.glob(f"{SUPERSEDED}/*/*/checkpoint/model*.safetensors")) if superseded else []
        doomed += [path for path in weights if not (kept and path.parent == kept.checkpoint)]
        before = files.size(folder.path)
        for path in doomed:
            files.remove(path)
        after = files.size(folder.path)
    return {"removed": [str(path) for path in doomed], "freed_bytes": before - after, "bytes": after}
