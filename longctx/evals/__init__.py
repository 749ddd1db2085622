"""Retrieval suites and perplexity."""
