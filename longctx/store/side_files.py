"""A base's files that `save_pretrained` does not write: its licence, its processors and its tokenizer's sources."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.repocard import metadata_load
from yaml import YAMLError

_PATTERNS = [
    "LICENSE*", "NOTICE*", "USE_POLICY*", "*processor_config.json", "tokenizer.model*", "*.tiktoken", "tekken.json",
    "vocab.json", "merges.txt",
]  # fmt: skip
_NOT_OF_THE_TOKENIZER = _PATTERNS[:4]


def _folder(source: str, patterns: list[str] = _PATTERNS) -> Path | None:
    if Path(source).is_dir():
        return Path(source)
    with suppress(OSError, ValueError):  # offline, or a model that was built here
        return Path(snapshot_download(source, allow_patterns=patterns))
    return None


def licence_of(source: str) -> dict[str, str]:
    """The licence keys of a model's own card, if it is within reach and has any."""
    with suppress(OSError, ValueError, YAMLError):
        folder = _folder(source, ["README.md"])
        stated = (folder and metadata_load(folder / "README.md")) or {}
        return {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}
    return {}


def copy_side_files(tokenizer_source: str, model_source: str | None, folder: Path) -> None:
    pairs: Iterable[tuple[str | None, list[str]]] = (
        (model_source, _NOT_OF_THE_TOKENIZER),
        (tokenizer_source, _PATTERNS[4:]),
    )
    for source, patterns in pairs:
        found = _folder(source) if source else None
        for path in (path for pattern in patterns for path in (found.glob(pattern) if found else ())):
            if path.is_file() and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
