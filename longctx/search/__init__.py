"""The search for factors. It is given a scoring function and never sees a model."""
