"""Faster routes through the CPU than torch's default ones."""

from longctx.kernels.prefill import attention, covers, describe
from longctx.kernels.products import linear, reroute_linear_layers
from longctx.kernels.targets import in_integers, prefers_int16

__all__ = ["attention", "covers", "describe", "in_integers", "linear", "prefers_int16", "reroute_linear_layers"]
