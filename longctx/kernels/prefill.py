"""Attention on the CPU without gradients: which inputs the kernel takes, and how its work is cut into tasks."""

import ctypes
import functools
import math
import struct

import torch
from torch import Tensor

from longctx.kernels import faint, flash, integer, jit, targets, vnni

_FEWEST_OPERATIONS = 2**28
"""In one row. Less is not worth compiling for."""
_FEWEST_QUERIES = 32
"""Of one key head. Fewer leave most of a tile empty."""
_INT16_KEYS, _INT16_QUERIES = 1024, 256
"""The integer kernel takes only more than these. Short inputs stay exact, and few queries do not repay the packing."""
_WIDEST = 256
_TASK_BYTES = 2**18
"""Of queries and outputs, which stay in the L2 cache while the keys go by."""
_INTEGER_TASK_SCALE = 4
"""Packing a block as integers costs more than the cache misses of a task this many times as large."""
_OPERATIONS_PER_CALL = 2**35
"""For each thread. Python handles a signal only between calls."""


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernel can read these tensors."""
    return (
        all(type(x) is Tensor and x.is_cpu and x.dtype == q.dtype for x in (q, k, v))
        and all(x.dim() == 4 and x.numel() and x.stride(3) == 1 for x in (q, k, v))
        and q.dtype in (torch.float32, torch.bfloat16)
        and k.shape == v.shape
        and (len(q), q.shape[3]) == (len(k), k.shape[3])
        and q.shape[1] % k.shape[1] == q.shape[3] % 8 == 0
        and q.shape[3] <= _WIDEST
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    )


def covers(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `attention` takes these, and is the faster way."""
    if not _fits(q, k, v):
        return False
    queries, operations = q.shape[2] * q.shape[1] // k.shape[1], 4 * q.shape[1:].numel() * k.shape[2]
    return queries >= _FEWEST_QUERIES and operations >= _FEWEST_OPERATIONS and targets.fastest() is not None


def _target(bf16: bool, int16: bool, int8: bool) -> targets.Target | None:
    return (targets.in_integers(int8) if int16 or int8 else None) or targets.fastest(bf16)


def describe(bf16: bool, int16: bool = False, int8: bool = False) -> str:
    """What runs attention on this CPU."""
    if target := _target(bf16, int16, int8):
        return f"longctx's {target.name} kernel in prefill, else SDPA"
    return f"SDPA ({jit.obstacle() or 'the CPU has no AVX2'}; longctx's AVX2 kernel is about 1.3 times as fast)"


def source(target: targets.Target, width: int, stored_in_bf16: bool) -> str:
    kernel: type[flash.Kernel] = flash.Kernel
    if target.int8 and width >= faint.NARROWEST:
        kernel = vnni.FaintVnniKernel if target.vnni else faint.FaintKernel
    elif target.int16:
        kernel = vnni.VnniKernel if target.vnni else integer.IntegerKernel
    return str(kernel(target, width, stored_in_bf16).function)


@functools.cache
def compiled(target: targets.Target, width: int, stored_in_bf16: bool) -> jit.Compiled:
    return jit.Compiled(source(target, width, stored_in_bf16), flash.NAME, target.features)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    window: int | None = None,
    bf16: bool = False,
    int16: bool = False,
    int8: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each query's softmax total in fp32. Tensors are [rows, heads, tokens, width].

    Causal queries are the last of the keys' tokens, and each sees at most `window` keys. With `bf16`, or with inputs in
    bf16, the products round to it on a CPU where that is faster. `int16` does the same for 16-bit integers, on long
    inputs, and `int8` also takes bytes for faint keys. The result does not depend on the number of threads.
    """
    fits = _fits(q, k, v)
    long = fits and k.shape[2] > _INT16_KEYS and q.shape[2] * q.shape[1] // k.shape[1] > _INT16_QUERIES
    target = _target(bf16 or q.dtype == torch.bfloat16, int16 and long, int8 and long)
    if target is None or not fits:
        raise ValueError("The attention kernel does not take these tensors on this CPU. Ask `covers` first.")
    (rows, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    if (causal and queries > keys) or (window is not None and (window < 1 or not causal)):
        raise ValueError("Causal queries need a key each, and a window needs causal queries and a positive length.")
    threads, group = torch.get_num_threads(), heads // key_heads

    head_tiles = math.ceil(queries * group / target.tile)
    most = max(1, _TASK_BYTES * (_INTEGER_TASK_SCALE if target.int16 else 1) // (4 * flash.tile_size(target, width)))
    whole_turns = threads // math.gcd(threads, rows * key_heads)  # tasks of a head that give each thread as many
    tiles = math.ceil(head_tiles / (whole_turns * math.ceil(head_tiles / most / whole_turns)))
    tasks = rows * key_heads * math.ceil(head_tiles / tiles)

    output = q.new_empty(rows, queries, heads, width, dtype=torch.float32)
    totals = output.new_empty(rows, queries, heads)
    scratch = output.new_empty(threads, flash.scratch_size(target, width, tiles))
    job = {"output": output.data_ptr(), "totals": totals.data_ptr(), "scratch": scratch.data_ptr(), "thread": 0}
    job |= {"tiles": tiles, "key_heads": key_heads, "group": group, "queries": queries, "keys": keys}
    job |= {"past": keys - queries if causal else keys, "window": min(window or 2**31 - 1, 2**31 - 1)}
    job["scale"] = int.from_bytes(struct.pack("<f", scale / math.log(2)), "little")
    for letter, x in zip("qkv", (q, k, v), strict=True):
        job |= {letter: x.data_ptr(), f"{letter}_row": x.stride(0), f"{letter}_head": x.stride(1)}
        job[f"{letter}_token"] = x.stride(2)

    kernel = compiled(target, width, q.dtype == torch.bfloat16)
    at_once = threads * math.ceil(_OPERATIONS_PER_CALL / (4 * tiles * target.tile * min(window or keys, keys) * width))
    for first in range(0, tasks, at_once):
        job |= {"task": first, "stop": min(first + at_once, tasks)}
        kernel.run((ctypes.c_int64 * len(flash.FIELDS))(*(job[field] for field in flash.FIELDS)), threads)
    return output.transpose(1, 2).to(q.dtype), totals.transpose(1, 2)
