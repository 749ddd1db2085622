"""What is cut from a corpus to train or test on: windows, needles, passages, conversations and prompts."""
