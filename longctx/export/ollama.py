"""A Modelfile: the context length, the chat template in Go's syntax, and the stop tokens."""

import calendar
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

from transformers import PreTrainedTokenizerBase

from longctx.data.chat import SLOT, render, turn_ender
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import start_tokens
from longctx.errors import LongctxError
from longctx.export.gguf_vocabulary import STOP_ROLES

GGUF = "model.gguf"
_DATE = "\ue001"
"""A private-use character on each side of a date's format."""
_MARKS_DATES = "{% macro strftime_now(form) %}" + _DATE + "{{ form }}" + _DATE + "{% endmacro %}\n"
_MONTH = "slice currentDate 5 7"
_DATE_FIELDS = {
    "%Y": "{{ slice currentDate 0 4 }}",
    "%m": f"{{{{ {_MONTH} }}}}",
    "%d": "{{ slice currentDate 8 10 }}",
    **{
        field: "".join(f'{{{{ if eq ({_MONTH}) "{at:02}" }}}}{names[at]}{{{{ end }}}}' for at in range(1, 13))
        for field, names in (("%b", calendar.month_abbr), ("%B", calendar.month_name))
    },
}
"""Ollama gives a template the date only as 2025-12-31."""
_PROBES: dict[str, tuple[str | None, list[str]]] = {
    "a single message": (None, ["a"]),
    "a system message": ("s", ["a"]),
    "several turns": (None, ["a", "b", "c", "d", "e"]),
    "several turns after a system message": ("s", ["a", "b", "c", "d", "e"]),
    "spaces around a message, which the template trims": (None, [" a "]),
    "a thought in an earlier answer, which the template removes": (None, ["a", "<think>\nb\n</think>\n\nc", "d"]),
}
"""A system message and turns on which Ollama's prompt is compared with the template's."""


def _rendered(tokenizer: PreTrainedTokenizerBase, system: str | None, turns: list[str]) -> str:
    """With each date left as its format. Ollama adds any BOS itself."""
    messages = [{"role": "system", "content": system}] * (system is not None)
    messages += [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    text = render(tokenizer, messages, "A Modelfile", True, chat_template=_MARKS_DATES + tokenizer.get_chat_template())
    return text.removeprefix(tokenizer.decode(start_tokens(tokenizer)))


def _around(tokenizer: PreTrainedTokenizerBase, system: str | None, turns: int) -> list[str]:
    """The template's text around each message."""
    parts = _rendered(tokenizer, system, [SLOT] * turns).split(SLOT)
    if len(parts) != turns + 1 + (system == SLOT):
        raise LongctxError("The chat template leaves out or repeats a message, so it has no form for a Modelfile.")
    return parts


def _constant(text: str) -> str:
    """Ollama drops any character of a Modelfile that Go does not call printable, such as a no-break space."""
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    spelled = (escapes.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return '{{ "' + "".join(spelled) + '" }}' if text else ""


def _date_field(field: str) -> str:
    return _DATE_FIELDS.get(field) or _constant(datetime.now().strftime(field))


def _go(text: str) -> str:
    return "".join(
        "".join(map(_date_field, re.split("(%-?.)", part))) if at % 2 else _constant(part)
        for at, part in enumerate(text.split(_DATE))
    )


@dataclass(frozen=True)
class _Frame:
    """A chat template, as the text that it puts around messages. It holds no tools."""

    opening: str
    before_answer: str
    before_user: str
    prompt: str
    before_system: str
    after_system: str
    system_last: bool = False
    """The system message goes into the user's last turn, as Mistral's does, and not at the start."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        opening, before_answer, before_user, prompt = _around(tokenizer, None, 3)
        frame = cls(opening, before_answer, before_user, prompt, opening, "\n\n")
        with suppress(LongctxError):  # the template takes no system message, so one goes ahead of the user's words
            parts = _around(tokenizer, SLOT, 3)
            if _rendered(tokenizer, "a", [SLOT] * 3).partition(SLOT)[0] == parts[0]:
                return replace(
                    frame, before_system=parts[2].removeprefix(before_user), after_system=parts[3], system_last=True
                )
            return replace(frame, before_system=parts[0], after_system=parts[1])
        return frame

    def prompt_for(self, system: str | None, turns: list[str]) -> str:
        """What `go_template` gives."""
        stated = "" if system is None else self.before_system + system + self.after_system
        earlier = "".join(turn + (self.before_answer, self.before_user)[at % 2] for at, turn in enumerate(turns[:-1]))
        start = self.opening + earlier + stated if self.system_last else (stated or self.opening) + earlier
        return start + turns[-1] + self.prompt

    def go_template(self) -> str:
        system = f"{_go(self.before_system)}{{{{ $.System }}}}{_go(self.after_system)}"
        start, in_turn = f"{{{{ if .System }}}}{system}{{{{ else }}}}{_go(self.opening)}{{{{ end }}}}", ""
        if self.system_last:
            start, in_turn = _go(self.opening), f"{{{{ if and $last $.System }}}}{system}{{{{ end }}}}"
        return (
            f"{start}{{{{ range $at, $_ := .Messages }}}}{{{{ $last := eq (len (slice $.Messages $at)) 1 }}}}"
            f'{{{{ if eq .Role "user" }}}}{in_turn}{{{{ .Content }}}}'
            f"{{{{ if $last }}}}{_go(self.prompt)}{{{{ else }}}}{_go(self.before_answer)}{{{{ end }}}}"
            '{{ else if eq .Role "assistant" }}{{ .Content }}'
            f"{{{{ if not $last }}}}{_go(self.before_user)}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
        )


def _differences(tokenizer: PreTrainedTokenizerBase, frame: _Frame) -> list[str]:
    found = []
    for name, (system, turns) in _PROBES.items():
        with suppress(LongctxError):  # the template refuses this conversation
            found += [name] * (frame.prompt_for(system, turns) != _rendered(tokenizer, system, turns))
    forms = "".join(frame.prompt_for("s", ["a"]).split(_DATE)[1::2] + frame.opening.split(_DATE)[1::2])
    if frozen := sorted(set(re.findall("%-?.", forms)) - set(_DATE_FIELDS)):
        found.append(f"the date's {' '.join(frozen)}, which stays as it is now")
    return found + ["tools, which it leaves out"] * bool(re.search(r"\btools\b", str(tokenizer.chat_template)))


def write_modelfile(tokenizer: PreTrainedTokenizerBase, window: int, path: Path) -> list[str]:
    """Returns a warning if Ollama's prompts will differ from the chat template's."""
    frame = _Frame.of(tokenizer) if tokenizer.chat_template else None
    texts = [turn_ender(tokenizer) if frame else None, *(tokenizer.decode([token]) for token in stop_tokens(tokenizer))]
    stops = [text for text in dict.fromkeys(texts) if text]
    # A stop token that the GGUF names needs no text.
    named = {tokenizer.decode([token]) for token in stop_tokens(tokenizer)[: len(STOP_ROLES)]}
    odd = [stop for stop in stops if '"' in stop or not stop.isprintable()]
    if unnamed := [stop for stop in odd if stop not in named]:
        raise LongctxError(f"A Modelfile cannot hold the stop text {unnamed[0]!r}. Use --format gguf.")
    lines = [f"FROM ./{GGUF}", f"PARAMETER num_ctx {window}"]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop not in odd]
    # Ollama's usual penalty would make the model avoid the very words that it is asked to find.
    lines += ["PARAMETER repeat_penalty 1", f'TEMPLATE """{frame.go_template() if frame else "{{ .Prompt }}"}"""']
    path.write_text("\n".join(lines) + "\n", "utf-8")
    if found := frame and _differences(tokenizer, frame):
        return [f"Warning: Ollama's prompt differs from the chat template's on {'; '.join(found)}."]
    return []
