"""A Modelfile: the context length, the chat template in Go's syntax, and the stop tokens."""

import json

from transformers import PreTrainedTokenizerBase

from longctx.data.chat import SLOT, render, turn_ender
from longctx.data.tokenizer import start_tokens
from longctx.errors import LongctxError

GGUF = "model.gguf"


def _frame(tokenizer: PreTrainedTokenizerBase, *roles: str) -> list[str]:
    """The template's text around each message, as Go string constants. Ollama adds any BOS itself."""
    text = render(tokenizer, [{"role": role, "content": SLOT} for role in roles], "A Modelfile", prompt=True)
    parts = text.removeprefix(tokenizer.decode(start_tokens(tokenizer))).split(SLOT)
    if len(parts) != len(roles) + 1:
        raise LongctxError("The chat template leaves out or repeats a message, so it has no form for a Modelfile.")
    return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in parts]


def go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """For a system message and then turns of the user and the assistant. It holds no tools."""
    opening, before_answer, before_user, prompt = _frame(tokenizer, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _frame(tokenizer, "system", "user")
    except LongctxError:  # the template takes no system message, so one goes ahead of the user's first words
        before_system, after_system = opening, '{{ "\\n\\n" }}'
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
        f"{{{{ if $last }}}}{prompt}{{{{ else }}}}{before_answer}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{{{{ if not $last }}}}{before_user}{{{{ end }}}}'
        "{{ end }}{{ end }}"
    )


def modelfile(tokenizer: PreTrainedTokenizerBase, window: int) -> str:
    chats = bool(tokenizer.chat_template)
    stops = dict.fromkeys(filter(None, [turn_ender(tokenizer) if chats else None, tokenizer.eos_token]))
    if odd := [stop for stop in stops if set(stop) & set('"\r\n')]:
        raise LongctxError(f"A Modelfile cannot hold the stop text {odd[0]!r}. Use --format gguf.")
    lines = [f"FROM ./{GGUF}", f"PARAMETER num_ctx {window}", *(f'PARAMETER stop "{stop}"' for stop in stops)]
    # Ollama's usual penalty would make the model avoid the very words that it is asked to find.
    template = go_template(tokenizer) if chats else "{{ .Prompt }}"
    lines += ["PARAMETER repeat_penalty 1", f'TEMPLATE """{template}"""']
    return "\n".join(lines) + "\n"
