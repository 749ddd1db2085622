"""One file or hub split as a stream of documents."""

import csv
import glob
import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow

from longctx.config.sections.data import DataSettings
from longctx.errors import LongctxError, first_line

MAX_DOCUMENT_CHARACTERS = 2**31
_BLOCK_CHARACTERS = 2**18
_ROWS_AT_A_TIME = 16
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".npy": "npy",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = ", ".join(_FORMATS)


@dataclass(frozen=True)
class Document:
    """One of: text in blocks, token ids with an optional loss mask, or a conversation."""

    where: str
    blocks: Iterable[str] = ()
    ids: np.ndarray | None = None
    mask: np.ndarray | None = None
    messages: list[Any] | None = None


def format_of(path: Path) -> str | None:
    if path.name.endswith(".mask.npy"):
        return None
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return _FORMATS.get(inner.suffix.lower())


def mask_path(path: Path) -> Path:
    return path.with_suffix(".mask.npy")


def _encoding(settings: DataSettings) -> str:
    return "utf-8-sig" if settings.encoding == "utf-8" else settings.encoding


@contextmanager
def _open_text(path: Path, settings: DataSettings) -> Iterator[IO[str]]:
    """Decompressed by Arrow, which notices a stream that was cut short, and decoded with any line ending."""
    try:
        stream = pyarrow.input_stream(str(path), _COMPRESSIONS.get(path.suffix.lower()))
        with io.TextIOWrapper(stream, _encoding(settings)) as handle:
            yield handle
    except UnicodeError as error:
        raise LongctxError(
            f"{path} is not {settings.encoding} text. Name its encoding, as in --set data.encoding=latin-1."
        ) from error
    except OSError as error:
        raise LongctxError(f"Cannot read {path}: {first_line(error)}") from error


def check_size(where: object, characters: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise LongctxError(f"{where} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters a document. Split it.")


def _text_blocks(path: Path, settings: DataSettings) -> Iterator[str]:
    check_size(path, path.stat().st_size)
    with _open_text(path, settings) as handle:
        while block := handle.read(_BLOCK_CHARACTERS):
            if "\0" in block:
                raise LongctxError(f"{path} holds NUL characters. If it is UTF-16, use --set data.encoding=utf-16.")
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


def rows_as_documents(rows: Iterable[dict[str, Any]], where: str, column: str) -> Iterator[Document]:
    for number, row in enumerate(rows, 1):
        name = column if column in row else next((key for key in row if _plain(key) == _plain(column)), None)
        if name is None:
            raise LongctxError(f"{where} has no column {column!r}. It has: {', '.join(row)}. Set data.column.")
        value, place = row[name], f"{where}, row {number}"
        if isinstance(value, list):
            yield Document(place, messages=value)
        elif isinstance(value, str) or value is None:
            text = (value or "").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
            yield Document(place, (text[i : i + _BLOCK_CHARACTERS] for i in range(0, len(text), _BLOCK_CHARACTERS)))
        else:
            raise LongctxError(f"{place}: column {name!r} holds {type(value).__name__}, not text.")


def _delimiter(path: Path, settings: DataSettings) -> str:
    """The separator under which the header names the wanted column."""
    with _open_text(path, settings) as handle:
        header = next((line for line in handle if line.strip()), "")
    usual = "\t" if ".tsv" in path.suffixes else ","
    named = [mark for mark in ",;\t" if mark in header and _plain(settings.column) in map(_plain, header.split(mark))]
    return named[0] if named else usual


def _check_csv(path: Path, settings: DataSettings, delimiter: str) -> None:
    """pandas drops or shifts the extra fields of some rows without a word, so count them first."""
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS - 1)
    with _open_text(path, settings) as handle:
        reader, width, line = csv.reader(handle, delimiter=delimiter, strict=True), 0, 1
        try:
            for row in reader:
                width = width or (len(row) if "".join(row).strip() else 0)
                if width and any(row[width:]):
                    raise csv.Error(f"it has {len(row)} fields and the header has {width}")
                line = reader.line_num + 1
        except csv.Error as error:
            raise LongctxError(f"{path}, line {line} is not valid CSV: {error}.") from error


def _name_broken_json(path: Path, settings: DataSettings) -> None:
    """Arrow counts rows within a block, so read the file again to find the line."""
    with _open_text(path, settings) as handle:
        number = 0
        try:
            for number, line in enumerate(handle):
                whole_file = number == 0 and line.lstrip().startswith("[")
                if line.strip() and not isinstance(
                    json.loads(line + handle.read() if whole_file else line), dict | list
                ):
                    raise json.JSONDecodeError("expected an object", "", 0)
        except json.JSONDecodeError as error:
            at = number + (error.lineno if whole_file else 1)
            raise LongctxError(f"{path}, line {at} is not valid JSON: {error.msg}.") from error


def load_stream(path: str, **options: Any) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # its errors are reported once, by the caller
    datasets.disable_progress_bars()
    return datasets.load_dataset(path, streaming=True, **options)


@contextmanager
def _as_utf8(path: Path, settings: DataSettings) -> Iterator[Path]:
    """The JSON and CSV loaders each honour encodings and compression only in part, so they get a plain copy."""
    if settings.encoding == "utf-8" and path.suffix.lower() not in _COMPRESSIONS:
        yield path
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        with _open_text(path, settings) as original:
            shutil.copyfileobj(original, copy)
        copy.flush()
        yield Path(copy.name)


def _table_rows(path: Path, kind: str, settings: DataSettings) -> Iterator[dict[str, Any]]:
    options: dict[str, Any] = {"batch_size": _ROWS_AT_A_TIME} if kind == "parquet" else {}
    if kind == "csv":
        options = {"sep": _delimiter(path, settings), "na_filter": False, "index_col": False}
        options |= {"chunksize": _ROWS_AT_A_TIME, "converters": {settings.column: str}}
        _check_csv(path, settings, options["sep"])
    with _as_utf8(path, settings) if kind in ("csv", "json") else nullcontext(path) as readable:
        try:
            if readable.stat().st_size:
                yield from load_stream(kind, data_files=glob.escape(str(readable)), split="train", **options)
        except Exception as error:  # Arrow and pandas each raise their own
            if kind == "json":
                _name_broken_json(path, settings)
            raise LongctxError(f"Cannot read {path} as {kind}: {first_line(error)}") from error


def read_file(path: Path, settings: DataSettings) -> Iterator[Document]:
    kind = format_of(path) or "text"
    if kind == "text":
        yield Document(str(path), _text_blocks(path, settings))
    elif kind == "npy":
        yield from _arrays(path)
    else:
        yield from rows_as_documents(_table_rows(path, kind, settings), str(path), settings.column)
