"""Conversations through a tokenizer's chat template. The tokens are always the template's own."""

import functools
import itertools
import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from longctx.data.layouts import Conversation, Message
from longctx.errors import LongctxError, check_text, first_line

SLOT = "\ue000"
"""A private-use character that marks where content goes in a rendered template."""
_MARK = re.compile("\U000ffff0(\\d+)\U000ffff1")
_MARKS_ITS_ANSWERS = re.compile(r"{%-?\s*generation\s*-?%}")
_CLOSING_VERBS = {"": "/", "begin": "end", "start": "end", "START": "END"}
_OPEN_THOUGHT = re.compile(
    r"(<\|?|\[)(begin|start|START|)(?i:(?!end)((?:\w+[_:])*_?(?:think|thought|reason)\w*\|?[>\]]))\s*$"
)
"""Such as `<think>`, `[THINK]` or `<|begin_of_thought|>`, at the end of a prompt."""


def _applied(tokenizer: PreTrainedTokenizerBase, messages: list[Any], where: str, **options: Any) -> Any:
    if not tokenizer.chat_template:
        raise LongctxError(f"{where} needs a chat template, and this tokenizer has none. See finetune.chat_template.")
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise LongctxError(f"{where}: the chat template refused it: {first_line(error)}") from error


def render(
    tokenizer: PreTrainedTokenizerBase, messages: list[Any], where: str, prompt: bool = False, **options: Any
) -> str:
    text = str(_applied(tokenizer, messages, where, tokenize=False, add_generation_prompt=prompt, **options))
    check_text(where, text)
    return text


def user_turn(tokenizer: PreTrainedTokenizerBase, text: str, thinking: bool = False) -> str:
    """A user's only message, up to the reply. Without `thinking`, a thought that the template opens is closed."""
    options = {} if thinking else {"enable_thinking": False}
    whole = render(tokenizer, [{"role": "user", "content": text}], "A chat prompt", prompt=True, **options)
    if not thinking and (opened := _OPEN_THOUGHT.search(whole[-64:])) and not text.rstrip().endswith(opened[0].strip()):
        bracket, verb, name = opened.groups()
        return f"{whole}{bracket}{_CLOSING_VERBS[verb]}{name}\n\n"
    return whole


def frame(tokenizer: PreTrainedTokenizerBase, thinking: bool = False) -> tuple[str, str]:
    """What the template puts before a user's only message, and between it and the reply."""
    before, *after = user_turn(tokenizer, SLOT, thinking).split(SLOT)
    if len(after) != 1:
        raise LongctxError("The chat template leaves out or repeats the user's message, so no prompt can be built.")
    return before, after[0]


def _until_the_user(tokenizer: PreTrainedTokenizerBase) -> str:
    """What lies between an answer and the user's next words."""
    turns = [{"role": role, "content": SLOT} for role in ("user", "assistant", "user")]
    return "".join(render(tokenizer, turns, "A chat turn").split(SLOT)[-2:-1])


def last_closing(tokenizer: PreTrainedTokenizerBase) -> str:
    """What follows the answer that ends a conversation."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": SLOT}]
    return render(tokenizer, turns, "A chat turn").rpartition(SLOT)[2].strip()


def turn_ender(tokenizer: PreTrainedTokenizerBase) -> str:
    """What ends an assistant's turn: the first added token after its words, or else all the text after them.

    Where a template closes no turn, as GLM-4's, it is the token that opens the user's next one.
    """
    closing = last_closing(tokenizer)
    after = closing or _until_the_user(tokenizer)
    added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after]
    return min(added, key=lambda token: (after.index(token), -len(token)), default=closing)


def _mark(index: int) -> str:
    return f"\U000ffff0{index}\U000ffff1"


def _marked(message: Message, index: int) -> Message:
    """With a mark at each end of its words, inside any space that the template may trim."""
    content = message["content"]
    start = len(content) - len(content.lstrip())
    end = start + len(content.strip())
    return {**message, "content": content[:start] + _mark(index) + content[start:end] + _mark(index) + content[end:]}


def _shared_start(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


@dataclass(frozen=True)
class ChatEncoder:
    """Finds the assistant's turns between the other roles' words.

    Only those words are marked, so a template may rewrite, trim or add to an answer in any way.
    """

    tokenizer: PreTrainedTokenizerBase

    @functools.cached_property
    def ender(self) -> str:
        return turn_ender(self.tokenizer)

    @functools.cached_property
    def _between_turns(self) -> str:
        return _until_the_user(self.tokenizer)

    def _lead(self, before: list[Message], where: str, options: dict[str, Any]) -> tuple[str, str]:
        """What the model is given after the last of `before` and ahead of its answer, and the header in that."""
        closed, prompted = (
            _MARK.split(render(self.tokenizer, before, where, prompt, **options))[-1] for prompt in (False, True)
        )
        if closed == prompted:  # the template has no generation prompt
            answered = render(self.tokenizer, [*before, {"role": "assistant", "content": SLOT}], where, **options)
            prompted = _MARK.split(answered)[-1].rpartition(SLOT)[0].rstrip(" ")
        return prompted.lstrip(), prompted[_shared_start(closed, prompted) :]

    def _turns(self, text: str, start: int, end: int, header: str, count: int) -> list[tuple[int, int]]:
        """The spans of `count` answers in a row, which lie between `start` and the next words at `end`."""
        if self.ender and (last := text.rfind(self.ender, start, end)) >= 0:
            end = last + len(self.ender)
        elif end < len(text):
            end -= _shared_start(text[start:end][::-1], self._between_turns[::-1])
        cuts = [start]
        if count > 1 and header.strip():
            for match in re.finditer(rf"\s*{re.escape(header.lstrip())}", text[start:end]):
                cuts += [start + match.start(), start + match.end()]
        return list(zip(cuts[::2], [*cuts[1::2], end], strict=True))

    def _spoken(self, conversation: Conversation, text: str, where: str) -> np.ndarray:
        messages, options = conversation.messages, conversation.options
        marked = [each if each["role"] == "assistant" else _marked(each, at) for at, each in enumerate(messages)]
        parts = _MARK.split(render(self.tokenizer, marked, where, **options))
        if "".join(parts[::2]) != text:
            raise LongctxError(f"{where}: the chat template rewrites a user's or a tool's words, so no turn is found.")
        places = np.cumsum([len(part) for part in parts[::2]]).tolist()
        ends = {int(index): order for order, index in enumerate(parts[1::2])}
        spoken, leads = np.zeros(len(text), bool), dict[str, tuple[str, str]]()
        order = -1
        for is_answer, group in itertools.groupby(range(len(messages)), lambda at: messages[at]["role"] == "assistant"):
            run = list(group)
            if not is_answer:
                order = max(order, *(ends.get(index, -1) for index in run))
                continue
            first, count, follows = run[0], len(run), run[0] - 1 in ends
            role = messages[first - 1]["role"] if follows else "user"
            if role not in leads:
                before = marked[:first] if follows else [_marked({"role": "user", "content": "a"}, 0)]
                leads[role] = self._lead(before, where, options)
            lead, header = leads[role]
            start, end = places[order] if order >= 0 else 0, places[order + 1]
            if follows:
                between = text[start:end].lstrip()
                start = end - len(between) + _shared_start(between, lead)
            else:
                start = max(text.find(header, start, end), start) + len(header)
            turns = self._turns(text, start, end, header, count)
            for at, (low, high) in enumerate(turns):
                spoken[low:high] = conversation.scores(first + (at if len(turns) == count else count - 1))
        return spoken

    def _by_the_templates_mask(self, conversation: Conversation, where: str) -> tuple[np.ndarray, np.ndarray]:
        options = {"return_dict": True, "return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
        found = _applied(self.tokenizer, conversation.messages, where, **options, **conversation.options)
        ids, mask = np.array(found["input_ids"]), np.array(found["assistant_masks"], bool)
        for end in np.flatnonzero(mask[:-1] & ~mask[1:]) + 1:  # some templates leave the end token out of the mask
            for count in range(1, 4):
                if self.ender and self.tokenizer.decode(ids[end : end + count]).strip() == self.ender:
                    mask[end : end + count] |= self.ender not in self.tokenizer.decode(ids[max(end - 2, 0) : end])
                    break
        return ids, mask

    def __call__(self, conversation: Conversation, where: str) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and a mask that is true on the assistant's words and on the token that ends its turn."""
        messages = conversation.messages
        text = render(self.tokenizer, messages, where, **conversation.options)
        all_scored = all(conversation.scores(at) for at, each in enumerate(messages) if each["role"] == "assistant")
        if all_scored and _MARKS_ITS_ANSWERS.search(str(self.tokenizer.chat_template)):
            return self._by_the_templates_mask(conversation, where)
        before = np.append(0, np.cumsum(self._spoken(conversation, text, where)))
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"], int).reshape(-1, 2).T
        # A tokenizer that trims offsets gives a token of spaces no width. It goes with the character before it.
        return np.array(encoded["input_ids"]), before[ends] > before[np.minimum(starts, np.maximum(ends - 1, 0))]
