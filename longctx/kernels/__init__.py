"""Faster routes through the CPU than torch's default ones."""

from longctx.kernels.prefill import attention, covers, describe
from longctx.kernels.products import linear, reroute_linear_layers
from longctx.kernels.targets import prefers_int16

__all__ = ["attention", "covers", "describe", "linear", "prefers_int16", "reroute_linear_layers"]
