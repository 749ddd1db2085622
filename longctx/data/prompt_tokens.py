"""A prompt's tokens: those that the tokenizer gives its whole text, in the chat template or after any BOS."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.data import chat
from longctx.data.tokenizer import encode_start, encode_text, start_tokens
from longctx.errors import check_text

_SEAM_CHARACTERS = 256
"""No token of a question reaches further back into its document."""


def _in_template(tokenizer: PreTrainedTokenizerBase, text: str, thinking: bool) -> np.ndarray:
    """The user's words stay text, even where they spell a special token."""
    whole, (before, after) = chat.user_turn(tokenizer, text, thinking), chat.frame(tokenizer, thinking)
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    if not any(name in text for name in tokenizer.convert_ids_to_tokens(list(special))):
        return encode_start(tokenizer, whole)
    found = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, spans = found["input_ids"], found["offset_mapping"]
    marks = [at for at, token in enumerate(ids) if token in special]
    low = max((at + 1 for at in marks if spans[at][0] < len(before.rstrip())), default=0)
    high = min((at for at in marks if spans[at][1] > len(whole) - len(after.lstrip())), default=len(ids))
    (words,) = encode_text(tokenizer, [whole[spans[low][0] : spans[high - 1][1]]])
    return np.array(ids[:low] + words + ids[high:], np.int64)


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, text: str, in_chat: bool = False, thinking: bool = False
) -> np.ndarray:
    """The start of a text, or a user's only message. Without `thinking`, the answer comes next, not a thought."""
    check_text("The prompt", text)
    if in_chat:
        return _in_template(tokenizer, text, thinking)
    return np.array([*start_tokens(tokenizer), *encode_text(tokenizer, [text])[0]], np.int64)


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int(np.cumprod(first[:size] == second[:size]).sum())


def chat_head(tokenizer: PreTrainedTokenizerBase, text: str = "") -> np.ndarray:
    """The tokens ahead of a haystack in a user's message that begins with `text`."""
    return encode_start(tokenizer, (chat.frame(tokenizer)[0] + text).removesuffix(" "))  # a word brings its own space


def encode_questions(
    tokenizer: PreTrainedTokenizerBase, document: str, questions: Sequence[str], in_chat: bool
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """A head, the document and a tail for each question, which together are the prompt `document + question`."""
    end = document[-_SEAM_CHARACTERS:]
    alone, *asked = (encode_prompt(tokenizer, end + each, in_chat) for each in (chat.SLOT, *questions))
    cut = min(_shared(alone, each) for each in asked)
    whole = encode_prompt(tokenizer, document + questions[0], in_chat)[: cut - len(asked[0])]
    head = _shared(whole, chat_head(tokenizer) if in_chat else start_tokens(tokenizer))
    return whole[:head], whole[head:], [each[cut:] for each in asked]
