"""`longctx export`. What a format cannot hold is refused, or dropped on request with its cost measured."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from longctx import files
from longctx.api.measure import base_of
from longctx.config.recipes import Data, data_table
from longctx.config.sections.data import DataSettings
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.export import adapter, engines, ollama
from longctx.export.card import model_card
from longctx.export.gguf_model import write_gguf
from longctx.export.hf import write_hf
from longctx.export.verify import verify
from longctx.model import build, vocabulary
from longctx.model.source import LEFT_OUT
from longctx.model.spec import geometry_of
from longctx.rope.exchange import to_csv
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.outcome import resolve_checkpoint

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_FORMATS = ("hf", "gguf", "ollama", "adapter", "csv")
_COST_WINDOWS, _COST_POSITIONS = 3, 2048


def _without_start_tokens(checkpoint: Checkpoint, data: Data) -> tuple[Checkpoint, str]:
    manifest = checkpoint.manifest
    assert manifest.factors is not None
    settings = DataSettings(**data_table(data).get("data", manifest.data))
    corpora = Splits(settings, checkpoint.tokenizer).for_evaluation()
    length = min(manifest.window, max(map(len, corpora)))
    windows, model = perplexity_windows(corpora, length, max_windows=_COST_WINDOWS), checkpoint.load()
    dropped, measured = replace(manifest.factors, start_tokens=0), []
    for factors in (manifest.factors, dropped):
        model.install(factors)
        measured.append(measure_perplexity(model, windows, length, _COST_POSITIONS)["perplexity"])
    note = (
        f"The start-token threshold of {manifest.factors.start_tokens} was dropped; any gate ran with it. "
        f"Perplexity at {length:,} tokens went from {measured[0]:.5g} to {measured[1]:.5g} "
        f"({measured[1] / measured[0] - 1:+.2%})."
    )
    return replace(checkpoint, manifest=replace(manifest, factors=dropped)), note


def _as_hf(
    checkpoint: Checkpoint, partial: Path, out: Path, dtype: torch.dtype, two_sets: bool, earlier: list[str]
) -> tuple[list[str], dict[int, float]]:
    """All the notes, of which the card has the `earlier` ones too, and the differences from stock transformers."""
    manifest, config, notes = checkpoint.manifest, checkpoint.config, [*earlier]
    notes += engines.faults(config, two_sets) if manifest.factors else []
    notes += [engines.SCALE_IN_KEYS] * write_hf(checkpoint, partial, dtype, two_sets)
    console.say("Checking the export with stock transformers in a fresh process")
    gaps = verify(checkpoint, partial, dtype, two_sets)
    (partial / "README.md").write_text(model_card(out.resolve().name, checkpoint, two_sets, notes), "utf-8")
    lengths = ", ".join(f"{length:,}" for length in gaps)
    notes.append(f"Stock transformers agrees at {lengths} tokens, to {max(gaps.values()):.1g} nats or better.")
    notes += engines.two_sets_behaviour(manifest.base_window) if two_sets else []
    serve = f"Serve it with: vllm serve {files.shell_word(out)} --max-model-len {manifest.window}"
    notes.append(engines.vllm_refusal(config, manifest.portable) or serve)
    return notes, gaps


def _as_adapter(checkpoint: Checkpoint, partial: Path, out: Path, dtype: torch.dtype) -> list[str]:
    own = base_of(checkpoint, None)
    base = adapter.public_base(own, checkpoint.manifest.settings.get("model", {}).get("source"))
    notes = [] if base else ["No other model has the weights that the run began with, so its own copy is the base."]
    base = base or replace(own, source=str(Path(own.source).resolve()) if own.manifest.files else own.source)
    if not base.stored.is_plain:
        raise LongctxError(
            f"An adapter would not load on {base.source}. Export from the run folder, or use --format hf."
        )
    notes += [engines.SCALE_IN_KEYS] * adapter.write_adapter(checkpoint, base, partial, dtype)
    return [*notes, adapter.usage(base, out)]


def _left_out(checkpoint: Checkpoint) -> list[str]:
    config = checkpoint.config if checkpoint.manifest.files else checkpoint.weights().config
    names = ", ".join(getattr(config, LEFT_OUT, ()))
    return [f"The export leaves out these tensors of the base, which transformers does not load: {names}."] * bool(
        names
    )


def export_checkpoint(
    ckpt: str | Path,
    out: str | Path,
    format: str = "hf",
    *,
    two_sets: bool = False,
    dtype: str = "auto",
    drop_start_tokens: bool = False,
    data: Data = None,
) -> dict[str, Any]:
    """Write `out` as `hf`, `gguf`, `ollama`, `adapter` or `csv`. It appears only when whole and, for `hf`, checked."""
    for flag, value, allowed in (("--format", format, _FORMATS), ("--dtype", dtype, ("auto", *_DTYPES))):
        if value not in allowed:
            raise LongctxError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}.")
    path = files.user_path(out).resolve()
    files.refuse_occupied(path)
    checkpoint = Checkpoint.open(resolve_checkpoint(ckpt))
    manifest, notes, gaps = checkpoint.manifest, list[str](), dict[int, float]()
    if two_sets and (format != "hf" or manifest.short_factors is None):
        raise LongctxError(
            "--two-sets needs --format hf and a checkpoint with a short set, which the recover stage makes."
        )
    if any(factors and factors.start_tokens for factors in (manifest.factors, two_sets and manifest.short_factors)):
        if not drop_start_tokens or (two_sets and manifest.short_factors and manifest.short_factors.start_tokens):
            raise LongctxError(
                "These factors have a start-token threshold, which no export format can hold. To drop it from the long "
                "set and see the cost, add --drop-start-tokens."
            )
        checkpoint, note = _without_start_tokens(checkpoint, data)
        notes.append(note)

    given, held = files.user_path(out), _DTYPES.get(dtype) or checkpoint.config.dtype or checkpoint.weights().dtype
    if format != "csv":
        vocabulary.require_embeddings(checkpoint.tokenizer, checkpoint.config)
    if format in ("hf", "gguf", "ollama"):
        notes += _left_out(checkpoint)
    with files.atomic(path) as partial, build.explained(f"write {out}"):
        if format == "hf":
            notes, gaps = _as_hf(checkpoint, partial, given, held, two_sets, notes)
        elif format == "gguf":
            notes += write_gguf(checkpoint, partial, path.stem, held)
            notes.append(f"Serve it with: llama-server -m {files.shell_word(out)} -c {manifest.window}")
        elif format == "ollama":
            partial.mkdir()
            notes += ollama.write_modelfile(checkpoint.tokenizer, manifest.window, partial / "Modelfile")
            notes += write_gguf(checkpoint, partial / ollama.GGUF, path.name, held)
            notes.append(f"Add it with: ollama create NAME -f {files.shell_word(Path(out) / 'Modelfile')}")
        elif format == "adapter":
            notes += _as_adapter(checkpoint, partial, given, held)
        else:
            geometry = geometry_of(checkpoint.config)
            if manifest.factors is None:
                raise LongctxError(f"{checkpoint.source} has no searched factors to export.")
            partial.write_text(to_csv(manifest.factors, geometry), "utf-8")
            scale = geometry.base_scale * manifest.factors.attention_scale
            notes.append(f"A CSV holds only the factors. Use them with an attention scale of {scale:.6g}.")
    if (verdict := checkpoint.verdict) and not verdict.passed:
        failed = f"failed its gate ({'; '.join(verdict.failures)})"
        notes.append(
            f"Warning: this checkpoint {'is untested: its gate was deferred' if verdict.deferred else failed}."
        )
    source = str(Path(checkpoint.source).resolve())
    return {"path": str(path), "checkpoint": source, "format": format, "differences": gaps, "notes": notes}
