"""One file or hub split as a stream of documents."""

import csv
import glob
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from longctx.config.sections.data import DataSettings
from longctx.data.formats import COMPRESSIONS, format_of, mask_path
from longctx.data.layouts import Conversation, conversation_in
from longctx.errors import LongctxError, first_line

MAX_DOCUMENT_CHARACTERS = 2**31
_BLOCK_CHARACTERS = 2**18
_ROWS_AT_A_TIME = 16
_ROWS_TO_FIND_THE_COLUMN = 1000
_ESCAPED = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)+"(?:\t|$)')

Row = dict[str, Any]


@dataclass(frozen=True)
class Document:
    """One of: text in blocks, token ids with an optional loss mask, or a conversation."""

    where: str
    blocks: Iterable[str] = ()
    ids: np.ndarray | None = None
    mask: np.ndarray | None = None
    conversation: Conversation | None = None


@dataclass(frozen=True)
class Reading:
    """How to read, and what to advise where that fails."""

    settings: DataSettings
    chat: bool = False
    alone: bool = True
    """The file is the only one, so a setting that suits it harms no other."""

    @property
    def column_key(self) -> str:
        return "finetune.column" if self.chat else "data.column"


@contextmanager
def _open_text(path: Path, reading: Reading) -> Iterator[IO[str]]:
    """Decompressed by Arrow, which notices a stream that was cut short, and decoded with any line ending."""
    encoding = reading.settings.encoding
    try:
        stream = pyarrow.input_stream(str(path), COMPRESSIONS.get(path.suffix.lower()))
        with io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding) as handle:
            yield handle
    except UnicodeError as error:
        raise LongctxError(f"{path} is not {encoding} text. {_encoding_advice('latin-1', reading)}") from error
    except OSError as error:
        raise LongctxError(f"Cannot read {path}: {first_line(error)}") from error


def _encoding_advice(example: str, reading: Reading) -> str:
    if reading.alone:
        return f"Name its encoding, as in --set data.encoding={example}."
    return f"A source's files must share one encoding, so save this one as {reading.settings.encoding}."


def check_size(where: object, characters: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise LongctxError(f"{where} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters a document. Split it.")


def _text_blocks(path: Path, reading: Reading) -> Iterator[str]:
    check_size(path, path.stat().st_size)
    with _open_text(path, reading) as handle:
        while block := handle.read(_BLOCK_CHARACTERS):
            if "\0" in block:
                raise LongctxError(
                    f"{path} holds NUL characters, as utf-16 does. {_encoding_advice('utf-16', reading)}"
                )
            yield block


def _arrays(path: Path) -> Iterator[Document]:
    try:
        ids = np.load(path, mmap_mode="r")
        mask = np.load(mask_path(path), mmap_mode="r") if mask_path(path).exists() else None
    except (ValueError, EOFError, OSError) as error:
        raise LongctxError(f"{path} or its mask is not a readable .npy file: {first_line(error)}") from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise LongctxError(f"{path} must hold integer ids in 1 or 2 dimensions, not {ids.dtype} in {ids.ndim}.")
    if mask is not None and mask.shape != ids.shape:
        raise LongctxError(f"{mask_path(path)} has shape {mask.shape}, but the ids have {ids.shape}.")
    for index, row in enumerate(np.atleast_2d(ids)):
        yield Document(str(path), ids=row, mask=None if mask is None else np.atleast_2d(mask)[index])


def _plain(name: str) -> str:
    return name.strip(' "\ufeff\r\n').casefold()


def _document(row: Row, place: str, reading: Reading) -> Document | None:
    """None where the row has neither the column nor a usual layout of a conversation."""
    column = reading.settings.column
    fields = {_plain(key): value for key, value in row.items()}
    fields |= {_plain(column): row[column]} if column in row else {}
    value = fields.get(_plain(column))
    if _plain(column) not in fields or isinstance(value, list) or reading.chat:
        named = _plain(column) if _plain(column) in fields else None
        is_usual = column in ("text", "messages")
        found = conversation_in(fields, named, place) if named or is_usual else None
        return Document(place, conversation=found) if found else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return Document(place)
    if not isinstance(value, str):
        raise LongctxError(f"{place}: column {column!r} holds {type(value).__name__}, not text.")
    text = value.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Document(place, (text[i : i + _BLOCK_CHARACTERS] for i in range(0, len(text), _BLOCK_CHARACTERS)))


def _no_column(row: Row, where: str, reading: Reading) -> LongctxError:
    if not any(isinstance(value, str | list) for value in row.values()):
        advice = "None of them holds text."
    elif reading.alone:
        advice = f"Set {reading.column_key}."
    else:
        advice = "If it is not data, move it out of the folder. A source's tables must share one name for the column."
        advice += f" If they do, give it in {reading.column_key}."
    return LongctxError(f"{where} has no column {reading.settings.column!r}. It has: {', '.join(row)}. {advice}")


def rows_as_documents(rows: Iterable[Row], where: str, reading: Reading) -> Iterator[Document]:
    """A row without the column is empty, unless no row has it."""
    lacking, found = None, False
    for number, row in enumerate(rows, 1):
        document = _document(row, f"{where}, row {number}", reading)
        found = found or document is not None
        lacking = lacking or row
        if not found and number == _ROWS_TO_FIND_THE_COLUMN:
            break
        yield document or Document(where)
    if lacking and not found:
        raise _no_column(lacking, where, reading)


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
                raise LongctxError(f"{path}, line {broken} is not valid JSON: {error.msg}.") from error


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= set(value) or {"from", "value"} <= set(value))


def _json_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with _open_text(path, reading) as handle:
        for _, value in json_values(handle, path):
            is_turns = isinstance(value, list) and all(map(_is_message, value[:1]))
            for row in value if isinstance(value, list) and not is_turns else [value]:
                yield row if isinstance(row, dict) else {reading.settings.column: row}


def _dialect(path: Path, reading: Reading) -> dict[str, Any]:
    """The separator is the one under which the header names the column.

    A TSV has no quoting. pandas and spreadsheets quote it even so, which shows where a field spans lines or has
    its quotes doubled.
    """
    with _open_text(path, reading) as handle:
        lines = (line for line in handle if line.strip())
        header, column = next(lines, ""), _plain(reading.settings.column)
        named = [mark for mark in ",;\t" if mark in header and column in map(_plain, header.split(mark))]
        mark = named[0] if named else "\t" if format_of(path) == "tsv" else ","
        bare = format_of(path) == "tsv" and mark == "\t" and '"' not in header and reading.settings.rules > 1
        bare = bare and all(line.count(mark) == header.count(mark) and not _ESCAPED.search(line) for line in lines)
    spaced = f"{mark} " in header and reading.settings.rules > 1
    return {"delimiter": mark, "quoting": csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL, "skipinitialspace": spaced}


def _csv_rows(path: Path, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS - 1)
    dialect = _dialect(path, reading)
    with _open_text(path, reading) as handle:
        reader, header, line = csv.reader(handle, strict=True, **dialect), list[str](), 1
        try:
            for row in reader:
                if header and any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} fields and the header has {len(header)}")
                if "".join(row).strip():
                    yield from [dict(zip(header, row, strict=False))] if header else []
                    header = header or row
                line = reader.line_num + 1
        except csv.Error as error:
            raise LongctxError(f"{path}, line {line} is not valid CSV: {error}.") from error


def without_nulls(value: Any) -> Any:
    """Arrow gives every message and tool call the keys of all the others."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return {k: without_nulls(v) for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def quiet_datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # its errors are reported once, by the caller
    datasets.disable_progress_bars()
    return datasets


def _arrow_rows(path: Path, kind: str) -> Iterator[Row]:
    try:
        if kind == "parquet":
            batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(_ROWS_AT_A_TIME)
            rows = (row for batch in batches for row in batch.to_pylist())
        elif kind == "saved":
            rows = quiet_datasets().load_from_disk(str(path)).with_format(None)
        else:
            rows = quiet_datasets().load_dataset("arrow", data_files=glob.escape(str(path)), streaming=True)["train"]
        yield from ({key: without_nulls(value) for key, value in row.items()} for row in rows)
    except Exception as error:  # Arrow and datasets each raise their own
        raise LongctxError(f"Cannot read {path} as {kind}: {first_line(error)}") from error


def read_file(path: Path, reading: Reading) -> Iterator[Document]:
    kind = format_of(path) or "text"
    if kind in ("text", "code"):
        yield Document(str(path), _text_blocks(path, reading))
    elif kind == "npy":
        yield from _arrays(path)
    elif kind in ("json", "csv", "tsv"):
        yield from rows_as_documents((_json_rows if kind == "json" else _csv_rows)(path, reading), str(path), reading)
    else:
        yield from rows_as_documents(_arrow_rows(path, kind), str(path), reading)
