"""A run folder can be trusted: a change redoes what it reaches, and nothing is lost or stale unannounced."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
import torch
from support import checkpoint_of, outcome, prose, rows, states, stock

import longctx
from longctx.config.stage import Stage
from longctx.files import bundled
from longctx.runtime import signals

RESULTS = ("search.json", "checkpoint/model.safetensors", "verdict.json")


def stamps(run):
    return {str(p.relative_to(run)): p.stat().st_ino for name in RESULTS for p in run.glob(f"*/{name}")}


def redone(before, run):
    return {name.replace("/model.safetensors", "") for name, stamp in stamps(run).items() if before[name] != stamp}


def everything_in(stage):
    return {f"{stage}/search.json", f"{stage}/checkpoint", f"{stage}/verdict.json"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("runtime.checkpointing=true", set()),
        ("extend.gate.trials=2", {"extend-384/verdict.json"}),
        ("pretrain.gate.trials=2", {"pretrain/verdict.json"}),
        ("recover.max_perplexity_ratio=3", {"recover/verdict.json"}),
        ("recover.train.steps=2", everything_in("recover")),
        ("extend.train.steps=4", {"extend-384/checkpoint", "extend-384/verdict.json", *everything_in("recover")}),
        ("extend.search.generations=0", everything_in("extend-384") | everything_in("recover")),
    ],
)
def test_a_changed_setting_redoes_only_the_phases_that_it_reaches(cli, copied, change, expected):
    before = stamps(copied)
    done = cli("run", "--run-dir", copied, "--set", change)
    assert done.code == 0 and redone(before, copied) == expected
    assert (f"{change.partition('=')[0]} (was" in done.err) == bool(expected)
    kept = {path.stat().st_ino for path in copied.rglob("*")}
    assert set(before.values()) <= kept
    assert all(stage.verdict.gated for stage in longctx.run_status(copied))


def test_after_a_failed_gate_more_steps_train_again_without_searching_again(cli, start, finished, tmp_path):
    run = tmp_path / "run"
    failed = cli("run", *start, "--set=extend.gate.min_accuracy=0.9", "--set=extend.train.steps=2")
    assert failed.code == 3 and "--set extend.train.steps=N" in failed.err
    again = cli("run", "--run-dir", run, "--set=extend.train.steps=6", "--set=extend.gate.min_accuracy=0")
    assert again.code == 0 and "extend-384: memetic search" not in again.err
    assert outcome(run) == outcome(finished) and len(rows(run, "extend-384")) == 6


def test_another_model_in_the_same_folder_is_refused(cli, copied):
    refused = cli("run", "--run-dir", copied, "--set", "model.window=64")
    assert refused.code == 2 and "model.window (was 96, now 64)" in refused.err
    assert not (copied / "superseded").exists()


def test_a_stage_whose_parent_changed_is_outdated(cli, copied):
    shutil.rmtree(copied / "pretrain")
    assert cli("run", "--run-dir", copied, "--set=pretrain.train.steps=2", "--until", "pretrain").code == 0
    assert states(cli, copied) == {"pretrain": "passed", "extend-384": "outdated", "recover": "outdated"}
    assert "the run means the last model that did" in cli("status", "--run-dir", copied).out
    assert cli("run", "--run-dir", copied).code == 0
    assert set(states(cli, copied).values()) == {"passed"}


def test_a_failed_run_does_not_export_its_base(cli, start, tmp_path):
    run = tmp_path / "run"
    assert cli("run", *start, "--set=extend.gate.min_accuracy=0.9").code == 3
    refused = cli("export", "--ckpt", run, "--out", tmp_path / "hf")
    assert refused.code == 2 and "extend-384 failed its gate" in refused.err
    assert cli("export", "--ckpt", run / "extend-384" / "checkpoint", "--out", tmp_path / "hf").code == 0
    assert "The gate failed" in (tmp_path / "hf" / "README.md").read_text()


def test_a_runs_result_is_chosen_by_lineage_and_not_by_the_clock(cli, copied):
    verdict = copied / "pretrain" / "verdict.json"
    verdict.write_text(json.dumps(json.loads(verdict.read_text()) | {"finished": 1e12}))
    found = cli("eval", "passkey", "--ckpt", copied, "--lengths", 99, "--trials", 1, "--json").json
    assert found["checkpoint"].endswith("recover/checkpoint")


def test_moved_text_is_known_by_its_content(cli, recipe, books, finished, tmp_path, interrupt):
    interrupt("extend-384", "train", 2)
    first = shutil.copytree(books, tmp_path / "first")
    cli("run", "--recipe", recipe, "--data", first, "--run-dir", tmp_path / "run")
    moved = first.rename(tmp_path / "moved")
    other = shutil.copytree(moved, tmp_path / "other")
    (other / "train" / "0.txt").write_text(prose(99, 900))
    assert "The text has changed" in cli("run", "--run-dir", tmp_path / "run", "--data", other).err
    assert cli("run", "--run-dir", tmp_path / "run", "--data", moved).code == 0
    assert outcome(tmp_path / "run") == outcome(finished) and not (tmp_path / "run" / "superseded").exists()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_each_signal_saves_and_stops(cli, start, tmp_path, interrupt, number):
    previous = signal.signal(number, signal.SIG_DFL)  # the tests themselves may run under nohup
    interrupt("pretrain", "train", 3, number)
    code = cli("run", *start).code
    signal.signal(number, previous)
    assert code == 128 + number and (tmp_path / "run" / "pretrain" / "state" / "train-00000003").is_dir()


def test_a_signal_is_answered_at_once(capfd):
    with pytest.raises(KeyboardInterrupt), signals.deferred():
        signal.raise_signal(signal.SIGTERM)
        assert "Saving" in capfd.readouterr().err


CLOSING = """
import os, sys
from longctx.cli import main
from longctx.runtime import console
from longctx.store.snapshots import Snapshots
console._LINE_EVERY_SECONDS, real = 0, Snapshots.safe_point
def safe_point(self, force=False):
    real(self, force)
    if self.progress.step == 2:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
Snapshots.safe_point = safe_point
main(sys.argv[1:])
"""


def test_a_closed_stderr_saves_and_stops(start, tmp_path):
    done = subprocess.run([sys.executable, "-c", CLOSING, "run", *map(str, start)], capture_output=True)
    assert done.returncode == 128 + signal.SIGPIPE
    assert (tmp_path / "run" / "pretrain" / "state" / "train-00000003").is_dir()


def test_resume_from_a_pretraining_snapshot(cli, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("extend-*", "recover"))
    assert cli("run", "--run-dir", run, "--resume-from", "train-00000004", "--until", "pretrain").code == 0
    assert outcome(run, "pretrain") == outcome(finished, "pretrain")


def test_a_suite_file_that_asks_less_is_recorded(cli, copied, tmp_path):
    text = (bundled("eval") / "passkey.toml").read_text().replace("min_accuracy = 0.9", "min_accuracy = 0.0")
    (tmp_path / "easy.toml").write_text(text.replace("[0.0, 1.0]", "[0.9, 1.0]"))
    changes = [f"gate.suite={tmp_path}/easy.toml", "gate.min_accuracy=none"]
    assert cli("run", "--run-dir", copied, *(f"--set=recover.{change}" for change in changes)).code == 0
    notes = " ".join(longctx.run_status(copied)[-1].verdict.notes)
    for weakening in ("an accuracy of 0, not 0.9", "depths of 0.9 to 1", "2 of 20 trials", "max_perplexity_ratio = 2"):
        assert weakening in notes


def test_clean_frees_snapshots_and_keeps_results_and_the_users_files(cli, copied, finished):
    (copied / "recover" / "state" / "notes.txt").write_text("mine")
    assert cli("run", "--run-dir", copied, "--set=recover.gate.min_accuracy=0.9").code == 3
    assert cli("clean", "--run-dir", copied, "--json").json["freed_bytes"] > 100_000
    assert not any(copied.glob("extend-384/state/*")) and any(copied.glob("recover/state/train-*"))
    assert cli("run", "--run-dir", copied, "--accept-failed-gate", "recover").code == 0
    assert cli("clean", "--run-dir", copied, "--superseded").code == 0
    assert [path.name for path in copied.glob("**/state/*")] == ["notes.txt"]
    assert outcome(copied) == outcome(finished)


@pytest.fixture
def searching(finished, recipe, books, tmp_path):
    own = shutil.copytree(books, tmp_path / "books")
    return ["search", "--recipe", recipe, "--model", finished / "pretrain", "--target", 192, "--data", own]


def test_a_search_leaves_a_folder_that_it_did_not_make(cli, searching, tmp_path):
    (tmp_path / "out.work").mkdir()
    (tmp_path / "out.work" / "thesis.tex").write_text("mine")
    done = cli(*searching, "--out", tmp_path / "out")
    assert done.code == 2 and "holds something else" in done.err
    assert [path.name for path in (tmp_path / "out.work").iterdir()] == ["thesis.tex"]


def test_a_finished_search_names_what_differs(cli, searching, finished, tmp_path):
    command = [*searching, "--out", tmp_path / "out"]
    assert cli(*command).code == 0 and "already finished" in cli(*command).err
    assert "target (was 192, now 200)" in cli(*command, "--target", 200).err
    assert "model.source (was" in cli(*command, "--model", shutil.copytree(finished / "pretrain", tmp_path / "m")).err
    (tmp_path / "books" / "test" / "0.txt").write_text(prose(99, 900))
    assert "the text" in cli(*command).err


def test_a_result_replaces_only_an_earlier_result(cli, finished, tmp_path):
    text = tmp_path / "a.txt"
    text.write_text(prose(0, 900))
    command = ["eval", "perplexity", "--ckpt", finished, "--data", text, "--lengths", 64, "--max-windows", 1, "--out"]
    for precious in (text, finished / "run.json", tmp_path):
        assert "not an earlier result" in cli(*command, precious).err
    assert text.read_text() == prose(0, 900)
    assert [cli(*command, tmp_path / "r.json").code for _ in range(2)] == [0, 0]


def test_weights_that_are_not_numbers_and_a_tokenizer_too_large_are_named(cli, tmp_path, tokenizer):
    broken = stock(max_position_embeddings=128)
    broken.model.norm.weight.data[0] = torch.nan
    models = {"NaN": broken, "embeddings for 99": stock(max_position_embeddings=128, vocab_size=99)}
    for index, (message, model) in enumerate(models.items()):
        done = cli("eval", "passkey", "--ckpt", checkpoint_of(tmp_path / str(index), model, tokenizer))
        assert done.code == 2 and message in done.err


def test_the_umask_decides_the_mode_of_weights(tmp_path, tokenizer):
    previous = os.umask(0o027)
    checkpoint_of(tmp_path / "ckpt", stock(), tokenizer)
    os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "ckpt").iterdir()} == {0o640}


def test_a_tilde_is_the_home_folder_and_the_working_folder_is_no_output(cli, copied, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert cli("run", "--run-dir=~/copy").code == 0
    assert cli("export", "--ckpt=~/copy", "--out", ".").code == 2
    assert not any((tmp_path / "empty").iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("extend.at.500.train.steps=1", "the targets are 384"),
        ("pretrain.train.short_share=0.5", "never reads it"),
        ("extend.at.384.train.distil.drills=2", "never reads it"),
        ("recover.search.attention_scale=1.1", "never reads it"),
        (f"seed={2**64}", "seed"),
        ("model.vocab_size=10000000000", "4194304"),
        ("model.config.vocab_size=10000000000", "over the limit"),
        ("extend.train.batch_rows=1000000000", "65536"),
    ],
)
def test_a_setting_without_effect_or_beyond_a_limit_is_refused(cli, start, tmp_path, change, message):
    done = cli("run", *start, "--set", change)
    assert done.code == 2 and message in done.err and not (tmp_path / "run").exists()


def test_the_default_text_is_named_when_the_hub_does_not_serve_it(cli, tiny_base, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr("datasets.load_dataset", refuse)
    done = cli("run", "--model", tiny_base, "--run-dir", tmp_path / "run")
    assert done.code == 2 and "which is the default" in done.err and "--data" in done.err


def test_a_stage_is_read_back_from_its_name_and_stages_sort_as_they_run():
    stages = [Stage("pretrain"), Stage("extend", 900), Stage("extend", 1000), Stage("recover"), Stage("finetune")]
    assert sorted(Stage.named(stage.name) for stage in reversed(stages)) == stages
    assert not any(map(Stage.named, ["extend", "extend-007", "12", "report", "recover-5"]))


def test_the_version_is_printed(cli):
    assert cli("--version").out.startswith("longctx 0.")


def test_training_keys_do_not_outdate_a_stage_that_only_searched(cli, copied):
    assert cli("run", "--run-dir", copied, "--set=extend.finetune=false").code == 0
    before = stamps(copied)
    assert cli("run", "--run-dir", copied, "--set=extend.train.steps=3").code == 0
    assert not redone(before, copied)


def test_an_evaluation_that_runs_out_of_memory_ends_in_one_message(cli, finished, monkeypatch):
    monkeypatch.setattr("longctx.model.stack.Stack.embed", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    done = cli("eval", "passkey", "--ckpt", finished)
    assert done.code == 2 and "Out of memory" in done.err


def test_a_signal_outside_the_work_keeps_its_own_exit_code(cli, monkeypatch):
    monkeypatch.setattr("longctx.cli.display.out", lambda _: signal.raise_signal(signal.SIGUSR1))
    assert cli("--version").code == 128 + signal.SIGUSR1
