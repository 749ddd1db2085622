"""The usual layouts of chat and instruction data, each as the arguments of `apply_chat_template`."""

import json
from collections.abc import Mapping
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
_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "chosen")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_REPLIES = ("completion", "response", "output", "answer", "chosen", "solution", "target", "targets")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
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
        return message["role"] == "assistant" and all(message.get(key, True) for key in _UNSCORED)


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
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if role not in ("user", "assistant", "system") or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False)
    raise LongctxError(f"{where}: each message needs a role and a content that is text.")


def _message(turn: Any, where: str) -> Message:
    turn = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    named = turn.pop("role", None) or turn.pop("from", None) or turn.pop("speaker", None)
    if not isinstance(named, str):
        raise LongctxError(f"{where}: each message needs a role and a content that is text.")
    role = _ROLES.get(named.strip().lower(), named)
    content = _content(next((turn.pop(key) for key in ("content", "value", "text") if key in turn), None), role, where)
    if named == "function_call":
        calls = _decoded(content, where)
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": role, "content": "", "tool_calls": [{"type": "function", "function": c} for c in calls]}
    return {"role": role, "content": content, **turn}


def _turns(value: Any, role: str, where: str) -> list[Message]:
    if isinstance(value, list):
        return [_message(turn, where) for turn in value]
    return [_message({"role": role, "content": value}, where)]


def _exchange(row: Mapping[str, Any], prompt: str, reply: str, where: str) -> list[Message]:
    asked, answered = row[prompt], _turns(row[reply], "assistant", where)
    if answered and answered[0]["role"] in ("system", "user"):  # a preferred reply that repeats its prompt
        return answered
    if isinstance(asked, str):
        asked = "\n\n".join([asked, *(str(row[key]) for key in _CONTEXTS if key != prompt and row.get(key))])
    earlier = [
        {"role": role, "content": text}
        for pair in _decoded(row.get("history"), where) or []
        for role, text in zip(("user", "assistant"), pair, strict=False)
    ]
    return [*earlier, *_turns(asked, "user", where), *answered]


def conversation_in(row: Mapping[str, Any], column: str | None, where: str) -> Conversation | None:
    """The conversation in `column` or, without one, in any usual layout. The row's keys are in lower case."""
    prompt, reply = (next((key for key in keys if key in row), None) for keys in (_PROMPTS, _REPLIES))
    turns = column or next((key for key in _TURNS if key in row and not (key == reply and prompt)), None)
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
    if messages and isinstance(system, str) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    options = dict(_decoded(row.get("chat_template_kwargs"), where) or {})
    options |= {"tools": tools} if (tools := _decoded(row.get("tools"), where)) else {}
    return Conversation(messages, options, row[turns] if turns else None)
