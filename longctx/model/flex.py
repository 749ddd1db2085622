"""Weighted skips through FlexAttention, which computes the bias inside a kernel that it compiles."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longctx.errors import first_line
from longctx.runtime import console

ByPair = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function of the row's, the query's and the key's indices."""


@functools.cache
def _kernels(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if compiled:
        # With static shapes, compiling stops at the ninth length, and the rest would run with a dense score matrix.
        return torch.compile(create_block_mask, dynamic=True), torch.compile(flex_attention, dynamic=True)
    return create_block_mask, flex_attention


@functools.cache
def compiles(device: torch.device) -> bool:
    """Triton needs a C compiler, which many images lack. This tries it once, and says so if it fails."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except Exception as error:  # a missing tool comes wrapped in any of several kinds
        console.say(f"FlexAttention does not compile ({first_line(error)}), so weighted skips take slower masked SDPA.")
        return False
    return True


def attend(q: Tensor, k: Tensor, v: Tensor, visible: ByPair, bias: ByPair, scale: float) -> Tensor:
    make_mask, kernel = _kernels(q.is_cuda)
    length = q.shape[2]
    mask = make_mask(lambda row, _, query, key: visible(row, query, key), len(q), None, length, length, q.device)

    def biased(score: Tensor, row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + bias(row, query, key)

    return kernel(q, k, v, score_mod=biased, block_mask=mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
