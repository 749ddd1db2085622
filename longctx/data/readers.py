"""One file or hub split as a stream of documents."""

import csv
import glob
import io
import itertools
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

from longctx import files
from longctx.config import tables
from longctx.config.sections.data import DataSettings
from longctx.data.formats import COMPRESSIONS, format_of, mask_path
from longctx.data.layouts import Conversation, conversation_in, is_message, names_a_conversation
from longctx.data.parsing import MAX_DOCUMENT_CHARACTERS, csv_rows, find_header, json_values
from longctx.errors import LongctxError, first_line

_BLOCK_CHARACTERS = 2**18
_ROWS_AT_A_TIME = 16
_ROWS_TO_FIND_THE_COLUMN = 1000
_LINES_TO_FIND_THE_HEADER = 50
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
    lacks_column: bool = False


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

    @property
    def any_layout(self) -> bool:
        """No column was chosen, so a conversation may have any usual layout."""
        return self.settings.column in ("text", "messages")


@contextmanager
def _open_text(path: Path, reading: Reading) -> Iterator[IO[str]]:
    """Decompressed by Arrow, which notices a stream that was cut short, and decoded with any line ending."""
    encoding = reading.settings.encoding
    try:
        stream = pyarrow.input_stream(path.open("rb"), COMPRESSIONS.get(path.suffix.lower()))
        with io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding) as handle:
            yield handle
    except UnicodeError as error:
        raise _not_text(path, reading) from error
    except OSError as error:
        raise LongctxError(f"Cannot read {path}: {first_line(error)}") from error


def _not_text(path: Path, reading: Reading, sign: str = "") -> LongctxError:
    encoding = reading.settings.encoding
    if not reading.alone:
        advice = f"A source's files must share one encoding, so save this one as {encoding}."
    elif encoding == "utf-8":
        advice = "Save it as UTF-8 text, or name its encoding, as in --set data.encoding=latin-1 or utf-16."
    else:
        advice = "Save it as UTF-8 text, and leave data.encoding out."
    return LongctxError(f"{path} is not {encoding} text{sign}. {advice}")


def check_size(where: object, characters: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise LongctxError(f"{where} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters a document. Split it.")


def _text_blocks(path: Path, reading: Reading) -> Iterator[str]:
    check_size(path, path.stat().st_size)
    files.refuse_binary(path)
    with _open_text(path, reading) as handle:
        while block := handle.read(_BLOCK_CHARACTERS):
            if "\0" in block:
                raise _not_text(path, reading, ": it holds NUL characters")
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
    if "." in column and _plain(column) not in fields:
        fields = {_plain(key): value for key, value in tables.flatten(row).items()} | fields
    value = fields.get(_plain(column))
    if _plain(column) not in fields or isinstance(value, list) or reading.chat:
        named = _plain(column) if _plain(column) in fields else None
        found = conversation_in(fields, named, place) if named or reading.any_layout else None
        return Document(place, conversation=found) if found else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return Document(place)
    if not isinstance(value, str):
        raise LongctxError(f"{place}: column {column!r} holds {type(value).__name__}, not text. Give each text a row.")
    text = value.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Document(place, (text[i : i + _BLOCK_CHARACTERS] for i in range(0, len(text), _BLOCK_CHARACTERS)))


def _no_column(row: Row, where: str, reading: Reading) -> LongctxError:
    row = tables.flatten(row)
    turns = [value for value in row.values() if isinstance(value, list) and any(map(is_message, value[:1]))]
    if not turns and not any(isinstance(value, str) for value in row.values()):
        advice = "None of them holds text."
        advice += " Give each list of rows a file of its own." * any(map(_is_rows, row.values()))
    elif reading.alone:
        advice = f"Set {reading.column_key}."
    else:
        advice = "If it is not data, move it out of the folder. A source's tables must share one name for the column."
        advice += f" If they do, give it in {reading.column_key}."
    return LongctxError(f"{where} has no column {reading.settings.column!r}. It has: {', '.join(row)}. {advice}")


def rows_as_documents(rows: Iterable[Row], where: str, reading: Reading) -> Iterator[Document]:
    """A row without the column is left out, unless no row has it."""
    lacking, found = None, False
    for number, row in enumerate(rows, 1):
        document = _document(row, f"{where}, row {number}", reading)
        found = found or document is not None
        lacking = lacking or row
        if not found and number == _ROWS_TO_FIND_THE_COLUMN:
            break
        yield document or Document(where, lacks_column=True)
    if lacking and not found:
        raise _no_column(lacking, where, reading)


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) and not is_message(each) for each in value[:1])


def _unwrapped(value: Any, reading: Reading) -> Any:
    """The rows of a file such as `{"version": 1, "data": [...]}`."""
    if not isinstance(value, dict) or _names_columns(list(value), reading):
        return value
    lists = list(filter(_is_rows, tables.flatten(value).values()))
    return lists[0] if len(lists) == 1 and _plain(reading.settings.column) not in tables.flatten(value) else value


def _json_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with _open_text(path, reading) as handle:
        values = (value for _, value in json_values(handle, path))
        first = list(itertools.islice(values, 2))
        for value in itertools.chain([_unwrapped(first[0], reading)] if len(first) == 1 else first, values):
            is_turns = isinstance(value, list) and all(map(is_message, value[:1]))
            for row in value if isinstance(value, list) and not is_turns else [value]:
                yield row if isinstance(row, dict) else {reading.settings.column: row}


def _names_columns(names: list[str], reading: Reading) -> bool:
    plain = set(map(_plain, names))
    return _plain(reading.settings.column) in plain or (reading.any_layout and names_a_conversation(plain))


def _header(lines: list[str], marks: str, reading: Reading) -> tuple[int, str]:
    """Its index and separator. A title may stand above it, but not what could be a header or a row."""
    if found := find_header(lines, marks, lambda cells: _names_columns(cells, reading)):
        at, mark = found
        *above, width = (sum(map(bool, map(_plain, line.split(mark)))) for line in lines[: at + 1])
        if sum(above[-1:]) < width and not any(line.count('"') % 2 for line in lines[:at]):
            return found
    at = next((at for at, line in enumerate(lines) if line.strip()), 0)
    return at, max(marks, key="".join(lines[at : at + 1]).count)


def _csv_rows(path: Path, reading: Reading) -> Iterator[Row]:
    """A TSV has no quoting, unless a field spans lines or has its quotes doubled, as pandas and spreadsheets write."""
    is_tsv, lenient = format_of(path) == "tsv", reading.settings.rules > 1
    with _open_text(path, reading) as handle:
        first = list(itertools.islice(handle, _LINES_TO_FIND_THE_HEADER))
        at, mark = _header(first, "\t,;" if is_tsv else ",;\t", reading)
        header, lines = "".join(first[at : at + 1]), filter(str.strip, itertools.chain(first[at + 1 :], handle))
        bare = is_tsv and mark == "\t" and '"' not in header and lenient
        bare = bare and all(line.count(mark) == header.count(mark) and not _ESCAPED.search(line) for line in lines)
    dialect = {"delimiter": mark, "quoting": csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL}
    dialect["skipinitialspace"] = f"{mark} " in header and lenient
    with _open_text(path, reading) as handle:
        rows = (cells for _, cells in csv_rows(itertools.islice(handle, at, None), path, at + 1, **dialect))
        names = next(rows, [])
        yield from (dict(zip(names, cells, strict=False)) for cells in rows)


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
            batches = pyarrow.parquet.ParquetFile(pyarrow.OSFile(bytes(path)), pre_buffer=False).iter_batches(
                _ROWS_AT_A_TIME
            )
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
