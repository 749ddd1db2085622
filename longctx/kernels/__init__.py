"""Faster routes through the CPU than torch's default ones."""

from longctx.kernels.prefill import attention, covers
from longctx.kernels.products import linear, reroute_linear_layers

__all__ = ["attention", "covers", "linear", "reroute_linear_layers"]
