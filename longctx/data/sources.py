"""What one `--data` names: its splits, their documents, and what identifies them."""

import functools
import re
import sysconfig
import tokenize
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longctx.config.sections.data import DataSettings
from longctx.data import first_rules, folders, formats
from longctx.data.hub import PG19, HubSet
from longctx.data.readers import Document, Reading, read_file, rows_as_documents
from longctx.errors import LongctxError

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
    files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    name: str
    splits: dict[str, Split]
    """By role. A source that is not divided has only `train`."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each file or hub split that is not read, and why."""
    revision: str | None = None


def _parts(path: Path) -> list[Path]:
    """The files whose change would change the text."""
    if path.is_dir():
        return sorted(part for part in path.iterdir() if not part.name.startswith("cache-"))
    return [path, *filter(Path.exists, [formats.mask_path(path)] * (path.suffix == ".npy"))]


def _files_split(name: str, paths: list[Path], root: Path, read: Callable[[Path], Iterator[Document]]) -> Split:
    parts = [part for path in paths for part in _parts(path)]
    identity = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    names = [path.relative_to(root).as_posix() for path in paths]
    return Split(name, identity, lambda: (document for path in paths for document in read(path)), names)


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

    return {name: _files_split(f"builtin ({name})", paths, root, read) for name, paths in found.items()}


def _holds_text(path: Path, reading: Reading) -> bool:
    try:
        return any(each.conversation or any(each.blocks) for each in read_file(path, reading))
    except LongctxError:
        return False


def _local(root: Path, settings: DataSettings, chat: bool) -> Source:
    reading = Reading(settings, chat)
    if root.is_file() or (formats.is_saved_data_set(root) and settings.rules > 1):
        split = _files_split(str(root), [root], root.parent, functools.partial(read_file, reading=reading))
        return Source(str(root), {"train": split})
    if settings.rules == 1:
        listing = first_rules.list_folder(root)
    else:
        listing = folders.list_folder(root, functools.partial(_holds_text, reading=reading))
    if not listing.splits:
        raise LongctxError(
            f"{root} holds no data files. Source code is read, and these, also as .gz or .zst: {formats.SUFFIXES}."
        )
    alone = sum(map(len, listing.splits.values())) == 1
    read = functools.partial(read_file, reading=Reading(settings, chat, alone))
    splits = {role: _files_split(f"{root} ({role})", paths, root, read) for role, paths in listing.splits.items()}
    return Source(str(root), splits, {path.relative_to(root).as_posix(): why for path, why in listing.left_out.items()})


def _hub(name: str, settings: DataSettings, chat: bool) -> Source:
    hub = HubSet(name, settings)
    known, revision = hub.noted["splits"], hub.noted["revision"]
    role_of = first_rules.SPLIT_NAMES.get if settings.rules == 1 else folders.role_in
    # Of `train_sft` and `train_gen`, the first. The plain name comes before both.
    ranked = sorted(known, key=lambda key: key not in first_rules.SPLIT_NAMES)
    chosen = {"train": settings.split} if settings.split else {r: k for k in reversed(ranked) if (r := role_of(k))}
    if not chosen or not set(chosen.values()) <= set(known):
        raise LongctxError(f"{name} has the splits {', '.join(known)}. Name one of them in data.split.")

    def split(key: str) -> Split:
        label = f"{name} ({key})"
        identity = [name, settings.subset, key, *[revision] * (settings.rules > 1)]
        return Split(label, identity, lambda: rows_as_documents(hub.rows(key), label, Reading(settings, chat)), [key])

    unread = {key: "another split has its role, or it names none" for key in known if key not in chosen.values()}
    return Source(name, {role: split(key) for role, key in chosen.items()}, unread, revision)


def _open(name: str, settings: DataSettings, chat: bool) -> Source:
    path = Path(name).expanduser()
    if name == "builtin":
        return Source(name, _builtin())
    if _is_local(name):
        return _local(path, settings, chat)
    if name != "pg19" and (
        not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or formats.format_of(path) not in (None, "code")
    ):
        raise LongctxError(f"No data at {name!r}. Give a file, a folder, a hub data set's owner/name, pg19 or builtin.")
    return _hub(PG19 if name == "pg19" else name, settings, chat)


def _is_local(name: str) -> bool:
    return name == "builtin" or (name not in ("", "pg19") and Path(name).expanduser().exists())


def open_sources(settings: DataSettings, chat: bool = False) -> list[Source]:
    if all(map(_is_local, settings.sources)) and (settings.subset or settings.split or settings.revision):
        raise LongctxError(
            f"data.subset, data.split and data.revision are for hub data sets, and {settings.source} is not one."
        )
    return [_open(name, settings, chat) for name in settings.sources]
