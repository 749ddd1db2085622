"""A model behind an OpenAI-compatible server, asked as a local one is."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import httpx
import torch
from transformers import PreTrainedTokenizerBase

from longctx.data.tokenizer import encode, encode_start, start_tokens
from longctx.errors import LongctxError, first_line

KEY_VARIABLES = ("LONGCTX_API_KEY", "OPENAI_API_KEY")
_TIMEOUT = httpx.Timeout(3600, connect=20)
_PROBE = "One, two, three,"
_SLACK_TOKENS = 2
_SLACK_SHARE = 0.002
"""A server's tokenizer may split a few places otherwise."""


class Server:
    """It talks only to the address that it is given, and follows no redirect."""

    def __init__(self, url: str, model: str | None = None) -> None:
        try:
            address = httpx.URL(url.strip())
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise LongctxError(
                f"--endpoint takes a plain address, such as http://localhost:8080/v1. A key goes in {KEY_VARIABLES[0]}."
            )
        self.root = str(address).rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in KEY_VARIABLES)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise LongctxError(f"The key in {' or '.join(KEY_VARIABLES)} holds characters that no header can.")
        self.model = model or self._only_model()

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            reply = httpx.request(
                "POST" if body else "GET", self.root + path, json=body, headers=headers, timeout=_TIMEOUT
            )
            if reply.is_success:
                return dict(reply.json())
            reason = f"it answered {reply.status_code}: {' '.join(reply.text.split())}"
            reason = f"give a key in {KEY_VARIABLES[0]}; {reason}" if reply.status_code in (401, 403) else reason
        except httpx.HTTPError as error:
            reason = first_line(error)
        except (ValueError, TypeError):
            reason = "its answer is not a JSON object"
        reason = reason.replace(self._key, "[key]") if self._key else reason
        raise LongctxError(f"Cannot use {self.root}{path}: {reason[:400]}")

    def _only_model(self) -> str:
        names = [str(each.get("id")) for each in self.call("/v1/models").get("data") or [] if isinstance(each, dict)]
        if len(names) != 1:
            raise LongctxError(f"{self.root} serves {', '.join(names) or 'no model'}. Name one with --served-model.")
        return names[0]

    def complete(self, text: str, count: int) -> tuple[str, int | None]:
        """The greedy continuation, and how many tokens the server says that it read."""
        body = {"model": self.model, "prompt": text, "max_tokens": count, "temperature": 0}
        reply = self.call("/v1/completions", body)
        try:
            return str(reply["choices"][0]["text"]), (reply.get("usage") or {}).get("prompt_tokens")
        except (LookupError, TypeError, AttributeError):
            raise LongctxError(f"{self.root}/v1/completions did not answer with a completion.") from None

    def complete_raw(self, text: str, count: int) -> tuple[str, int | None]:
        """The same by Ollama's own route, the only one on which it leaves out its chat template."""
        options = {"num_predict": count, "temperature": 0}
        body = {"model": self.model, "prompt": text, "raw": True, "stream": False, "options": options}
        reply = self.call("/api/generate", body)
        return str(reply.get("response", "")), reply.get("prompt_eval_count")


class Endpoint:
    """A served model that is asked as a `Decoder` is. It counts the prompts that the server cut."""

    def __init__(self, server: Server, tokenizer: PreTrainedTokenizerBase) -> None:
        self.server, self.tokenizer = server, tokenizer
        self.cut: list[tuple[int, int]] = []
        """The tokens sent and the tokens read."""
        self.notes: list[str] = []

    def _size(self, text: str) -> int:
        return len(start_tokens(self.tokenizer)) + len(encode_start(self.tokenizer, text))

    @functools.cached_property
    def _route(self) -> tuple[Any, int]:
        """How to ask, and the tokens that the server adds to every prompt on that route."""
        read = self.server.complete(_PROBE, 1)[1]
        if read is None:
            self.notes.append("The server does not say how many tokens it read, so a cut prompt would go unnoticed.")
        elif (added := read - self._size(_PROBE)) > _SLACK_TOKENS:
            try:
                self.server.complete_raw(_PROBE, 1)
            except LongctxError:
                self.notes.append(f"The server adds {added} tokens to every prompt, as a chat template would.")
                return self.server.complete, added
            return self.server.complete_raw, 0
        return self.server.complete, 0

    def __call__(self, prompt: torch.Tensor, count: int, _stop: Any = None) -> list[int]:
        head, ids = start_tokens(self.tokenizer).tolist(), prompt.tolist()
        text = self.tokenizer.decode(ids[len(head) :] if ids[: len(head)] == head else ids)  # it adds the BOS itself
        (complete, added), sent = self._route, self._size(text)
        answer, read = complete(text, count)
        if read is not None and read - added < sent * (1 - _SLACK_SHARE) - _SLACK_TOKENS:
            self.cut.append((sent, read - added))
        return list(encode(self.tokenizer, answer).tolist())

    def answers(
        self, document: torch.Tensor, questions: Sequence[torch.Tensor], counts: Sequence[int], stop: Any, total: int
    ) -> list[list[int]]:
        """One request a question. The server's own prefix cache is what shares the document's prefill."""
        return [self(torch.cat([document, ids]), count) for ids, count in zip(questions, counts, strict=True)]

    @property
    def failures(self) -> list[str]:
        if not self.cut:
            return []
        sent, read = max(self.cut)
        return [
            f"the server truncated {len(self.cut)} of the prompts, reading {read:,} of {sent:,} tokens; raise its "
            "context length (-c in llama-server, num_ctx in Ollama, --max-model-len in vLLM)"
        ]
