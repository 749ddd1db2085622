"""Faster routes through the CPU than torch's default ones."""

from longctx.kernels.prefill import attention, covers

__all__ = ["attention", "covers"]
