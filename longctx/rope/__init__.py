"""Rescale factors, their closed forms, and the rotary embedding that applies them."""
