"""Building a model and running it on long windows."""
