"""The model card of an export: where it came from, what was proved, and how to serve it."""

import importlib.metadata
import json
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from longctx.config import tables
from longctx.config.sections.data import DataSettings
from longctx.data.hub import PG19
from longctx.export import engines, gguf_families
from longctx.store.checkpoint import Checkpoint, Manifest
from longctx.store.figures import HEADER
from longctx.store.folder import RunFolder
from longctx.store.side_files import licence_of
from longctx.store.verdict import Verdict

_FLAGS = {
    "model.source": "--model",
    "data.source": "--data",
    "data.more": "--data",
    "extend.targets": "--target",
    "minutes": "--minutes",
    "recover.gate.questions.file": "--questions",
}
_IMPLIED = ("questions.enabled", "questions.digest")
_OUTCOMES = {
    "passed": "**It passed every gate.**",
    "measured": "It was measured, and had no gate to pass.",
    "failed": "**It failed its gate.**",
    "failed, accepted": "**It failed its gate**, and that was accepted.",
}


def _code(text: str) -> str:
    """Users' text, kept as text in a Markdown table."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"


def _lineage(manifest: Manifest, verdict: Verdict | None) -> list[str]:
    rows = ["| Stage | Window | Gate |", "|---|---|---|"]
    own = {"stage": manifest.stage, "window": manifest.window} | (verdict.lineage_entry() if verdict else {})
    has_source = any(step.get("source") for step in manifest.lineage)
    for step in [*manifest.lineage, own]:
        source, outcome = step.get("source"), step.get("outcome")
        adopted = step["stage"] == "pretrain" and (outcome == "measured" or (outcome == "deferred" and has_source))
        name = _code(_public(source)) if source else "base" if adopted else step["stage"]
        gate = f"{outcome}: {_code(step['gate'])}" if "gate" in step else "not run"
        rows.append(f"| {name} | {step['window']:,} | {gate} |")
    return rows


def _measured(verdict: Verdict | None) -> list[str]:
    if verdict is None:
        return []
    rows = [HEADER, ["---"] * len(HEADER), *(figure.cells() for figure in verdict.rows())]
    table = ["| " + " | ".join(cell.strip().replace("|", "\\|") for cell in row) + " |" for row in rows]
    return ["\n## Against the base\n", *table, "", *(f"- {meaning}" for meaning in verdict.meanings())]


def _public(source: str) -> str:
    """A hub id as it is, and of a path only the last name."""
    return Path(source).name if Path(source).is_absolute() else source


def _metadata(manifest: Manifest) -> str:
    base = next((step["source"] for step in manifest.lineage if step.get("source")), None)
    sources = [PG19 if each == "pg19" else each for each in DataSettings(**manifest.data).sources]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["longrope", "long-context"],
        base_model=base and _public(base),
        datasets=[each for each in sources if "/" in each and not Path(each).is_absolute()] or None,
        **(licence_of(base) if base else {}),
    )
    return f"---\n{data.to_yaml()}\n---\n"


def _flag(key: str, value: Any) -> list[str]:
    values = [
        _public(each) if isinstance(each, str) else each for each in (value if isinstance(value, list) else [value])
    ]
    if key in _FLAGS:
        return [word for each in values for word in (_FLAGS[key], str(each))]
    return [
        "--set",
        f"{key}={'none' if value is None else json.dumps(values if isinstance(value, list) else values[0])}",
    ]


def _made_with(checkpoint: Checkpoint) -> list[str]:
    if not (data := checkpoint.manifest.data):
        return []
    names = ", ".join(_code(_public(each)) for each in DataSettings(**data).sources)
    lines = [
        "\n## How it was made\n",
        f"With longctx {importlib.metadata.version('longctx-rope')}, on this text: {names}.",
    ]
    if remembered := RunFolder(Path(checkpoint.source).parent.parent).remembered():
        typed = {key: value for key, value in tables.flatten(remembered["overrides"]).items() if value != []}
        flags = [word for key, value in typed.items() if not key.endswith(_IMPLIED) for word in _flag(key, value)]
        command = shlex.join(["longctx", "run", "--recipe", _public(remembered["recipe"]), *flags])
        lines += [
            "To make it again, with your own paths in place of the local names:\n",
            textwrap.indent(command, "    "),
        ]
    return lines


def model_card(name: str, checkpoint: Checkpoint, two_sets: bool, notes: Sequence[str]) -> str:
    manifest, verdict = checkpoint.manifest, checkpoint.verdict
    verdict = None if verdict and verdict.deferred else verdict
    window, path = manifest.window, shlex.quote(name)
    outcome = "It has not been gated." if verdict is None else _OUTCOMES[verdict.outcome]
    limits = [f"Nothing was tested beyond {window:,} tokens.", *notes]
    if verdict is None:
        limits.append(
            "No gate has been run on this checkpoint. Run `longctx eval passkey` before relying on its window."
        )
    else:
        limits += [f"The gate failed: {failure}." for failure in verdict.failures]
        limits += [note for note in verdict.notes if "retrieval examples" not in note]
        limits.append("No gate shows reasoning over the whole window.")
    if manifest.trained_on_retrieval:
        limits.append("The model was trained on retrieval examples, which flatters its passkey score.")
    if verdict and verdict.perplexity:
        after, base = verdict.perplexity["after_long"], verdict.perplexity["base"]
        limits.append(f"Short-input perplexity is {after:.4g} under the long factors; the base's is {base:.4g}.")
    if two_sets:
        limits += engines.two_sets_behaviour(manifest.base_window)
    elif manifest.factors:
        limits.append("One factor set and one attention scale apply at every length, short inputs included.")
    lines = [
        _metadata(manifest),
        f"# {_code(name)}\n",
        f"A causal language model with a window of {window:,} tokens, from a base of {manifest.base_window:,}. "
        f"{outcome} It needs no custom code, and the base model's licence applies.",
        *_measured(verdict),
        "\n## Lineage\n",
        *_lineage(manifest, verdict),
        *_made_with(checkpoint),
        "\n## Limits\n",
        *(f"- {limit}" for limit in limits),
        "\n## Serving\n",
        "From the folder that holds this one:\n",
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({name!r})\n",
        engines.vllm_refusal(checkpoint.config, manifest.portable)
        or f"    vllm serve {path} --max-model-len {window}\n\n"
        "The notes on vLLM were read from the source of 0.33, which needs transformers below 5.21.",
        "",
        gguf_families.refusal(checkpoint.config, window, manifest.portable)
        or "For llama.cpp or Ollama, export the run itself with `longctx export --format gguf` or `--format ollama`. "
        "llama.cpp's own converter may drop the factors from this folder.\n",
    ]
    return "\n".join(lines)
