"""What the console, the report, the card and Python tell a user about a model."""

import re
import shlex
import shutil
import time
from dataclasses import replace

from huggingface_hub import ModelCard
from support import checkpoint_of, states, stock

import longctx
from longctx.runner.job import Job
from longctx.store.checkpoint import Checkpoint


def test_status_opens_with_the_verdict_and_has_a_row_for_each_gate(cli, distilled):
    shown = cli("status", "--run-dir", distilled).out
    assert shown.startswith("PASSED: the model passed every gate of recover at 1,536 tokens.")
    assert re.search(r"Result +95% interval +Base +Limit", shown) and "numbers planted in real text" in shown
    assert re.search(r"Recall at 1,536 +0/8 .* 0/8 +0 or more +pass", shown)
    assert re.search(r"\n *base +measured", shown) and "pretrain" not in shown


def test_a_failure_is_the_first_line_and_is_marked_in_its_row(cli, copied):
    shown = cli("run", "--run-dir", copied, "--set=recover.gate.min_accuracy=0.9").out
    assert shown.startswith("FAILED: recover failed its gate") and re.search(r"Passkey at 384 .* FAIL", shown)


def test_the_report_leads_with_the_gates_and_has_no_empty_section(distilled, tmp_path):
    page = longctx.write_report(distilled, tmp_path).read_text()
    headings = re.findall("<h2>(.*)</h2>", page)
    assert headings[:2] == ["Gain from a far passage", "Recall by length and depth"] and "PASSED" in page
    assert page.count("<img") == len(headings) - 1 and "Not measured" not in page and "pretrain" not in page


def test_the_card_has_the_hubs_metadata_and_a_command_that_makes_the_model_again(
    cli, distil_flags, tiny_base, tmp_path
):
    base = shutil.copytree(tiny_base, tmp_path / "my base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nA base.")
    assert cli("run", *distil_flags, "--model", base, "--run-dir", tmp_path / "run").code == 0
    assert cli("export", "--ckpt", tmp_path / "run", "--out", tmp_path / "hf").code == 0
    card = ModelCard.load(tmp_path / "hf" / "README.md")
    assert (card.data.base_model, card.data.license) == ("my base", "apache-2.0") and str(tmp_path) not in card.text
    assert "| Result | 95% interval | Base | Limit |" in card.text
    assert re.search(r"longctx run --recipe distil .*--model 'my base' .*--target 1536", card.text)


def test_a_printed_command_can_be_pasted(cli, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = shutil.copytree(finished, tmp_path / "my runs;b")
    words = shlex.split(cli("status", "--run-dir=~/my runs;b").out.rpartition("Next: longctx ")[2])
    assert str(run) in words and cli(*words).code == 0


def test_the_next_command_takes_up_an_outdated_rung_that_run_stage_added(cli, copied):
    assert cli("run-stage", "extend", "--target", 512, "--run-dir", copied).code == 0
    assert cli("run", "--run-dir", copied, "--until=extend-384", "--set=extend.at.384.train.steps=2").code == 0
    assert states(cli, copied)["extend-512"] == "outdated"
    assert cli(*shlex.split(cli("status", "--run-dir", copied).out.rpartition("Next: longctx ")[2])).code == 0
    assert states(cli, copied)["extend-512"] == "passed"


def test_a_resumed_stages_time_is_that_of_all_its_pieces(cli, start, tmp_path, interrupt, monkeypatch):
    real = Job._context
    monkeypatch.setattr(Job, "_context", lambda *given: replace(real(*given), started=time.monotonic() - 1e6))
    for step in (1, 2):
        interrupt("pretrain", "train", step)
        assert cli("run-stage", "pretrain", *start).code == 130
    for pieces, change in ((3, []), (1, ["--set=pretrain.gate.trials=1"])):
        assert cli("run-stage", "pretrain", *start, *change).code == 0
        assert longctx.run_status(tmp_path / "run")[0].verdict.seconds // 1e6 == pieces


def test_generate_writes_the_exact_text_and_says_where_it_was_cut_off(cli, tiny_base, tokenizer, monkeypatch):
    ids = tokenizer.encode("\tif a :\r\n\t\tb")
    monkeypatch.setattr("longctx.model.decode.Decoder.answers", lambda *_: [ids])
    cut, whole = (cli("generate", "--ckpt", tiny_base, "--max-tokens", len(ids) + more, "x") for more in (0, 1))
    assert cut.out == "\tif a :\r\n\t\tb\n" and "cut off" in cut.err and "cut off" not in whole.err


def test_python_loads_a_model_once_and_takes_a_list_of_prompts(tmp_path, tokenizer, monkeypatch):
    folder, loads, load = checkpoint_of(tmp_path / "ckpt", stock(), tokenizer), [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda *arguments: loads.append(1) or load(*arguments))
    alone = [longctx.generate(folder, prompt, max_tokens=4) for prompt in ("the ship", "the sea")]
    assert longctx.generate(folder, ["the ship", "the sea"], max_tokens=4) == alone and loads == [1]


def test_a_notebook_gets_a_version_and_a_short_status(distilled):
    assert re.match(r"\d+\.\d+", longctx.__version__) and len(repr(longctx.run_status(distilled))) < 1000
