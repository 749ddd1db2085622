"""Sources, the tokenized corpus, and the windows cut from it."""
