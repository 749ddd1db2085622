"""Causal attention whose memory is linear in length.

transformers calls `attention` from inside each stock layer. No mask function is registered beside
it, so transformers builds no mask, and never takes a gap in the positions for a new document.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from longctx import kernels
from longctx.batch import Batch
from longctx.model import flex
from longctx.model.cache import KeyValues

IMPLEMENTATION = "longctx"
_MASK_ELEMENTS = 2**25
_QUERY_BLOCK = 512
_SHARED_MASK_KEYS = 2048
_HARMLESS = ("position_ids", "use_cache", "cache_position", "is_causal", "return_dict", "past_key_values")


@dataclass(frozen=True)
class SkipBias:
    """Weighted skips: from each query, the distant haystack keys share the weight of the skipped ones."""

    positions: Tensor
    stands_in: Tensor
    log_weight: Tensor
    near: int

    @classmethod
    def of(cls, batch: Batch) -> Self | None:
        if not batch.stands_in.any():
            return None
        positions, near = batch.positions.contiguous(), batch.length // 2
        skipped = positions - torch.arange(batch.length, device=positions.device)
        distant = F.pad(batch.stands_in.cumsum(1), (1, 0)).gather(1, torch.searchsorted(positions, positions - near))
        return cls(positions, batch.stands_in, torch.log1p(skipped / distant.clamp(min=1)), near)

    def bias(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distant = self.positions[row, query] - self.positions[row, key] > self.near
        return (distant & self.stands_in[row, key]) * self.log_weight[row, query]


@dataclass(frozen=True)
class AttentionInputs:
    """What a layer hands to its attention. Each tensor is [rows, heads, tokens, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    layer: int

    def attended(self, bias: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            mask = bias.to(self.query.dtype)
            return _sdpa(self.query, self.key, self.value, attn_mask=mask, scale=self.scale).transpose(1, 2)


@dataclass(frozen=True)
class AttentionArgs:
    """What one layer's attention is to do, passed through the stock layer as a keyword."""

    layer: int = 0
    window: int | None = None
    span: int = 0
    """The whole sequence's positions, which pick the factor set. A recomputed layer finds them here."""
    skip_bias: SkipBias | None = None
    documents: Tensor | None = None
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)
    """The masks of a short row, by sliding window and last query. All layers share them."""
    attend: Callable[[AttentionInputs], Tensor] | None = None
    """Replaces the attention, with its cache, windows and masks. It returns [rows, tokens, heads, width]."""
    rotary: Any = None
    """Replaces the model's own rotary embedding."""
    flash: Callable[..., Tensor] | None = None
    kernel: torch.dtype | None = None
    """The precision that longctx's CPU kernel may multiply in. Unset leaves everything to SDPA."""
    cache: KeyValues | None = None
    keys_only: bool = False
    """Store the keys and values, and leave the layer by `KeysStored`."""
    queries: Tensor | None = None
    """The queries' indices among the cached keys. Otherwise they are the last ones."""


class Unsupported(Exception):
    """The model needs something that longctx's own pass does not do."""


class KeysStored(Exception):
    """Ends a stock layer's forward pass once its keys and values are in the cache."""


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    longctx: AttentionArgs | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in (others | {"a mask of its own": attention_mask}).items():
        if given is not None and given is not False and name not in _HARMLESS:
            raise Unsupported(f"its attention takes {'sinks' if name == 's_aux' else name}")
    width = value.shape[-1]
    if width < query.shape[-1]:  # latent attention: the fused kernels want one width
        value = F.pad(value, (0, query.shape[-1] - width))
    args = longctx or AttentionArgs(window=sliding_window)
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    elif torch.is_autocast_enabled("cpu"):  # SDPA is slow in bf16, and the kernel rounds as it reads
        query, key, value = (x.float() for x in (query, key, value))
    if args.attend is not None:
        output = args.attend(AttentionInputs(query, key, value, scaling, args.layer))
        return output.to(query.dtype).reshape(len(query), query.shape[2], query.shape[1], -1)[..., :width], None
    if args.cache is not None:
        key, value = args.cache.extend(key, value) if args.queries is None else args.cache.contents()
    if args.keys_only:
        raise KeysStored
    with torch.autocast("cpu", enabled=False):
        return attend(query, key, value, args, scale=scaling, dropout_p=dropout)[..., :width].transpose(
            1, 2
        ).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attention)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    # On CUDA, grouped heads outside the plain half-precision case fall to a kernel with a dense score matrix.
    if q.is_cuda and (q.dtype == torch.float32 or "attn_mask" in options):
        k, v = _repeat_heads(q, k), _repeat_heads(q, v)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _repeat_heads(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _rounding(kernel: torch.dtype) -> dict[str, bool]:
    return {"bf16": kernel == torch.bfloat16, "int16": kernel == torch.int16, "int8": kernel == torch.int8}


def attend(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, **options: Any) -> Tensor:
    """Take the cheapest exact kernel. Tensors are [rows, heads, tokens, width]."""
    queries, keys = q.shape[2], k.shape[2]
    window = args.window if args.window is not None and args.window < keys else None
    whole = queries == keys and args.queries is None
    worth_compiling = q.is_cuda and whole and keys > _SHARED_MASK_KEYS and not options["dropout_p"]
    if args.skip_bias is not None and worth_compiling and flex.compiles(q.device):
        return _flex(q, k, v, args, options["scale"])
    if args.skip_bias is not None or args.queries is not None:
        return _blocked(q, k, v, args, **options)
    if args.documents is not None:
        return _by_document(q, k, v, args, **options)
    if args.kernel is not None and not options["dropout_p"] and kernels.covers(q, k, v):
        return kernels.attention(q, k, v, True, options["scale"], window, **_rounding(args.kernel))[0]
    if args.flash is not None:
        reach = (window - 1, 0) if window else (-1, -1)
        flipped = (x.transpose(1, 2) for x in (q, k, v))
        out = args.flash(*flipped, options["dropout_p"], options["scale"], causal=True, window_size=reach)
        return out.transpose(1, 2)
    if window is not None:
        banded = window < queries and 2 * window**2 <= _MASK_ELEMENTS
        return _banded(q, k, v, window, **options) if banded else _blocked(q, k, v, args, **options)
    if whole or queries == 1:
        return _sdpa(q, k, v, is_causal=whole, **options)
    if torch.is_grad_enabled() or options["dropout_p"]:
        return _blocked(q, k, v, args, **options)
    return _past_and_present(q, k, v, options["scale"])


def attend_with_totals(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, kernel: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Attention, and the log of each query's softmax total. Of torch's kernels, only private ones give that."""
    if kernel is not None and kernels.covers(q, k, v):
        return kernels.attention(q, k, v, causal, scale, None, **_rounding(kernel))
    if not q.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scale)
    grouped = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    if q.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(grouped):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal, scale=scale)[:2]
    efficient, k, v = torch.ops.aten._scaled_dot_product_efficient_attention, _repeat_heads(q, k), _repeat_heads(q, v)
    output, totals, *_ = efficient(q, k, v, None, True, is_causal=causal, scale=scale)
    return output, totals[..., : q.shape[2]]  # they come padded to a multiple of 32


def _past_and_present(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """A prefill chunk, without a mask of queries by keys. Two unmasked passes are mixed by their softmax totals."""
    past, grouped = k.shape[2] - q.shape[2], q.reshape(*k.shape[:2], -1, q.shape[-1])  # so the cache is never repeated
    before, before_total = attend_with_totals(grouped, k[:, :, :past], v[:, :, :past], False, scale)
    own_keys, own_values = (_repeat_heads(q, x[:, :, past:]) for x in (k, v))
    own, own_total = attend_with_totals(q, own_keys, own_values, True, scale)
    share = torch.sigmoid(before_total.reshape(own_total.shape) - own_total)
    return own.lerp_(before.reshape(own.shape), share[..., None].to(own.dtype))


def _visible(args: AttentionArgs, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
    visible = key <= query
    if args.window is not None:
        visible = visible & (key > query - args.window)
    if args.documents is not None:
        visible = visible & (args.documents[row, query] == args.documents[row, key])
    return visible


def _flex(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, scale: float) -> Tensor:
    assert args.skip_bias is not None
    return flex.attend(q, k, v, functools.partial(_visible, args), args.skip_bias.bias, scale)


def _blocked(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, **options: Any) -> Tensor:
    """The general case: a block of queries at a time, over only the keys that the block can see."""
    keys = k.shape[2]
    index = torch.arange(keys - q.shape[2], keys, device=q.device) if args.queries is None else args.queries
    row = torch.arange(len(q), device=q.device)[:, None, None, None]
    size = max(1, min(_QUERY_BLOCK, _MASK_ELEMENTS // keys))
    is_short = args.queries is None and args.cache is None and keys <= _SHARED_MASK_KEYS

    def attend_block(block: Tensor, query: Tensor, k: Tensor, v: Tensor) -> Tensor:
        low, high = max(0, int(query[0]) + 1 - (args.window or keys)), int(query[-1]) + 1
        query, key = query[None, None, :, None], torch.arange(low, high, device=q.device)[None, None, None]
        if (mask := args.masks.get((args.window, high)) if is_short else None) is None:
            mask = _visible(args, row, query, key)
            if args.skip_bias is not None:
                mask = torch.where(mask, args.skip_bias.bias(row, query, key), -torch.inf).to(q.dtype)
            if is_short:
                args.masks[args.window, high] = mask
        return _sdpa(block, k[:, :, low:high], v[:, :, low:high], attn_mask=mask, **options)

    # The backward pass would keep every block's mask, and together those are queries by keys. So it makes them again.
    again = torch.is_grad_enabled() and keys > _SHARED_MASK_KEYS
    run = functools.partial(checkpoint, attend_block, use_reentrant=False) if again else attend_block
    return torch.cat([run(*block, k, v) for block in zip(q.split(size, 2), index.split(size), strict=True)], 2)


def _banded(q: Tensor, k: Tensor, v: Tensor, window: int, **options: Any) -> Tensor:
    """A sliding window as a batch of blocks, each seeing itself and the one before under one small mask."""
    rows, heads, queries, _ = q.shape
    past = k.shape[2] - queries
    lead = max(0, window - past)  # these queries have less than a window behind them
    body, padding = queries - lead, -(queries - lead) % window

    def blocks(x: Tensor) -> Tensor:
        return F.pad(_repeat_heads(q, x), (0, 0, 0, padding)).reshape(rows * heads, -1, window, x.shape[-1])

    k_blocks, v_blocks = (blocks(x[:, :, -body - window :]) for x in (k, v))
    k_pairs, v_pairs = (torch.cat((x[:, :-1], x[:, 1:]), 2) for x in (k_blocks, v_blocks))
    band = torch.ones(window, 2 * window, dtype=torch.bool, device=q.device).triu(1).tril(window)
    out = _sdpa(blocks(q[:, :, lead:]), k_pairs, v_pairs, attn_mask=band, **options)
    out = out.reshape(rows, heads, -1, v.shape[-1])[:, :, :body]
    if not lead:
        return out
    return torch.cat((attend(q[:, :, :lead], k[:, :, :window], v[:, :, :window], AttentionArgs(), **options), out), 2)


def _by_document(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, **options: Any) -> Tensor:
    """Each document through the fused kernel on its own, which needs no mask at all."""
    assert args.documents is not None
    alone, rows = replace(args, documents=None), []
    for row, documents in enumerate(args.documents):
        sizes = documents.unique_consecutive(return_counts=True)[1].tolist()
        pieces = zip(*(x[row : row + 1].split(sizes, 2) for x in (q, k, v)), strict=True)
        rows.append(torch.cat([attend(qs, ks, vs, alone, **options) for qs, ks, vs in pieces], 2))
    return torch.cat(rows)
