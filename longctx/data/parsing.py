"""JSON values and CSV rows with their line numbers, for the corpus and for files of questions."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from longctx.errors import LongctxError

MAX_DOCUMENT_CHARACTERS = 2**31
_QUOTED_CHARACTERS = 20


def _invalid_json(error: json.JSONDecodeError, path: Path, line: int) -> LongctxError:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + _QUOTED_CHARACTERS]
    if before.endswith(",") and rest.startswith(("]", "}")):
        reason = f"a comma stands before the closing {rest[0]}"
    else:
        reason = f"{error.msg.removesuffix(' at')} at " + (repr(rest.splitlines()[0]) if rest.strip() else "its end")
    return LongctxError(f"{path}, line {line} is not valid JSON: {reason}.")


def json_values(handle: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each value and its first line. It may run over several, as an array or a printed object does."""
    decoder = json.JSONDecoder()
    for number, line in enumerate(handle, 1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else []
        except json.JSONDecodeError:
            text, at, counted, first = line + handle.read(), 0, 0, number
            try:
                while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
                    first, counted = first + text.count("\n", counted, at), at
                    value, at = decoder.raw_decode(text, at)
                    yield first, value
            except json.JSONDecodeError as error:
                # A row that lacks its closing bracket is noticed only where the next one begins.
                broken = first if error.colno == 1 and first > 1 else number + error.lineno - 1
                raise _invalid_json(error, path, broken) from error


def find_header(lines: Iterable[str], marks: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The index of the first line that is a header under one of the separators in `marks`, and that separator."""
    return next(((at, mark) for at, line in enumerate(lines) for mark in marks if is_header(line.split(mark))), None)


def csv_rows(lines: Iterable[str], path: Path, start: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The header and each row that is not blank. `lines` begins at line `start`, and may end in a Markdown fence."""
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS - 1)
    reader, width, line = csv.reader(lines, strict=True, **dialect), 0, start
    try:
        for cells in reader:
            if width and any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has {len(cells)} fields, and the header has {width}")
            if "".join(cells).strip() and not (start > 1 and cells == ["```"]):
                width = width or len(cells)
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise LongctxError(f"{path}, line {line} is not valid CSV: {error}.") from error
