"""Where a needle goes in a haystack of tokens."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx.model.branches import Spans

_SENTENCE_END = re.compile(
    "[.!?\u3002\uff01\uff1f\uff0e\uff61\u061f\u06d4\u0964\u0965\u0589\u1362\u104b\u17d4\u0f0d]"
    "[\"'\u201d\u2019\u300d\u300f\u00bb]?\\Z"
)
"""Full stops of the Latin, CJK, Arabic, Indic, Armenian, Ethiopic, Burmese, Khmer and Tibetan scripts, and a quote."""
_NEAR_TOKENS, _NEAR_CHARACTERS, _MOST_TOKENS = 32, 128, 256
_CHARACTER_TOKENS = 4
"""A character has at most four bytes."""


def _text_before(tokenizer: PreTrainedTokenizerBase, haystack: np.ndarray, at: int) -> str | None:
    """The last few characters, or None if `at` is inside one or before its accent."""
    following = tokenizer.decode(haystack[at : at + _CHARACTER_TOKENS])
    if following and unicodedata.category(following[0]).startswith("M"):
        return None
    # Some tokenizers give up on a whole run of bytes that starts inside a character, so several starts are tried.
    texts = (tokenizer.decode(haystack[max(0, at - count) : at]) for count in range(2 * _CHARACTER_TOKENS, 0, -1))
    return next((text for text in texts if not text.endswith("\ufffd")), None)


def sentence_start(tokenizer: PreTrainedTokenizerBase, haystack: np.ndarray, place: int) -> int:
    """Back up to the end of a sentence if one is near, and otherwise to the end of a character."""
    characters = len(tokenizer.decode(haystack[max(0, place - _NEAR_TOKENS) : place]))
    reach = np.clip(_NEAR_TOKENS * _NEAR_CHARACTERS // max(characters, 1), _NEAR_TOKENS, _MOST_TOKENS)
    reach, whole = max(min(reach, len(haystack) // 8), 2 * _CHARACTER_TOKENS), []
    for at in range(place, max(place - reach, 0), -1):
        if (text := _text_before(tokenizer, haystack, at)) is not None:
            if _SENTENCE_END.search(text):
                return at
            whole.append(at)
    return whole[0] if whole else place if place > reach else 0


def planted(
    head: np.ndarray, haystack: np.ndarray, needles: Sequence[np.ndarray], places: Sequence[int]
) -> tuple[np.ndarray, Spans]:
    """`head`, then the haystack with the needles inserted in their order at the `places`. Also each needle's span."""
    pieces = np.split(haystack, sorted(places))
    parts = [head, pieces[0], *(part for pair in zip(needles, pieces[1:], strict=True) for part in pair)]
    ends = np.cumsum(list(map(len, parts))).tolist()
    return np.concatenate(parts), tuple(zip(ends[1:-1:2], ends[2::2], strict=True))
