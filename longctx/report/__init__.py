"""A run's plots and its HTML page."""
