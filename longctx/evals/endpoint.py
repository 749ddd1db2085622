"""A model behind an OpenAI-compatible server, asked as a local one is."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from longctx.data.tokenizer import encode, encode_start, start_tokens
from longctx.evals.server import Completion, Server, ServerFault
from longctx.model.decode import Report

_PROBE = "One, two, three,"
_SLACK_TOKENS = 2
_SLACK_SHARE = 0.002
"""A server's tokenizer may split a few places otherwise."""
_ECHO_CHARACTERS = 256
_MOST_FAULTS_IN_A_ROW = 3
_UNCOUNTED = "The server does not say how many tokens it read, so a cut prompt would go unnoticed."


def _after_echo(prompt: str, reply: str) -> str:
    """What follows the prompt's end, if the reply repeats it with any spacing."""
    ending = re.sub(r"\s", "", prompt[-_ECHO_CHARACTERS:])
    found = re.search(r"\s*".join(map(re.escape, ending)), reply)
    return reply[found.end() :] if found else reply


class Endpoint:
    """A served model that is asked as a `Decoder` is. It counts the prompts that the server cut or failed on."""

    def __init__(self, server: Server, tokenizer: PreTrainedTokenizerBase) -> None:
        self.server, self.tokenizer = server, tokenizer
        self.report: Report = lambda _: None
        self.cut: list[tuple[int, int]] = []
        """The tokens sent and the tokens read."""
        self.notes: list[str] = []
        self.faults: list[ServerFault | None] = []
        """For each prompt in turn, why it got no answer."""

    def _note(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)

    def _size(self, text: str) -> int:
        return len(start_tokens(self.tokenizer)) + len(encode_start(self.tokenizer, text))

    @functools.cached_property
    def _route(self) -> tuple[Callable[[str, int], Completion], int]:
        """How to ask, and the tokens that the server adds to every prompt on that route."""
        read = self.server.complete(_PROBE, 1)[1]
        if read is not None and (added := read - self._size(_PROBE)) > _SLACK_TOKENS:
            try:
                self.server.complete_raw(_PROBE, 1)
            except ServerFault:
                self._note(f"The server adds {added} tokens to every prompt, as a chat template would.")
                return self.server.complete, added
            return self.server.complete_raw, 0
        return self.server.complete, 0

    def _new_text(self, text: str, count: int) -> str:
        (complete, added), sent = self._route, self._size(text)
        reply, read = complete(text, count)
        if (answer := _after_echo(text, reply)) != reply:
            self._note("The server repeats the prompt in its reply, so only what follows it is scored.")
        if (size := self._size(answer)) > max(4 * count, sent // 2):
            raise ServerFault(f"The server sent {size:,} tokens where {count:,} were asked for, so not all are new")
        if read is None:
            self._note(_UNCOUNTED)
        elif read - added < sent * (1 - _SLACK_SHARE) - _SLACK_TOKENS:
            self.cut.append((sent, read - added))
        return answer

    def __call__(self, prompt: torch.Tensor, count: int, _stop: Any = None) -> list[int]:
        """A prompt that the server fails on gets no tokens. After several in a row, the rest are not sent."""
        head, ids = start_tokens(self.tokenizer).tolist(), prompt.tolist()
        ids = ids[len(head) :] if ids[: len(head)] == head else ids  # the server adds the BOS itself
        fault, answer = None, ""
        if len(recent := self.faults[-_MOST_FAULTS_IN_A_ROW:]) == _MOST_FAULTS_IN_A_ROW and all(recent):
            fault = recent[-1]
        else:
            try:
                answer = self._new_text(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), count)
            except ServerFault as error:
                if "_route" not in vars(self):  # it has answered nothing, so nothing is lost
                    raise
                fault = error
        self.faults.append(fault)
        return list(encode(self.tokenizer, answer).tolist())

    def answered(self, trials: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Of one trial for each prompt so far, those that the server answered."""
        if fault := all(self.faults) and next(iter(self.faults), None):
            raise fault
        return [trial for trial, fault in zip(trials, self.faults, strict=True) if not fault]

    def answers(
        self, document: torch.Tensor, questions: Sequence[torch.Tensor], counts: Sequence[int], stop: Any, total: int
    ) -> list[list[int]]:
        """One request a question. The server's own prefix cache is what shares the document's prefill."""
        found = []
        for ids, count in zip(questions, counts, strict=True):
            found.append(self(torch.cat([document, ids]), count))
            self.report(len(found) / len(questions))
        return found

    @property
    def failures(self) -> list[str]:
        found = []
        if faults := list(filter(None, self.faults)):
            found.append(
                f"the server's fault left {len(faults)} of {len(self.faults)} prompts unanswered, which are not "
                f"scored. {faults[0]}"
            )
        if self.cut:
            sent, read = max(self.cut)
            found.append(
                f"the server truncated {len(self.cut)} of the prompts, reading {read:,} of {sent:,} tokens; raise its "
                "context length (-c in llama-server, num_ctx in Ollama, --max-model-len in vLLM)"
            )
        return found
