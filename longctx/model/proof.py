"""Support by proof: a model runs on longctx's own path only where that gives stock transformers' logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.errors import first_line, is_out_of_memory
from longctx.model.attention import Unsupported
from longctx.model.backbone import Backbone
from longctx.model.hooks import hooked
from longctx.model.spec import Path
from longctx.rope.baselines import closed_forms
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import GLOBAL, scaled_config, text_config
from longctx.rope.portable import portable_start

_TOKENS = 12
_WINDOW = 5
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
"""On the logits' root mean square difference, as a share of their spread."""


def _probe(model: Backbone) -> Batch:
    """Ordinary tokens, far from the special ones at either end, with a gap in their positions."""
    size = model.model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(size // 8, size // 2, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
    batch = Batch.of(ids).to(model.device)
    return replace(batch, positions=batch.positions + _TOKENS * (batch.positions >= _TOKENS // 2))


def _differs(model: Backbone, ours: Tensor, theirs: Tensor) -> bool:
    coarsest = _TOLERANCE[model.model.get_input_embeddings().weight.dtype]
    return not (ours.float() - theirs).square().mean().sqrt() <= coarsest * theirs.std()


@contextmanager
def _narrowed(model: Backbone) -> Iterator[None]:
    """Make every window bind on a short input, so that the comparison covers them too."""
    stated = {key: value for key in _WINDOW_KEYS if (value := getattr(model.config, key, None))}
    spec, settings = model.spec, model.settings
    for key in stated:
        setattr(model.config, key, _WINDOW)
    model.spec = replace(spec, windows=tuple(window and _WINDOW for window in spec.windows))
    model.settings = settings.model_copy(update={"prefill_chunk": _WINDOW, "mlp_tile": None})
    try:
        yield
    finally:
        model.spec, model.settings = spec, settings
        for key, value in stated.items():
            setattr(model.config, key, value)


def _failure(model: Backbone, path: Path, batch: Batch, expected: Tensor) -> str | None:
    if path == "layers" and model.spec.recurrent:
        return "it has recurrent layers"
    if path == "attention" and any(model.spec.windows):
        return "it has sliding layers"
    try:
        model.take(path)
        if model.stack:
            model.stack.close_gaps = False
        last = torch.tensor([_TOKENS - 1], device=model.device)
        whole = model.logits(batch)
        if _differs(model, whole, expected) or _differs(model, model.logits(batch, last), expected[:, -1:]):
            return "its logits come out otherwise"
        crowded = replace(batch, stands_in=torch.ones_like(batch.stands_in))
        if path == "attention" and torch.equal(model.logits(crowded), whole):
            return "its layers pass no arguments on to their attention"
    except Unsupported as error:
        return str(error)
    except Exception as error:  # layers that want other arguments fail in any way
        if is_out_of_memory(error):
            raise
        return f"its layers cannot be called as usual ({first_line(error)})"
    return None


@torch.no_grad()
def choose_path(model: Backbone) -> tuple[Path, str]:
    """Replace the rotary embedding. Return the fastest path that agrees with the model as it was, and why no faster."""
    batch, reasons = _probe(model), list[str]()
    with _narrowed(model), model.at_own_precision():
        inputs = {"position_ids": batch.positions, "attention_mask": torch.ones_like(batch.ids), "use_cache": False}
        expected = model.model(input_ids=batch.ids, **inputs).logits.float()
        model.replace_rotary()
        for path in ("layers", "attention", "stock"):
            if not (reason := _failure(model, path, batch, expected)):
                return path, next(iter(reasons), "")
            reasons.append(reason)
    raise Unsupported(f"with another rotary embedding {reasons[-1]}")


def _only_sliding_layers_turn(model: Backbone, batch: Batch, usual: Tensor, angles: Any) -> bool:
    """Give the full-attention layers other angles, and see whether anything changes."""
    swapped: list[Any] = []

    def swap(layer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        swapped.extend([layer] * ("position_embeddings" in named))
        return arguments, {key: angles if key == "position_embeddings" else value for key, value in named.items()}

    layers = zip(getattr(model.decoder, "layers", ()), model.spec.windows, strict=False)
    with hooked(layer.register_forward_pre_hook(swap, with_kwargs=True) for layer, window in layers if not window):
        return torch.equal(model.logits(batch), usual) and bool(swapped)


@torch.no_grad()
def without_effect(model: Backbone) -> str | None:
    """Why factors would not lengthen its reach, if they would not."""
    batch, rotary = _probe(model), model.rotary
    usual, installed = model.logits(batch), rotary.factors
    model.install(RopeFactors((8.0,) * rotary.geometry.pairs, 2.0))
    changed, angles = model.logits(batch), rotary(usual.to(model.model.dtype), batch.positions)
    model.install(installed)
    if torch.equal(usual, changed):
        return "its logits do not depend on the RoPE of its full-attention layers"
    if any(model.spec.windows) and _only_sliding_layers_turn(model, batch, usual, angles):
        return "only its sliding layers use RoPE, and they never see beyond their window"
    return None


@torch.no_grad()
def unexportable(model: Backbone, target: int, portable: bool) -> str | None:
    """Why stock transformers would not apply such factors from a config, if it would not."""
    rotary = model.rotary
    factors = portable_start(rotary.geometry, target) if portable else closed_forms(rotary.geometry, target)["NTK"]
    positions, x = torch.tensor([[0, 1, 2, min(target, 2**12) - 1]]), torch.zeros(1, 4, 1)
    installed = rotary.factors
    try:
        config = scaled_config(model.model.config, target, factors)
        stock = type(rotary.stock)(text_config(type(config).from_dict(config.to_dict())))
        theirs = stock(x, positions, GLOBAL) if rotary.by_layer_type else stock(x, positions)
        rotary.install(factors)
        pairs = zip(rotary(x, positions, span=target), theirs, strict=True)
        agrees = all(torch.allclose(ours, other, atol=5e-3) for ours, other in pairs)
    except Exception as error:  # a config validates its RoPE in its own way
        return first_line(error.__cause__ or error)
    finally:
        rotary.install(installed)
    return None if agrees else "its rotary embedding applies them otherwise"
