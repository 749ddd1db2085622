"""Faster routes through the CPU than torch's default ones."""

from longctx.kernels.prefill import attention, covers, describe
from longctx.kernels.products import linear, reroute_linear_layers

__all__ = ["attention", "covers", "describe", "linear", "reroute_linear_layers"]
