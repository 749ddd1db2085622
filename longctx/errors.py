"""The ways an operation ends early. The command line turns each into one message and an exit code."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


class LongctxError(Exception):
    """Bad input or settings. The message says what was wrong, where, and what to do."""

    exit_code = 2


class Unsuited(LongctxError):
    """The recipe cannot do what was asked, and another may."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}".strip())
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.reason, str(self).removeprefix(f"{self.reason}.").strip())


class GateFailed(LongctxError):
    """A stage's gate failed. Its checkpoint and verdict are kept."""

    exit_code = 3


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def check_text(where: object, text: str) -> None:
    """No tokenizer or file takes a surrogate. JSON can spell one, and Python keeps an argument's bad byte as one."""
    if not text.isascii() and (found := _SURROGATE.search(text)):
        byte = ", or a byte that is not UTF-8" * ("\udc80" <= found[0] <= "\udcff")
        raise LongctxError(f"{where} holds half of a surrogate pair{byte}: {found[0]!a}. Mend or remove it.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """By name and wording, so that asking needs no torch."""
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or "can't allocate memory" in str(error)
