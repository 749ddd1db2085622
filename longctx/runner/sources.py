"""Before a run touches its folder: its model is the one that it began with, and nothing of the user's is in the way."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import tables
from longctx.config.schema import Recipe
from longctx.config.stage import Stage
from longctx.data.questions import read_questions
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.model.source import ADAPTER, ModelSource
from longctx.runner.request import Request
from longctx.store.folder import BEST_SO_FAR, CHECKPOINT, COMPARISON, MANIFEST, METRICS, SEARCH, RunFolder
from longctx.store.outcome import resolve_checkpoint
from longctx.store.result_cache import RESULT_CACHE
from longctx.store.verdict import VERDICT

_MODEL_FILES = ("*.safetensors", "*.bin", "config.json", "tokenizer.json", "tokenizer.model")


def _model_files(source: str) -> list[Path]:
    """With those of an adapter's base, if that is local too."""
    paths = sorted(path for pattern in _MODEL_FILES for path in Path(source).glob(pattern))
    if (settings := Path(source) / ADAPTER).exists() and (base := ModelSource.of(source).base):
        paths += [settings, *(_model_files(base.name) if Path(base.name).resolve() != Path(source).resolve() else ())]
    return paths


def model_fingerprint(source: str | None, known: Mapping[str, str] | None = None) -> dict[str, str] | None:
    """The `content` of a local model. Its files are read again only if their `stamps` are not the `known` ones."""
    if not source or not Path(source).is_dir():
        return None
    paths = _model_files(resolve_checkpoint(source))
    stamps = files.digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    if known and known["stamps"] == stamps:
        return dict(known)
    return {"stamps": stamps, "content": files.digest([(path.name, files.file_digest(path)) for path in paths])}


def with_the_same_model(request: Request, remembered: Mapping[str, Any], folder: Path) -> Request:
    """A typed `--model` may have been moved or deleted since the run copied it. It may not have changed."""
    typed, known = request.typed.get("model", {}).get("source"), remembered.get("model")
    if not (typed and remembered):
        return request
    first = tables.merge(remembered["table"], remembered["overrides"]).get("model", {}).get("source")
    if (now := known and model_fingerprint(typed, known)) and now["content"] != known["content"]:
        raise LongctxError(
            f"{folder} was started with another model: the files of {typed} are not those that it began with. Leave "
            "out --model to go on with the run's own copy, or use another --run-dir."
        )
    same = now or str(files.user_path(typed).resolve()) == first
    return request.with_override({"model.source": first}) if same else request


def refuse_foreign_files(folder: RunFolder, stages: Iterable[Stage]) -> None:
    """Whatever has a name that the run will write must be longctx's own."""
    files.refuse_odd_name(folder.path)
    new = [folder.of(stage) for stage in stages if stage not in folder.started()]
    marks = {folder.path / name: b'"format_version"' for name in (COMPARISON, RESULT_CACHE) if not folder.remembered()}
    marks |= {each / name: b'"format_version"' for each in new for name in (VERDICT, SEARCH, BEST_SO_FAR)}
    marks |= {each / METRICS: b'"phase"' for each in new}
    foreign = [path for path, mark in marks.items() if path.exists() and not files.begins_with_key(path, mark)]
    foreign += [
        each / CHECKPOINT
        for each in new
        if (each / CHECKPOINT).exists() and not (each / CHECKPOINT / MANIFEST).exists()
    ]
    if foreign:
        raise LongctxError(f"{foreign[0]} is not from longctx, and the run would replace it. Use another --run-dir.")


def refuse_training_on_questions(recipe: Recipe, stages: Iterable[Stage], splits: Splits) -> None:
    """Neither the questions nor their documents' files may be among the text that is trained or searched on."""
    settings = [stage.settings(recipe).gate.questions for stage in stages]
    for found in (read_questions(each.file) for each in settings if each.enabled):
        held_out = {found.path.resolve(), *found.document_files}
        for source in (each.source for each in splits.each):
            root = Path(source.name) if Path(source.name).is_dir() else Path(source.name).parent
            names = (name for role, split in source.splits.items() if role != "test" for name in split.files)
            if used := next((path for name in names if (path := (root / name).resolve()) in held_out), None):
                raise LongctxError(
                    f"{used} belongs to --questions, and --data would train on it. Move it out of {source.name}."
                )
