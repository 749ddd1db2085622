"""Which files hold text, and of what kind."""

import re
from pathlib import Path

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines", ".json"), "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".npy": "npy",
}
_CODE = re.compile(
    r"\.(py[ix]?|[ch](pp|xx)?|cc|cuh?|cs|java|kt|scala|groovy|go|rs|zig|swift|mm?|[mc]?js|[jt]sx|ts|vue|svelte|rb|php|pl"
    r"|lua|r|dart|exs?|erl|hs|ml|clj|lisp|el|f90|nim|sol|s?v|vhd|asm|(ba|z)?sh|ps1|sql|proto|tf|html|s?css|tex)"
)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = ", ".join(_FORMATS)
TABLES = ("json", "csv", "tsv", "parquet", "arrow", "saved")


def suffix_of(path: Path) -> str:
    """Under any compression's."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_saved_data_set(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def format_of(path: Path) -> str | None:
    if is_saved_data_set(path):
        return "saved"
    if path.name.endswith(".mask.npy"):
        return None
    return "code" if _CODE.fullmatch(suffix_of(path)) else _FORMATS.get(suffix_of(path))


def mask_path(path: Path) -> Path:
    return path.with_suffix(".mask.npy")
