"""The model card of an export: where it came from, what was proved, and how to serve it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from longctx.store.checkpoint import Manifest
from longctx.store.verdict import Verdict

ENGINE_FAULTS = {
    "gpt_neox": "vLLM 0.33 runs GPT-NeoX on its transformers backend. Some earlier versions ran it without its RoPE "
    "scaling, so check a served model with longctx eval passkey --endpoint.",
    "phi3": "Generate with transformers 5.20 or later. In 5.17 to 5.19, Phi-3 silently loses its context when "
    "cached generation crosses the original window.",
    "gemma3_text": "Generate with transformers 5.21 or later. In 5.17 to 5.20, Gemma 3 raises UnboundLocalError on its "
    "second pass beyond the original window.",
}
"""Faults that an engine has with any `longrope` model of a family."""


def two_sets_behaviour(original: int) -> list[str]:
    return [
        f"transformers uses the short set while a sequence has at most {original:,} tokens and the long set after. "
        "In most families, cached generation that crosses that length goes wrong: the cached keys keep the short set.",
        f"vLLM uses the long set for every request when --max-model-len is above {original:,}, else the short set.",
        "llama.cpp also picks one set from the configured context, and its converter drops both for Llama models.",
    ]


def _code(text: str) -> str:
    """Users' text, kept as text in a Markdown table."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"


def _lineage(manifest: Manifest, verdict: Verdict | None) -> list[str]:
    rows = ["| Stage | Window | Gate |", "|---|---|---|"]
    own = {"stage": manifest.stage, "window": manifest.window} | (verdict.lineage_entry() if verdict else {})
    for step in [*manifest.lineage, own]:
        source = step.get("source")
        name = _code(Path(source).name if Path(source).is_absolute() else source) if source else step["stage"]
        gate = f"{step['outcome']}: {_code(step['gate'])}" if "gate" in step else "not run"
        rows.append(f"| {name} | {step['window']:,} | {gate} |")
    return rows


def _measured(verdict: Verdict | None) -> list[str]:
    if not (figures := verdict.figures() if verdict else []):
        return []
    rows = [f"| {each['label'].strip()} | {each['text']} | {each['interval']} |" for each in figures]
    return ["\n## Against the base\n", "| Measurement | Result | 95% interval |", "|---|---|---|", *rows]


def model_card(
    name: str, manifest: Manifest, verdict: Verdict | None, two_sets: bool, notes: Sequence[str], no_gguf: str | None
) -> str:
    window, path = manifest.window, shlex.quote(name)
    limits = [f"Nothing was tested beyond {window:,} tokens.", *notes]
    if verdict is None:
        limits.append(
            "No gate has been run on this checkpoint. Run `longctx eval passkey` before relying on its window."
        )
    else:
        limits += [f"The gate failed: {failure}." for failure in verdict.failures]
        limits += [note for note in verdict.notes if "retrieval examples" not in note]
        limits.append("Finding a key is the least that a window must do. It does not show reasoning over the window.")
    if manifest.trained_on_retrieval:
        limits.append("The model was trained on retrieval examples, which flatters its passkey score.")
    if verdict and verdict.perplexity:
        after, base = verdict.perplexity["after_long"], verdict.perplexity["base"]
        limits.append(f"Short-input perplexity is {after:.4g} under the long factors; the base's is {base:.4g}.")
    if two_sets:
        limits += two_sets_behaviour(manifest.base_window)
    elif manifest.factors:
        limits.append("One factor set and one attention scale apply at every length, short inputs included.")
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [longrope, long-context]\n---\n",
        f"# {_code(name)}\n",
        f"A causal language model with a window of {window:,} tokens, from a base of {manifest.base_window:,}. "
        "Made with longctx. It needs no custom code, and the base model's licence applies.\n",
        "## Lineage\n",
        *_lineage(manifest, verdict),
        *_measured(verdict),
        "\n## Limits\n",
        *(f"- {limit}" for limit in limits),
        "\n## Serving\n",
        "From the folder that holds this one:\n",
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({name!r})\n",
        "vLLM stops at the original window unless it is given the length:\n",
        f"    vllm serve {path} --max-model-len {window}\n",
        "The notes on vLLM were read from the source of 0.33, which needs transformers below 5.21.\n",
        no_gguf
        or "For llama.cpp or Ollama, export the run itself with `longctx export --format gguf` or `--format ollama`. "
        "llama.cpp's own converter may drop the factors from this folder.\n",
    ]
    return "\n".join(lines)
