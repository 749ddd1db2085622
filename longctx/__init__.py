"""Give a RoPE language model a much longer context window, and prove that it works.

The names below are the Python API. Each is imported on first use, so that `longctx --help` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longctx.config.recipes import load_recipe as load_recipe
    from longctx.config.schema import Recipe as Recipe
    from longctx.errors import GateFailed as GateFailed
    from longctx.errors import LongctxError as LongctxError
    from longctx.pipeline.evaluate import evaluate_perplexity as evaluate_perplexity
    from longctx.pipeline.evaluate import evaluate_retrieval as evaluate_retrieval
    from longctx.pipeline.exporting import export_checkpoint as export_checkpoint
    from longctx.pipeline.folder import StageStatus as StageStatus
    from longctx.pipeline.folder import run_status as run_status
    from longctx.pipeline.ladder import run as run
    from longctx.pipeline.ladder import run_stage as run_stage
    from longctx.pipeline.planning import Plan as Plan
    from longctx.pipeline.planning import plan_run as plan_run
    from longctx.pipeline.reporting import write_report as write_report
    from longctx.pipeline.standalone import search_factors as search_factors
    from longctx.rope.factors import RopeFactors as RopeFactors
    from longctx.store.checkpoint import Checkpoint as Checkpoint
    from longctx.store.verdict import Verdict as Verdict

_HOMES = {
    "config.recipes": ["load_recipe"],
    "config.schema": ["Recipe"],
    "errors": ["GateFailed", "LongctxError"],
    "pipeline.evaluate": ["evaluate_perplexity", "evaluate_retrieval"],
    "pipeline.exporting": ["export_checkpoint"],
    "pipeline.folder": ["StageStatus", "run_status"],
    "pipeline.ladder": ["run", "run_stage"],
    "pipeline.planning": ["Plan", "plan_run"],
    "pipeline.reporting": ["write_report"],
    "pipeline.standalone": ["search_factors"],
    "rope.factors": ["RopeFactors"],
    "store.checkpoint": ["Checkpoint"],
    "store.verdict": ["Verdict"],
}


def __dir__() -> list[str]:
    return sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"longctx.{home}"), name)
    raise AttributeError(f"module 'longctx' has no attribute {name!r}")
