"""Recipes and suites: what to run, validated before any model loads."""
