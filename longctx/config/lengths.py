"""Token counts as people type them, and the limits on them."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator

MAX_LENGTH = 16 * 1024 * 1024
MAX_TRIALS = 10_000
MAX_COUNT = 10**18
"""Of steps, tokens or anything else, so that it fits in 64 bits."""

_UNITS = {"": 1, "k": 1000, "ki": 1024, "m": 1000**2, "mi": 1024**2, "b": 1000**3}
_COUNT = re.compile(r"(\d+(?:\.\d+)?)\s*(ki|mi|k|m|b|)", re.IGNORECASE)


def parse_count(value: object) -> int:
    """`256k` is 256,000 and `256Ki` is 262,144."""
    text = re.sub(r"(?<=\d)[_,](?=\d{3}(?!\d))", "", str(value).strip())
    match = _COUNT.fullmatch(text)
    count = Decimal(match[1]) * _UNITS[match[2].lower()] if match else Decimal(0)
    # "128.000" is 128 to some and 128,000 to others, so a point needs a unit.
    if count < 1 or count != int(count) or (match and "." in match[1] and not match[2]):
        raise ValueError(f"{value!r} is not a token count; write a whole number such as 4096, 256k or 256Ki")
    if count > MAX_COUNT:
        raise ValueError(f"a count must be at most {MAX_COUNT:,}, not {value}")
    return int(count)


def parse_length(value: object) -> int:
    length = parse_count(value)
    if not 2 <= length <= MAX_LENGTH:
        raise ValueError(f"a length must be from 2 to {MAX_LENGTH:,} tokens, not {length:,}")
    return length


def parse_target(value: object) -> int | str:
    return str(value) if re.fullmatch(r"[1-9]\d{0,4}x", str(value)) else parse_length(value)


Count = Annotated[int, BeforeValidator(parse_count)]
Length = Annotated[int, BeforeValidator(parse_length)]
Target = Annotated[int | str, BeforeValidator(parse_target)]
"""A length, or a multiple of the base's window such as `4x`."""
