"""Files that survive a kill: everything is written beside its place, flushed, and renamed in."""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from longctx.errors import LongctxError

FORMAT_VERSION = 1
_LARGEST_RESULT = 2**27
_SAVE_AS = {
    **dict.fromkeys((".docx", ".doc", ".odt", ".rtf", ".pages", ".pdf", ".epub", ".pptx"), "Save its text as .txt"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz"), "Unpack it"),
}


def user_path(path: str | Path) -> Path:
    """A shell leaves the `~` of `--flag=~/x` alone."""
    return Path(os.path.expanduser(path))


def shell_word(path: str | Path) -> str:
    """A path as it must be typed in a command."""
    return shlex.quote(str(user_path(path)))


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "longctx"
    return Path(os.environ.get("LONGCTX_CACHE", usual)).expanduser() / name


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Flush a finished file or folder to disk and give it its real name."""
    mask = os.umask(0o077)
    os.umask(mask)
    for file in partial.rglob("*") if partial.is_dir() else [partial]:
        if file.is_file():
            with suppress(PermissionError):  # some mounted file systems have no modes
                file.chmod(0o666 & ~mask)  # safetensors writes for the owner alone
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    partial.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if the block finishes."""
    if path.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise LongctxError(f"{path} is the working folder, or holds it. Name a new file or folder.")
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def refuse_odd_name(path: Path) -> None:
    """safetensors and tokenizers write only under a path that is UTF-8."""
    if str(path).encode(errors="ignore") != bytes(path):
        raise LongctxError(f"The path {path} is not UTF-8, so no model can be saved there. Choose another.")


def refuse_occupied(path: Path) -> None:
    refuse_odd_name(path)
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise LongctxError(f"{path} already exists. Choose another --out, or remove it first.")


def refuse_replacing(path: Path, *keys: str, remedy: str = "Choose another --out.") -> None:
    """A result may replace an earlier result, known by its version and any of the `keys`, and nothing else."""
    with suppress(LongctxError):
        readable = path.is_file() and path.stat().st_size < _LARGEST_RESULT
        if not path.exists() or (readable and not set(keys).isdisjoint(read_record(path))):
            return
    raise LongctxError(f"{path} exists and is not an earlier result, so it is left alone. {remedy}")


def begins_with_key(path: Path, key: bytes) -> bool:
    """Whether a file of JSON is empty or has this key near its start, as longctx's own do."""
    if not path.is_file():
        return False
    with path.open("rb") as handle:
        return key in (start := handle.read(256)) or not start


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # for a name that is not UTF-8


def refuse_binary(path: Path) -> None:
    if advice := _SAVE_AS.get(suffix := Path(path.name.lower().removesuffix(".gz")).suffix):
        raise LongctxError(f"{path} is a {suffix} file, not plain text. {advice} first.")


def read_text(path: Path) -> str:
    refuse_binary(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LongctxError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise LongctxError(f"Cannot read {path}: {error.strerror}.") from error


def write_record(path: Path, record: Mapping[str, Any], indent: int | None = 1) -> None:
    """Store a JSON object with the format version."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=indent) + "\n")


def read_record(path: Path, remedy: str = "Restore it from a copy.") -> dict[str, Any]:
    """Read what `write_record` stored, without the version."""
    try:
        record: dict[str, Any] = json.loads(read_text(path))
        newer = record.pop("format_version") > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LongctxError(f"{path} is damaged. {remedy}") from error
    if newer:
        raise LongctxError(f"{path} was written by a newer longctx. Upgrade to open it.")
    return record


def digest(value: Any) -> str:
    """A short, stable fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def inventory(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file under a folder."""
    return {f.relative_to(folder).as_posix(): file_digest(f) for f in sorted(folder.rglob("*")) if f.is_file()}


def damaged_files(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """The files of an `inventory` that are now missing or different."""
    return [
        name for name, sha in expected.items() if not (folder / name).is_file() or file_digest(folder / name) != sha
    ]


def bundled(name: str) -> Path:
    """`stages` or `eval`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return (package / "bundled" if (package / "bundled").is_dir() else package.parent) / name
