"""Give a RoPE language model a much longer context window, and prove that it works.

The names below are the Python API. Each is imported on first use, so that `longctx --help` needs no torch.
"""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longctx.api.clean import clean_run as clean_run
    from longctx.api.compare import compare_run as compare_run
    from longctx.api.data import describe_data as describe_data
    from longctx.api.evaluate import evaluate_perplexity as evaluate_perplexity
    from longctx.api.evaluate import evaluate_retrieval as evaluate_retrieval
    from longctx.api.export import export_checkpoint as export_checkpoint
    from longctx.api.generate import generate as generate
    from longctx.api.measure import evaluate_against_base as evaluate_against_base
    from longctx.api.measure import evaluate_questions as evaluate_questions
    from longctx.api.plan import plan_run as plan_run
    from longctx.api.report import write_report as write_report
    from longctx.api.ruler import evaluate_ruler as evaluate_ruler
    from longctx.api.run import run as run
    from longctx.api.run import run_stage as run_stage
    from longctx.api.search import search_factors as search_factors
    from longctx.api.served import evaluate_endpoint as evaluate_endpoint
    from longctx.config.recipes import load_recipe as load_recipe
    from longctx.config.schema import Recipe as Recipe
    from longctx.errors import GateFailed as GateFailed
    from longctx.errors import LongctxError as LongctxError
    from longctx.plan.estimate import Plan as Plan
    from longctx.rope.factors import RopeFactors as RopeFactors
    from longctx.store.checkpoint import Checkpoint as Checkpoint
    from longctx.store.folder import StageStatus as StageStatus
    from longctx.store.folder import run_status as run_status
    from longctx.store.verdict import Verdict as Verdict

_HOMES = {
    "config.recipes": ["load_recipe"],
    "config.schema": ["Recipe"],
    "errors": ["GateFailed", "LongctxError"],
    "api.evaluate": ["evaluate_perplexity", "evaluate_retrieval"],
    "api.export": ["export_checkpoint"],
    "store.folder": ["StageStatus", "run_status"],
    "api.run": ["run", "run_stage"],
    "plan.estimate": ["Plan"],
    "api.plan": ["plan_run"],
    "api.clean": ["clean_run"],
    "api.compare": ["compare_run"],
    "api.data": ["describe_data"],
    "api.served": ["evaluate_endpoint"],
    "api.generate": ["generate"],
    "api.measure": ["evaluate_against_base", "evaluate_questions"],
    "api.ruler": ["evaluate_ruler"],
    "api.report": ["write_report"],
    "api.search": ["search_factors"],
    "rope.factors": ["RopeFactors"],
    "store.checkpoint": ["Checkpoint"],
    "store.verdict": ["Verdict"],
}


def __dir__() -> list[str]:
    return sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.metadata.version("longctx-rope")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"longctx.{home}"), name)
    raise AttributeError(f"module 'longctx' has no attribute {name!r}")
