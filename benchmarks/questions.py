"""Write the questions of `questions.toml`, with their documents, as a file for `longctx eval questions`.

python benchmarks/questions.py BOOKS/test questions.jsonl
"""

import argparse
import importlib.util
import json
import tomllib
from pathlib import Path


def document(entry: dict, books: Path) -> str:
    path = books / entry["book"] if "book" in entry else Path(importlib.util.find_spec(entry["module"]).origin)
    text = path.read_text(encoding="utf-8")
    return text[text.index(entry.get("start", "")) :][: entry.get("characters")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with args.out.open("x", encoding="utf-8") as out:
        for entry in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["documents"]:
            text = document(entry, args.books)
            for question, *answers in entry["questions"]:
                print(json.dumps({"document": text, "question": question, "answers": answers}), file=out)
