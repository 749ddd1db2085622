"""The user's own questions: their file, their scoring and their gate."""

import copy
import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.stats import binom
from support import TEMPLATE, checkpoint_of, outcome, stock

import longctx
from longctx.config.sections.data import DataSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.questions import read_questions
from longctx.data.splits import Splits
from longctx.evals import questions
from longctx.evals.model import EvalContext, EvalModel
from longctx.store.result_cache import ResultCache

WINDOW, TARGET = 400, 1600
STORY, ASKED = "Zoë sailed to Oslo, in 1912.", "Where to?"
ROW = {"document": STORY, "question": ASKED, "answers": ["Oslo", "Norway"]}
SQUAD = {"question": ASKED, "answers": [{"text": "Oslo", "answer_start": 14}, {"text": "Norway"}, {"text": "Oslo"}]}
IMPOSSIBLE = {"question": "Why?", "answers": [], "is_impossible": True}
LAYOUTS = {
    "plain.jsonl": json.dumps(ROW) + "\n\n",
    "list.json": json.dumps([ROW], indent=2),
    "longbench.jsonl": json.dumps({"input": ASKED, "context": STORY, "answers": ROW["answers"], "length": 9}),
    "hub.jsonl": json.dumps({"context": STORY, "question": ASKED, "answers": {"text": ROW["answers"]}}),
    "squad.json": json.dumps({"data": [{"paragraphs": [{"context": STORY, "qas": [SQUAD, IMPOSSIBLE]}]}]}),
    "path.jsonl": json.dumps(ROW | {"document": "docs/story.txt"}),
    "excel.csv": f'\ufeffDocument,Question,Answer\r\n"{STORY}",{ASKED},Oslo|Norway\r\n,,\r\n',
    "semicolons.csv": f"context;question;answer 1;answer 2\n{STORY};{ASKED};Oslo;Norway\n",
    "pandas.csv": f",path,question,answers\n0,docs/story.txt,{ASKED},\"['Oslo', 'Norway']\"\n",
    "pasted.csv": f"```csv\ndocument;question;answer\nZoe\u0308{STORY[3:]};Where\xa0to?;Oslo|Norway\n```\n",
    "tabs.tsv": f"document\tquestion\tanswer\n{STORY}\t{ASKED}\tOslo | Norway\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_usual_layout_gives_the_same_question(tmp_path, name):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "story.txt").write_bytes(f"{STORY}\r\n".encode("utf-8-sig"))
    (tmp_path / name).write_bytes(LAYOUTS[name].encode())
    ((document, (question,)),) = read_questions(tmp_path / name).by_document.items()
    assert (document, question.text, question.answers) == (STORY, ASKED, ("Oslo", "Norway"))


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("a.jsonl", json.dumps(ROW | {"question": " "}), "has no question"),
        ("a.jsonl", json.dumps(ROW | {"answers": []}), "has no accepted answer"),
        ("a.jsonl", json.dumps(ROW | {"document": None}), "has no document"),
        ("a.jsonl", json.dumps(ROW | {"document": "lost.txt"}), "there is no file"),
        ("a.jsonl", '{"question": }', "JSON"),
        ("a.csv", f"{STORY},{ASKED},Oslo", "4 fields"),
    ],
)
def test_a_bad_row_gets_one_message_with_its_line(cli, tmp_path, name, row, message):
    first = "document,question,answer" if name.endswith("csv") else json.dumps(ROW)
    (tmp_path / name).write_text(f"{first}\n\n{row}\n")
    done = cli("eval", "questions", tmp_path / name, "--ckpt", "no model is opened")
    assert done.code == 2 and "line 3" in done.err and message in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("reply", "accepted", "right"),
    [
        (" She went to OSLO.", "Oslo", True),
        (" an old ship", "The old ship", True),
        (" 1,200 pounds", "1200", True),
        ("他去了北京。", "北京", True),
        (" 19120", "1912", False),
        (" 3.14", "3", False),
        (" Bergen\nQuestion: Is it Oslo?", "Oslo", False),
        ("", "Oslo", False),
    ],
)
def test_an_answer_counts_as_whole_words_in_the_first_line(reply, accepted, right):
    assert questions.is_correct(reply, [accepted]) == right


@pytest.fixture
def asked(tmp_path):
    """Three documents, with eight questions on each."""
    rows = []
    for number in range(3):
        facts = {f"box {number}{each}": f"{1000 * (number + 1) + each}" for each in range(8)}
        document = " ".join(f"In {name}: {value}." for name, value in facts.items())
        rows += [{"document": document, "question": f"{name}?", "answer": value} for name, value in facts.items()]
    (tmp_path / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "asked.jsonl"


@dataclass
class Reader:
    """In a decoder's place: it looks an answer up in the last `reach` tokens."""

    tokenizer: object
    reach: int
    prompts: list

    def answers(self, document, tails, counts, stop, total):
        assert len(document) + max(map(len, tails)) + max(counts) == total
        self.prompts.append((self.tokenizer.decode(torch.cat([document, tails[0]])), total))
        text = self.tokenizer.decode(document[-self.reach :])
        names = [re.search(r"box \d+", self.tokenizer.decode(tail))[0] for tail in tails]
        return [self.tokenizer.encode("".join(re.findall(rf"{name}:( \d+)", text))) for name in names]


@pytest.fixture
def measured(tmp_path, monkeypatch, tokenizer, books, asked):
    def measure(reach, tokenizer=tokenizer):
        folder, prompts = checkpoint_of(tmp_path / "base", stock(max_position_embeddings=WINDOW), tokenizer), []
        base = EvalModel("base", longctx.Checkpoint.open(folder), RuntimeSettings())
        ctx = EvalContext(base, Splits(DataSettings(source=str(books)), tokenizer).test, 0, ResultCache())
        monkeypatch.setattr(EvalModel, "decoder", lambda _: Reader(tokenizer, reach, prompts))
        gate = GateSettings(questions={"file": str(asked)})
        return questions.measure(base.under_yarn(TARGET), ctx, gate, TARGET), prompts

    return measure


def test_a_faultless_reader_passes_with_one_prefill_for_each_document_and_depth(measured):
    result, prompts = measured(TARGET)
    assert not result.failures and result.results[0]["correct"] == result.results[0]["base"]["correct"] == 72
    assert [total == TARGET for _, total in prompts] == [False] * 3 + [True] * 9


def test_a_model_that_sees_only_the_end_of_its_window_fails(measured):
    result, _ = measured(TARGET // 2)
    assert [row["correct"] for row in result.results[0]["by_depth"]] == [0, 0, 24]
    assert "it answers 24/72 of the questions at 1,600 tokens, and the base 72/72 nearby" in result.failures


def test_a_chat_model_is_asked_in_its_template(measured, tokenizer):
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    result, prompts = measured(TARGET, chatty)
    assert not result.failures and all(re.fullmatch(r"<user>.*\?<\|endoftext\|>", text, re.S) for text, _ in prompts)


@pytest.mark.parametrize("count", [5, 20, 60, 300])
@pytest.mark.parametrize("accuracy", [0.1, 0.3, 0.6, 0.9])
def test_an_equally_good_model_passes_19_times_in_20(count, accuracy):
    needed = np.array([questions.fewest_right(base, count, 0.7) for base in range(count + 1)])
    assert binom.pmf(np.arange(count + 1), count, accuracy) @ binom.sf(needed - 1, count, accuracy) >= 0.95


def test_questions_join_the_last_gate_and_compare_and_leave_the_weights_alone(cli, distilled, asked, tmp_path):
    run = shutil.copytree(distilled, tmp_path / "run")
    done = cli("run", "--run-dir", run, "--questions", asked, "--set=recover.gate.questions.depths=[0.5]")
    assert done.code == 0 and "Questions at 1,536" in done.out and outcome(run) == outcome(distilled)
    assert "Of 24 questions the result answers" in cli("compare", "--run-dir", run, "--questions", asked).out
    alone = cli("eval", "questions", asked, "--ckpt", run, "--depths", "50%", "--json").json
    assert len(alone["trials"]) == 24 and any(trial["answer"] for trial in alone["trials"])
    assert "Your questions by depth" in longctx.write_report(run).read_text()


def test_a_file_of_questions_is_never_trained_on(cli, distil_flags, books, asked, tmp_path):
    own = shutil.copytree(books, tmp_path / "books")
    asked.write_text(json.dumps(ROW | {"document": "books/train/short.txt"}))
    (own / "train" / "short.txt").write_text(STORY)
    flags = [own if flag == books else flag for flag in distil_flags]
    done = cli("run", *flags, "--questions", asked, "--run-dir", tmp_path / "run")
    assert done.code == 2 and "short.txt belongs to --questions" in done.err
