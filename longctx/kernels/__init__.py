"""Faster routes through the CPU than torch's default ones."""
