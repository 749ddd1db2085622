"""Write the questions of `questions.toml`, with their documents, as a file for `longctx eval questions`.

python benchmarks/questions.py BOOKS/test questions.jsonl
python benchmarks/questions.py BOOKS/test long.jsonl --joined 42000

With --joined, all the questions are on one long document, which costs one prefill: the six, and then that many
characters of another book.
"""

import argparse
import importlib.util
import json
import tomllib
from pathlib import Path

OTHER_BOOK, FRONT_MATTER = "30312.txt", 20_000


def document(entry: dict, books: Path) -> str:
    path = books / entry["book"] if "book" in entry else Path(importlib.util.find_spec(entry["module"]).origin)
    text = path.read_text(encoding="utf-8")
    return text[text.index(entry.get("start", "")) :][: entry.get("characters")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--joined", type=int, metavar="CHARACTERS")
    args = parser.parse_args()
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["documents"]
    texts = [document(entry, args.books) for entry in entries]
    if args.joined is not None:
        other = document({"book": OTHER_BOOK}, args.books)[FRONT_MATTER:][: args.joined]
        texts = ["\n\n".join([*texts, other])] * len(texts)
    with args.out.open("x", encoding="utf-8") as out:
        for entry, text in zip(entries, texts, strict=True):
            for question, *answers in entry["questions"]:
                print(json.dumps({"document": text, "question": question, "answers": answers}), file=out)
