"""`longctx export`. What a format cannot hold is refused, or dropped on request with its cost measured."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from longctx import files
from longctx.api.measure import base_of
from longctx.config.recipes import Data, data_table
from longctx.config.sections.data import DataSettings
from longctx.config.sections.model import ModelSettings
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.export import adapter, gguf_families, ollama
from longctx.export.card import ENGINE_FAULTS, model_card, two_sets_behaviour
from longctx.export.gguf_model import write_gguf
from longctx.export.hf import write_hf
from longctx.export.verify import verify
from longctx.model.spec import geometry_of
from longctx.rope.exchange import to_csv
from longctx.rope.geometry import text_config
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


def _adapted(checkpoint: Checkpoint) -> tuple[Checkpoint, str]:
    """The base that an adapter goes on, and its name: the adopted model's, unless the first stage changed that."""
    base = base_of(checkpoint, None)
    model = ModelSettings(**checkpoint.manifest.settings.get("model", {}))
    changed = model.pretrains or model.drop_layers or model.kv_heads or model.tokenizer
    return base, base.source if changed else model.source or base.source


def export_checkpoint(
    ckpt: str | Path,
    out: str | Path,
    format: str = "hf",
    *,
    two_sets: bool = False,
    dtype: str = "float32",
    drop_start_tokens: bool = False,
    data: Data = None,
) -> dict[str, Any]:
    """Write `out` as `hf`, `gguf`, `ollama`, `adapter` or `csv`. It appears only when whole and, for `hf`, checked."""
    for flag, value, allowed in (("--format", format, _FORMATS), ("--dtype", dtype, _DTYPES)):
        if value not in allowed:
            raise LongctxError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}.")
    path = files.user_path(out).resolve()
    files.refuse_occupied(path)
    checkpoint = Checkpoint.open(resolve_checkpoint(ckpt))
    manifest, notes, gaps = checkpoint.manifest, [], {}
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

    with files.atomic(path) as partial:
        if format == "hf":
            if manifest.factors and (fault := ENGINE_FAULTS.get(text_config(checkpoint.config).model_type)):
                notes.append(fault)
            write_hf(checkpoint, partial, _DTYPES[dtype], two_sets)
            console.say("Checking the export with stock transformers in a fresh process")
            gaps = verify(checkpoint, partial, _DTYPES[dtype], two_sets)
            portable = manifest.factors is None or bool(manifest.factors.portable)
            no_gguf = gguf_families.refusal(checkpoint.config, manifest.window, portable)
            (partial / "README.md").write_text(model_card(path.name, checkpoint, two_sets, notes, no_gguf), "utf-8")
            lengths = ", ".join(f"{length:,}" for length in gaps)
            notes.append(f"Stock transformers agrees at {lengths} tokens, to {max(gaps.values()):.1g} nats or better.")
            notes += two_sets_behaviour(manifest.base_window) if two_sets else []
            notes.append(f"Serve it with: vllm serve {files.shell_word(out)} --max-model-len {manifest.window}")
        elif format == "gguf":
            write_gguf(checkpoint, partial, path.stem, _DTYPES[dtype])
            notes.append(f"Serve it with: llama-server -m {files.shell_word(out)} -c {manifest.window}")
        elif format == "ollama":
            partial.mkdir()
            (partial / "Modelfile").write_text(ollama.modelfile(checkpoint.tokenizer, manifest.window), "utf-8")
            write_gguf(checkpoint, partial / ollama.GGUF, path.name, _DTYPES[dtype])
            notes.append(f"Add it with: ollama create NAME -f {files.shell_word(Path(out) / 'Modelfile')}")
        elif format == "adapter":
            base, name = _adapted(checkpoint)
            adapter.write_adapter(checkpoint, base, name, partial, _DTYPES[dtype])
            notes.append(adapter.USAGE.format(base=name, out=str(files.user_path(out))))
        else:
            geometry = geometry_of(checkpoint.config)
            if manifest.factors is None:
                raise LongctxError(f"{checkpoint.source} has no searched factors to export.")
            partial.write_text(to_csv(manifest.factors, geometry), "utf-8")
            scale = geometry.base_scale * manifest.factors.attention_scale
            notes.append(f"A CSV holds only the factors. Use them with an attention scale of {scale:.6g}.")
    if (verdict := checkpoint.verdict) and not verdict.passed:
        notes.append(f"Warning: this checkpoint failed its gate ({'; '.join(verdict.failures)}).")
    source = str(Path(checkpoint.source).resolve())
    return {"path": str(path), "checkpoint": source, "format": format, "differences": gaps, "notes": notes}
