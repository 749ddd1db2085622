"""Built-in prompts: some for the base to continue as training text, and others that only the drift gate asks."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.data.prompt_tokens import encode_prompt

TOPICS = (
    "photosynthesis", "hash tables", "the Roman Republic", "compound interest", "TCP connections", "sourdough bread",
    "prime numbers", "vaccines", "database indexes", "plate tectonics", "jazz harmony", "electric motors",
    "recursion", "supply and demand", "marathon training", "linear regression", "copyright law", "black holes",
    "version control", "bird migration", "memory allocation", "learning Spanish", "quadratic equations",
)  # fmt: skip
REQUESTS = (
    "Explain {} simply.",
    "Give me three facts about {}.",
    "Write a short poem on {}.",
    "Write a Python function related to {}.",
    "Sum up {} in one sentence.",
    "I am confused by {}. Can you help?",
    "Draft an email to a colleague about {}.",
    "Which mistakes do beginners make with {}?",
    "Tell a story that involves {}.",
    "Who knows most about {}?",
    "Hi there. Do you like {}?",
    "Fix the grammar: me and him likes {}.",
    "Say '{}' in German.",
    "When did {} first come up?",
    "List 4 words that go with {}.",
)
OPENINGS = (
    "This section describes {}.",
    "Question: how would you explain {}?\nAnswer:",
    "# Notes on {}\n\n",
    "Abstract. We study {}",
    '"""Utilities for {}."""\n',
    "Reference manual: {}\n\n",
    "Many people ask about {}",
)
HELD_OUT = (
    "What is the capital of Australia?",
    "Hello! How are you today?",
    "What is 12 plus 30?",
    "Name two kinds of fruit.",
    "Is the Moon larger than the Earth?",
    "Translate 'good night' into French.",
    "Why is the sky blue?",
    "How do I reverse a string in JavaScript?",
    "Suggest a name for a grey kitten.",
    "Who painted the Mona Lisa?",
    "Correct this: she go to school yesterday.",
    "What should I pack for a rainy weekend?",
)


def in_chat(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    return encode_prompt(tokenizer, text, in_chat=True, thinking=True)


def for_training(tokenizer: PreTrainedTokenizerBase, count: int) -> list[np.ndarray]:
    """The counts of topics and forms have no common factor, so every pair comes up before one repeats."""
    forms = REQUESTS if tokenizer.chat_template else OPENINGS
    texts = [forms[index % len(forms)].format(TOPICS[index % len(TOPICS)]) for index in range(count)]
    return [(in_chat if tokenizer.chat_template else encode_prompt)(tokenizer, text) for text in texts]
