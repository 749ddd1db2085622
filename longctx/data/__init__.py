"""From sources to tokenized corpora, and the user's questions."""
