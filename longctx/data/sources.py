"""What `--data` names: its splits, their documents, and what identifies them."""

import functools
import re
import sysconfig
import tokenize
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longctx.config.sections.data import DataSettings
from longctx.data import readers
from longctx.data.readers import Document
from longctx.errors import LongctxError, first_line

PG19 = "emozilla/pg19"
_SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
# Tests, installed packages, and tables that a program wrote.
_NOT_LIBRARY = re.compile(
    r"^(tests?|idle_test|site-packages|dist-packages|encodings|pydoc_data|config-.*|_sysconfig.*)$"
)


@dataclass(frozen=True)
class Split:
    name: str
    identity: Any
    """Changes when the text does."""
    documents: Callable[[], Iterator[Document]]


def _files_split(name: str, paths: list[Path], read: Callable[[Path], Iterator[Document]]) -> Split:
    masks = [readers.mask_path(path) for path in paths if path.suffix == ".npy" and readers.mask_path(path).exists()]
    identity = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths + masks]
    return Split(name, identity, lambda: (document for path in paths for document in read(path)))


def _builtin() -> dict[str, Split]:
    """The running interpreter's standard library."""
    root = Path(sysconfig.get_paths()["stdlib"])
    found: dict[str, list[Path]] = {"train": [], "validation": [], "test": []}
    tops = [top for top in root.iterdir() if not _NOT_LIBRARY.match(top.name)]
    paths = [path for top in tops for path in (top.rglob("*.py") if top.is_dir() else [top]) if path.suffix == ".py"]
    for code, path in sorted((zlib.crc32(path.relative_to(root).as_posix().encode()), path) for path in paths):
        if not any(map(_NOT_LIBRARY.match, path.relative_to(root).parts)):
            found[{0: "validation", 1: "validation", 2: "test"}.get(code % 10, "train")].append(path)

    def read(path: Path) -> Iterator[Document]:
        with tokenize.open(path) as handle:
            yield Document(str(path), [handle.read()])

    return {name: _files_split(f"builtin ({name})", paths, read) for name, paths in found.items()}


def _split_of(path: Path, root: Path) -> str | None:
    """`train/a.txt`, `data/train.jsonl` and `train-00000-of-00023.parquet` are all in `train`."""
    *folders, name = (part.lower() for part in path.relative_to(root).parts)
    stem = re.split(r"\.|-\d{5}", name)[0]
    return next((_SPLIT_NAMES[part] for part in (*folders[:2], stem) if part in _SPLIT_NAMES), None)


def _local(root: Path, settings: DataSettings) -> dict[str, Split]:
    read = functools.partial(readers.read_file, settings=settings)
    if root.is_file():
        return {"train": _files_split(str(root), [root], read)}
    visible = [p for p in sorted(root.rglob("*")) if not any(part[0] == "." for part in p.relative_to(root).parts)]
    paths = [path for path in visible if path.is_file() and readers.format_of(path) and path.stem != "README"]
    if any(readers.format_of(path) == "arrow" for path in paths):  # `save_to_disk` puts its notes beside the data
        paths = [path for path in paths if path.name not in ("state.json", "dataset_info.json", "dataset_dict.json")]
    if not paths:
        raise LongctxError(f"{root} holds no data files. These are read, also as .gz or .zst: {readers.SUFFIXES}.")
    found: dict[str | None, list[Path]] = {}
    for path in paths:
        found.setdefault(_split_of(path, root), []).append(path)
    if None in found and "train" not in found:
        found["train"] = found[None]
    return {name: _files_split(f"{root} ({name})", paths, read) for name, paths in found.items() if name}


def _hub_error(name: str, error: Exception) -> LongctxError:
    if "script" in str(error).lower():
        advice = " Use --data pg19 for its parquet copy." if name.endswith("pg19") else " Use a parquet copy of it."
        return LongctxError(f"{name} is a script data set, which the datasets library no longer runs.{advice}")
    if name == PG19:
        return LongctxError(
            f"The text is PG19 from the hub ({PG19}), which is the default, and the hub did not serve it: "
            f"{first_line(error)} To use your own long texts, name a file or folder with --data."
        )
    return LongctxError(f"{name} is not a file or folder here, and the hub did not serve it: {first_line(error)}")


def _hub(name: str, settings: DataSettings) -> dict[str, Split]:
    try:
        streams = readers.load_stream(name, **({"name": settings.subset} if settings.subset else {}))
    except Exception as error:  # the hub's client and each HTTP library raise their own
        raise _hub_error(name, error) from error

    def rows(split: str) -> Iterator[dict[str, Any]]:
        try:
            yield from streams[split]
        except Exception as error:
            raise _hub_error(name, error) from error

    def split(key: str) -> Split:
        label = f"{name} ({key})"
        return Split(
            label, [name, settings.subset, key], lambda: readers.rows_as_documents(rows(key), label, settings.column)
        )

    chosen = {settings.split: "train"} if settings.split else {k: _SPLIT_NAMES[k] for k in streams if k in _SPLIT_NAMES}
    if not chosen or not set(chosen) <= set(streams):
        raise LongctxError(f"{name} has the splits {', '.join(streams)}. Name one of them in data.split.")
    return {role: split(key) for key, role in chosen.items()}


def open_source(settings: DataSettings) -> dict[str, Split]:
    """The source's splits by role. A source that is not divided has only `train`."""
    name, path = settings.source, Path(settings.source).expanduser()
    is_local = name not in ("builtin", "pg19") and bool(name) and path.exists()
    if (is_local or name == "builtin") and (settings.subset or settings.split):
        raise LongctxError(f"data.subset and data.split are for hub data sets, and {name} is not one.")
    if name == "builtin":
        return _builtin()
    if is_local:
        return _local(path, settings)
    if name != "pg19" and (not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or readers.format_of(path)):
        raise LongctxError(f"No data at {name!r}. Give a file, a folder, a hub data set's owner/name, pg19 or builtin.")
    return _hub(PG19 if name == "pg19" else name, settings)
