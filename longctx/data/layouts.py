"""The usual layouts of chat and instruction data, each as the arguments of `apply_chat_template`."""

import json
import math
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from longctx.errors import LongctxError

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "tool", "function", "ipython")},
    "function_call": "assistant",
}
_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents", "chosen")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_REPLIES = ("completion", "response", "output", "answer", "chosen", "solution", "target", "targets")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
_WORDS = ("content", "value", "text", "parts")
_BESIDE_WORDS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "refusal")
_LABELS = ("name", "id", "tool_call_id", "type")
_UNSCORED = ("weight", "training", "train")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """More arguments for the template, such as `tools`."""
    given: Any = None
    """The column's value, untouched."""

    def scores(self, index: int) -> bool:
        message = self.messages[index]
        speaks = message["content"].strip() or any(map(message.get, _BESIDE_WORDS))
        return message["role"] == "assistant" and bool(speaks) and all(message.get(key, True) for key in _UNSCORED)


def is_message(value: Any) -> bool:
    usual = ({"role", "content"}, {"role", "parts"}, {"from", "value"})
    return isinstance(value, dict) and any(keys <= set(value) for keys in usual)


def names_a_conversation(columns: Collection[str]) -> bool:
    has_turns, has_prompt, has_reply = (not set(keys).isdisjoint(columns) for keys in (_TURNS, _PROMPTS, _REPLIES))
    return has_turns or (has_prompt and has_reply)


def _decoded(value: Any, where: str) -> Any:
    """A CSV, and many a parquet file, holds lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise LongctxError(f"{where} holds plain text where a list or an object belongs: {value[:40]!r}.") from error


def _content(content: Any, role: str, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content.get("parts", [content]) if isinstance(content, dict) else content
    is_spoken = role in ("user", "assistant", "system")
    if isinstance(parts, list) and (is_spoken or all(isinstance(part, dict) for part in content)):
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not (odd := [part for part, text in zip(parts, texts, strict=True) if not isinstance(text, str)]):
            return "".join(map(str, texts))
        if is_spoken:
            found = ", ".join(odd[0]) if isinstance(odd[0], dict) else type(odd[0]).__name__
            raise LongctxError(f"{where}: a message has a part that is not text, but: {found}.")
    return json.dumps(content, ensure_ascii=False)


def _is_on(value: Any, key: str, where: str) -> bool:
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))):
            return bool(number)
    raise LongctxError(f"{where}: a message's {key} is {value!r}. Give 0 or 1.")


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise LongctxError(f"{where} has a list of {type(turn).__name__}. Give one text, or a list of messages.")
    turn = {key: value for key, value in turn.items() if value is not None}
    named = turn.pop("role", None) or turn.pop("from", None) or turn.pop("speaker", None)
    if not isinstance(named, str):
        raise LongctxError(f"{where}: a message has no role. It has: {', '.join(turn)}.")
    role = _ROLES.get(unicodedata.normalize("NFKC", named).strip(" \t\n.:").lower(), named)
    content = _content(next((turn.pop(key) for key in _WORDS if turn.get(key, "") != ""), None), role, where)
    turn = {key: _is_on(value, key, where) if key in _UNSCORED else value for key, value in turn.items()}
    unread = [key for key, value in turn.items() if value and isinstance(value, str | list | dict)]
    if not content and not any(map(turn.get, _BESIDE_WORDS)) and "content" not in turn and set(unread) - set(_LABELS):
        raise LongctxError(f"{where}: a message has no content. It has: {', '.join(unread)}. Call its words content.")
    if named == "function_call":
        calls = _decoded(content, where)
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": role, "content": "", "tool_calls": [{"type": "function", "function": c} for c in calls]}
    return {"role": role, "content": content} | {key: value for key, value in turn.items() if key != "content"}


def _turns(value: Any, role: str, where: str) -> list[Message]:
    if isinstance(value, list):
        return [_message(turn, where) for turn in value]
    return [_message({"role": role, "content": value}, where)]


def _earlier(item: Any, where: str) -> list[Message]:
    """An item of `history`: a message, a pair of texts, or an object with a prompt and a reply."""
    if isinstance(item, dict) and not {"role", "from", "speaker"}.isdisjoint(item):
        return [_message(item, where)]
    if isinstance(item, dict):
        roles = _ROLES | dict.fromkeys(_PROMPTS, "user") | dict.fromkeys(_REPLIES, "assistant")
        by_role = {roles.get(key.lower()): value for key, value in item.items()}
        item = [by_role["user"], by_role["assistant"]] if {"user", "assistant"} <= set(by_role) else item
    if not isinstance(item, list) or len(item) > 2:
        raise LongctxError(f"{where}: history holds {str(item)[:60]!r}, which is neither a message nor a pair of them.")
    pair = zip(("user", "assistant"), item, strict=False)
    return [_message(each if is_message(each) else {"role": role, "content": each}, where) for role, each in pair]


def _exchange(row: Mapping[str, Any], prompt: str, reply: str, where: str) -> list[Message]:
    asked, answered = row[prompt], _turns(row[reply], "assistant", where)
    if answered and answered[0]["role"] in ("system", "user"):  # a preferred reply that repeats its prompt
        return answered
    if isinstance(asked, str):
        asked = "\n\n".join([asked, *(str(row[key]) for key in _CONTEXTS if key != prompt and row.get(key))])
    history = _decoded(row.get("history"), where) or []
    earlier = [turn for item in (history if isinstance(history, list) else [history]) for turn in _earlier(item, where)]
    return [*earlier, *_turns(asked, "user", where), *answered]


def conversation_in(row: Mapping[str, Any], column: str | None, where: str) -> Conversation | None:
    """The conversation in `column` or, without one, in any usual layout. The row's keys are in lower case."""
    prompt, reply = (next((key for key in keys if key in row), None) for keys in (_PROMPTS, _REPLIES))
    usual = (key for key in _TURNS if key in row and not (key == reply and prompt))
    turns = column or next((key for key in usual if key != "contents" or isinstance(row[key], list)), None)
    if turns:
        listed = _decoded(row[turns], where) or []
        if not isinstance(listed, list):
            raise LongctxError(f"{where}: column {turns!r} holds {type(listed).__name__}, not a list of messages.")
        messages = _turns(listed, "", where)
    elif prompt and reply:
        messages = _exchange(row, prompt, reply, where) if row[reply] not in (None, "") else []
    else:
        return None
    system = next((row[key] for key in _SYSTEMS if row.get(key)), None)
    if messages and isinstance(system, str | list | dict) and messages[0]["role"] != "system":
        messages = [_message({"role": "system", "content": system}, where), *messages]
    options = _decoded(row.get("chat_template_kwargs"), where) or {}
    if not isinstance(options, dict):
        raise LongctxError(f"{where}: chat_template_kwargs holds {type(options).__name__}, not an object.")
    options = options | ({"tools": tools} if (tools := _decoded(row.get("tools"), where)) else {})
    return Conversation(messages, options, row[turns] if turns else None)
