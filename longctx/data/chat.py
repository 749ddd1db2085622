"""Conversations through a tokenizer's chat template."""

import re
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from longctx.errors import LongctxError

SLOT = "\ue000"
"""A private-use character that marks where content goes in a rendered template."""


def render(tokenizer: PreTrainedTokenizerBase, messages: list[Any], where: str, prompt: bool = False) -> str:
    if not tokenizer.chat_template:
        raise LongctxError(f"{where} needs a chat template, and this tokenizer has none. See finetune.chat_template.")
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))
    except TemplateError as error:
        raise LongctxError(f"{where}: the chat template refused it: {error}") from error


def frame(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """What the template puts before a user's only message, and between it and the reply."""
    before, after = render(tokenizer, [{"role": "user", "content": SLOT}], "A chat prompt", prompt=True).split(SLOT)
    return before, after


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase, messages: list[Any], where: str
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, and a mask that is true on the assistant's words and on the token that ends its turn."""
    if not all(isinstance(m, dict) and isinstance(m.get("content"), str) and m.get("role") for m in messages):
        raise LongctxError(f"{where}: each message needs a role and a content that is text.")
    text = render(tokenizer, messages, where)
    # Few templates mark the assistant's part, so render the frame alone and walk the two together.
    frame = render(tokenizer, [{**m, "content": f"{SLOT}{i}{SLOT}"} for i, m in enumerate(messages)], where)
    parts = re.split(f"{SLOT}(\\d+){SLOT}", frame)
    spoken, cursor = np.zeros(len(text) + 1, bool), len(parts[0])
    for index, after in zip(parts[1::2], parts[2::2], strict=True):
        message = messages[int(index)]
        forms = (message["content"], message["content"].strip())
        content = next((form for form in forms if text.startswith(form + after, cursor)), None)
        if content is None:
            raise LongctxError(
                f"{where}: the chat template rewrites message {int(index) + 1}, so its turn cannot be found."
            )
        if message["role"] == "assistant":
            spoken[cursor : cursor + len(content) + bool(after)] = True
        cursor += len(content) + len(after)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return np.array(encoded["input_ids"]), np.array([spoken[a:b].any() for a, b in encoded["offset_mapping"]])
