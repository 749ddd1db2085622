"""The user's own questions: a JSON, JSON Lines or CSV file of documents, questions and accepted answers."""

import ast
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longctx import files
from longctx.data import formats
from longctx.data.parsing import csv_rows, find_header, json_values
from longctx.errors import LongctxError, check_text

MOST_BYTES = 2**30
_KEYS = {
    "question": ("question", "input", "query", "prompt"),
    "answers": ("answers", "answer", "accepted_answers", "outputs", "output", "target", "expected"),
    "document": ("document", "context", "doc", "passage", "article", "story", "text"),
    "path": ("document_path", "document_file", "context_path", "path", "file", "filename"),
}
_NESTED = ("data", "paragraphs", "qas", "questions")
_LONGEST_PATH = 255

Row = dict[str, Any]


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]
    where: str


@dataclass
class QuestionSet:
    path: Path
    by_document: dict[str, list[Question]] = field(default_factory=dict)
    document_files: dict[Path, str] = field(default_factory=dict)
    unanswerable: int = 0
    """Rows that SQuAD marks as having no answer. They are not asked."""

    @property
    def digest(self) -> str:
        return files.digest([[text, [(q.text, q.answers) for q in asked]] for text, asked in self.by_document.items()])


def _name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip(' "\ufeff').strip().casefold())


def _value(row: Row, role: str) -> Any:
    return next((row[key] for key in _KEYS[role] if row.get(key) not in (None, "")), None)


def _is_header(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and not set(map(_name, cells)).isdisjoint(_KEYS["question"])


def _cell_answers(cell: str, where: str) -> Any:
    """A cell may hold a list as JSON or pandas writes it, or alternatives between bars."""
    if re.match(r"""\s*(\[\s*["'{\]]|\{\s*["']text)""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(cell.strip())
        raise LongctxError(f"{where}: its answers begin like a list, and are not one in JSON or Python.")
    return cell.split("|")


def _csv_rows(text: str, path: Path) -> Iterator[tuple[str, Row]]:
    """The header is the first line that names a question, and its separator is the file's."""
    lines = io.StringIO(text).readlines()
    if not (found := find_header(lines, ",;\t|", _is_header)):
        raise LongctxError(f"{path} has no header with a question column. Name the columns document, question, answer.")
    rows = csv_rows(lines[found[0] :], path, found[0] + 1, delimiter=found[1], skipinitialspace=True)
    header = list(map(_name, next(rows)[1]))
    for line, cells in rows:
        if list(map(_name, cells)) != header:
            where, pairs = f"{path}, line {line}", list(zip(header, cells, strict=False))
            given = [
                _cell_answers(cell, where) for key, cell in pairs if re.sub(r"_?\d+$", "", key) in _KEYS["answers"]
            ]
            yield where, dict(pairs) | {"answers": given}


def _flattened(value: Any, where: str, inherited: Row) -> Iterator[tuple[str, Row]]:
    """SQuAD nests its questions under paragraphs, whose keys they inherit."""
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _flattened(item, f"{where}, item {number}", inherited)
        return
    if not isinstance(value, dict):
        raise LongctxError(f"{where} is not an object with a document, a question and answers.")
    row = inherited | {_name(key): each for key, each in value.items()}
    if nested := next((key for key in _NESTED if isinstance(row.get(key), list)), None):
        yield from _flattened(row.pop(nested), where, row)
    else:
        yield where, row


def _answers(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _answers(value.get("text"))
    elif isinstance(value, list):
        yield from (answer for item in value for answer in _answers(item))
    elif value is not None and str(value).strip():
        yield str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _document(row: Row, where: str, found: QuestionSet) -> str:
    given, named = _value(row, "document"), _value(row, "path")
    if not isinstance(given or named, str) or not (given or named).strip():
        raise LongctxError(f"{where} has no document. Give its text in `document`, or its file in `path`.")
    name = (given or named).strip()
    if given and (len(name.encode(errors="replace")) > _LONGEST_PATH or not name.isprintable()):
        return str(given)
    path = (found.path.parent / files.user_path(name.replace("\\", "/"))).resolve()
    if given and not path.is_file() and (" " in name or not formats.format_of(path)):
        return str(given)
    if not path.is_file():
        raise LongctxError(f"{where}: there is no file {path}. A path starts from the folder of the questions.")
    if path not in found.document_files:
        found.document_files[path] = _read(path)
    return found.document_files[path]


def _read(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise LongctxError(f"{path} is over the limit of {MOST_BYTES:,} bytes. Give a part of it.")
    return files.read_text(path)


def _cleaned(text: str, where: str) -> str:
    """A question and its document then spell a word alike, whatever each was pasted from."""
    check_text(where, text)
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\r\n", "\n").strip()


def _add(row: Row, where: str, found: QuestionSet) -> None:
    text, given = _value(row, "question"), _value(row, "answers")
    answers = tuple(dict.fromkeys(_answers(given)))
    if not isinstance(text, str) or not text.strip():
        raise LongctxError(f"{where} has no question. It has: {', '.join(row)}.")
    if row.get("is_impossible") is True or (isinstance(given, dict) and given.get("text") == []):
        found.unanswerable += 1
        return
    if not answers:
        raise LongctxError(f"{where} has no accepted answer. Give one in `answer`, or a list in `answers`.")
    choices = {key[-1]: str(value) for key, value in row.items() if re.fullmatch("choice_[a-z]", key)}
    if answers[0].casefold() in choices:  # LongBench v2
        text, answers = "\n- ".join([text, *choices.values()]), (choices[answers[0].casefold()],)
    document, text, *accepted = (_cleaned(each, where) for each in (_document(row, where, found), text, *answers))
    if not document:
        raise LongctxError(f"{where} has an empty document.")
    found.by_document.setdefault(document, []).append(Question(text, tuple(accepted), where))


def read_questions(source: str | Path) -> QuestionSet:
    found = QuestionSet(path := files.user_path(source))
    text = _read(path)
    if formats.format_of(path) == "json" or text.lstrip().startswith(("{", "[")):
        values = json_values(io.StringIO(text), path)
        rows = (row for line, value in values for row in _flattened(value, f"{path}, line {line}", {}))
    else:
        rows = (row for row in _csv_rows(text, path))
    for where, row in rows:
        _add(row, where, found)
    if not found.by_document:
        raise LongctxError(f"{path} holds no question with an answer.")
    return found
