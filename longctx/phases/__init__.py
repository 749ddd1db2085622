"""What stages are made of: a search, a training run and a gate, each wired to the text and the run folder."""
