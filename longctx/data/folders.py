"""A folder's files: the split that each belongs to, or why it is left out."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from longctx import files
from longctx.data.formats import TABLES, format_of, is_saved_data_set, suffix_of

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "validate", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_NOT_OWN = ("node_modules", "__pycache__", "site-packages", "__MACOSX")
_ABOUT_THE_DATA = ("readme", "license", "licence")
_NOTES = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
_RECORDS = ("run.json", "settings.json", "longctx.json")


@dataclass
class Listing:
    splits: dict[str, list[Path]] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)

    def keep(self, paths: list[Path], wanted: Callable[[Path], object], reason: str) -> list[Path]:
        self.left_out |= {path: reason for path in paths if not wanted(path)}
        return [path for path in paths if path not in self.left_out]


def role_in(name: str) -> str | None:
    """`wiki.test.txt`, `valSet` and `train2` each name a split. `contest` and `train_test_split` name none."""
    found = {_ROLES.get(re.sub("(set|data)$", "", word.lower())) for word in _WORD.findall(name)} - {None}
    return found.pop() if len(found) == 1 else None


def _is_from_longctx(path: Path) -> bool:
    """A run's, a search's or a model's folder, or a result. Each has a record that opens with its format version."""
    records = [path / name for name in _RECORDS] if path.is_dir() else [path] * (path.suffix == ".json")
    return any(files.begins_with_key(each, b'{\n "format_version"') for each in records)


def _walk(folder: Path, listing: Listing, seen: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name[0] == "." or path.name in _NOT_OWN or (path / "pyvenv.cfg").exists():
            listing.left_out[path] = "hidden, or installed by a tool"
        elif _is_from_longctx(path):
            listing.left_out[path] = "written by longctx"
        elif not os.path.exists(path):
            listing.left_out[path] = "a link that leads nowhere"
        elif path.is_file() or is_saved_data_set(path):
            yield path
        elif path.resolve() in seen or (path.is_symlink() and any(path.resolve() in p.parents for p in seen)):
            listing.left_out[path] = "a link to a folder that is read already"
        elif path.is_dir():
            seen.add(path.resolve())
            yield from _walk(path, listing, seen)


def _is_source_code(paths: list[Path]) -> bool:
    """A script beside the data is not part of it, and a repository's notes do not make it a folder of notes."""
    code = [path.stat().st_size for path in paths if format_of(path) == "code"]
    data = [path.stat().st_size for path in paths if format_of(path) != "code"]
    return len(code) > len(data) or (len(code) > 1 and sum(code) > sum(data))


def _roles_of_code(paths: list[Path], root: Path) -> dict[Path, str | None]:
    """`train.py`, `test/` and `requirements-dev.txt` belong to a program. Only folders with most of it count."""
    roles = {path: role_in(path.relative_to(root).parts[0]) if path.parent != root else None for path in paths}
    divided = "train" in roles.values() and 2 * list(roles.values()).count(None) < len(paths)
    return roles if divided else dict.fromkeys(paths)


def _is_title(path: Path, root: Path) -> bool:
    """One document, such as `Train.txt` or `The Acid Test.txt`, that a capitalised word alone puts in a split."""
    *folders, name = path.relative_to(root).parts
    return format_of(path) == "text" and not any(map(role_in, [*folders, re.sub("[A-Z][a-z]*", " ", name)]))


def _roles_of_data(paths: list[Path], root: Path) -> dict[Path, str | None]:
    """The outermost name decides."""
    roles = {path: next(filter(None, map(role_in, path.relative_to(root).parts)), None) for path in paths}
    if len(set(roles.values()) - {None}) == 1:
        roles |= {path: None for path in paths if _is_title(path, root)}
    return roles


def _divide(roles: dict[Path, str | None], listing: Listing) -> None:
    trained = {suffix_of(path) for path, role in roles.items() if role == "train"}
    unnamed = {path for path, role in roles.items() if not role}
    alike = {path for path in unnamed if suffix_of(path) in trained or format_of(path) in ("text", "code")}
    joining = unnamed if not trained else alike if len(alike) >= len(roles) - len(unnamed) else set()
    for path, role in roles.items():
        if role or path in joining:
            listing.splits.setdefault(role or "train", []).append(path)
        else:
            listing.left_out[path] = "other files name the splits, and this one names none"


def list_folder(root: Path, holds_text: Callable[[Path], bool]) -> Listing:
    listing = Listing()
    paths = list(_walk(root, listing, {root.resolve()}))
    paths = [path for path in paths if not path.name.endswith(".mask.npy")]
    paths = listing.keep(paths, format_of, "not a format that is read")
    paths = listing.keep(
        paths, lambda path: path.stem.lower() not in _ABOUT_THE_DATA and path.name not in _NOTES, "about the data"
    )
    if is_code := _is_source_code(paths):
        paths = listing.keep(
            paths, lambda path: format_of(path) not in TABLES or holds_text(path), "has no text column"
        )
    else:
        paths = listing.keep(paths, lambda path: format_of(path) != "code", "a program beside the data")
    _divide((_roles_of_code if is_code else _roles_of_data)(paths, root), listing)
    return listing
