"""A folder's files: the split that each belongs to, or why it is left out."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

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


def _walk(folder: Path, listing: Listing, seen: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name[0] == "." or path.name in _NOT_OWN or (path / "pyvenv.cfg").exists():
            listing.left_out[path] = "hidden, or installed by a tool"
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


def _named_role(path: Path, root: Path) -> str | None:
    """The outermost name decides. `train.py` and `test_loop.py` are programs, so only their folders count."""
    parts = path.relative_to(root).parts
    return next(filter(None, map(role_in, parts[:-1] if format_of(path) == "code" else parts)), None)


def _divide(paths: list[Path], root: Path, listing: Listing) -> None:
    roles = {path: _named_role(path, root) for path in paths}
    named = [path for path in paths if roles[path]]
    trained = {suffix_of(path) for path in named if roles[path] == "train"}
    alike = {p for p in paths if not roles[p] and (suffix_of(p) in trained or format_of(p) in ("text", "code"))}
    if len({roles[path] for path in named}) == 1 and len(named) < len(paths):
        # One word in a title, as in `Train.txt` or `The Acid Test.txt`, is not a split.
        roles |= {
            path: None for path in named if not role_in(re.sub("[A-Z][a-z]*", " ", path.name)) and _own(path, root)
        }
        alike |= {path for path in named if not roles[path]}
        named = [path for path in named if roles[path]]
    has_train = "train" in roles.values()
    for path in paths:
        if role := roles[path] or ("train" if not has_train or (path in alike and len(alike) >= len(named)) else None):
            listing.splits.setdefault(role, []).append(path)
        else:
            listing.left_out[path] = "other files name the splits, and this one names none"


def _own(path: Path, root: Path) -> bool:
    """It is one document, and no folder gave it its role."""
    return format_of(path) == "text" and not any(map(role_in, path.relative_to(root).parts[:-1]))


def list_folder(root: Path, holds_text: Callable[[Path], bool]) -> Listing:
    listing = Listing()
    paths = list(_walk(root, listing, {root.resolve()}))
    paths = [path for path in paths if not path.name.endswith(".mask.npy")]
    paths = listing.keep(paths, format_of, "not a format that is read")
    paths = listing.keep(
        paths, lambda path: path.stem.lower() not in _ABOUT_THE_DATA and path.name not in _NOTES, "about the data"
    )
    if _is_source_code(paths):
        paths = listing.keep(
            paths, lambda path: format_of(path) not in TABLES or holds_text(path), "has no text column"
        )
    else:
        paths = listing.keep(paths, lambda path: format_of(path) != "code", "a program beside the data")
    _divide(paths, root, listing)
    return listing
