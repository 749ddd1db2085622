"""A client of an OpenAI-compatible server: where requests and keys go, retries, and what counts as a reply."""

import email.utils
import functools
import ipaddress
import os
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from longctx.errors import LongctxError, check_text, first_line

KEY_VARIABLES = ("LONGCTX_API_KEY", "OPENAI_API_KEY")
_TIMEOUT = httpx.Timeout(3600, connect=20)
_WAITS = (1, 2, 4)
"""Seconds before each retry, where the server names none."""
_LONGEST_WAIT = 120
_TRANSIENT = (408, 429, 500, 502, 503, 504, 529)

Reply = TypeVar("Reply")
Completion = tuple[str, int | None]
"""The text, and how many tokens the server says that it read."""


class ServerFault(LongctxError):
    """The server gave no usable reply, which says nothing about the model."""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


def _retry_after(reply: httpx.Response, usual: float) -> float:
    stated = reply.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(stated))
    with suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(stated).timestamp() - time.time())
    return usual


def _completion(text: Any, read: Any) -> Completion:
    if not isinstance(text, str):
        raise TypeError("no text")
    text.encode()  # JSON can spell half of a surrogate pair
    return text, int(read) if type(read) in (int, float) and 0 < read < 2**63 else None


class Server:
    """It talks only to the address that it is given, and follows no redirect."""

    def __init__(self, url: str, model: str | None = None) -> None:
        try:
            address = httpx.URL(url.strip())
        except (httpx.InvalidURL, UnicodeError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise LongctxError(
                f"--endpoint takes a plain address, such as http://localhost:8080/v1. A key goes in {KEY_VARIABLES[0]}."
            )
        check_text("--served-model", model or "")
        self.root = str(address).rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        direct = _is_loopback(address.host) or urllib.request.proxy_bypass(address.netloc.decode())
        proxies = {} if direct else urllib.request.getproxies()
        self._proxy = proxies.get(address.scheme) or proxies.get("all")
        # A proxy reads plain HTTP, and OpenAI's key may have been set for other programs.
        names = KEY_VARIABLES[:1] if self._proxy and address.scheme == "http" else KEY_VARIABLES
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise LongctxError(f"The key in {' or '.join(KEY_VARIABLES)} holds characters that no header can.")
        self._has_answered = False
        self.model = model or self._only_model()

    @functools.cached_property
    def _transport(self) -> httpx.HTTPTransport:
        try:
            proxy = self._proxy and (self._proxy if "://" in self._proxy else f"http://{self._proxy}")
            return httpx.HTTPTransport(proxy=proxy)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise LongctxError(f"The proxy for {self.root} cannot be used. Add its host to NO_PROXY.") from error

    def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with httpx.Client(transport=self._transport, headers=headers, timeout=_TIMEOUT) as client:
            return client.request("POST" if body else "GET", self.root + path, json=body)

    def _call(self, path: str, body: dict[str, Any] | None, parse: Callable[[Any], Reply]) -> Reply:
        for attempt, usual in enumerate((*_WAITS, 0)):
            wait: float | None = usual
            try:
                reply, self._has_answered = self._send(path, body), True
                reason = f"it answered {reply.status_code}: {' '.join(reply.text.split())}"
                if not reply.is_success:
                    wait = _retry_after(reply, usual) if reply.status_code in _TRANSIENT else None
                    reason = f"give a key in {KEY_VARIABLES[0]}; " * (reply.status_code in (401, 403)) + reason
                elif not (found := reply.json()).get("error"):
                    return parse(found)
            except httpx.HTTPError as error:
                reason = first_line(error)
                wait = usual if self._has_answered and not isinstance(error, httpx.ReadTimeout) else None
            except UnicodeError:
                reason, wait = f"its reply holds half of a surrogate pair or is not UTF-8; {reason}", None
            except (ValueError, TypeError, LookupError, AttributeError):
                reason = f"its reply is not of the usual form; {reason}"
            if wait is None or wait > _LONGEST_WAIT or attempt == len(_WAITS):
                break
            time.sleep(wait)
        reason = f"it asks for a wait of {wait:,.0f} seconds; {reason}" if (wait or 0) > _LONGEST_WAIT else reason
        reason = reason.replace(self._key, "[key]") if self._key else reason
        raise ServerFault(f"Cannot use {self.root}{path}: {reason[:400]}")

    def _only_model(self) -> str:
        names = self._call("/v1/models", None, lambda reply: [str(each["id"]) for each in reply.get("data") or []])
        if len(names) != 1:
            raise LongctxError(f"{self.root} serves {', '.join(names) or 'no model'}. Name one with --served-model.")
        check_text(f"The model's name at {self.root}", names[0])
        return names[0]

    def complete(self, text: str, count: int) -> Completion:
        """The greedy continuation."""

        def parse(reply: Any) -> Completion:
            usage = reply.get("usage")
            return _completion(reply["choices"][0]["text"], isinstance(usage, dict) and usage.get("prompt_tokens"))

        body = {"model": self.model, "prompt": text, "max_tokens": count, "temperature": 0}
        return self._call("/v1/completions", body, parse)

    def complete_raw(self, text: str, count: int) -> Completion:
        """The same by Ollama's own route, the only one on which it leaves out its chat template."""
        options = {"num_predict": count, "temperature": 0}
        body = {"model": self.model, "prompt": text, "raw": True, "stream": False, "options": options}
        return self._call("/api/generate", body, lambda r: _completion(r["response"], r.get("prompt_eval_count")))
