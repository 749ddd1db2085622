"""Stages, the run folder and resume: the wiring of everything below."""
