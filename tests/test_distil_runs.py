"""Runs of the `distil` recipe, on a tiny random base. It recalls nothing, so their gates ask for nothing."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from second_device import second_device
from support import TEMPLATE, budgeted, outcome, rows, two_processes

import longctx
from longctx.examples import prompts
from longctx.phases.distilling import ADAPTERS
from longctx.runner import plans
from longctx.runtime import devices


def test_a_target_chooses_distil_and_runs_every_stage_and_gate(distilled):
    assert json.loads((distilled / "run.json").read_text())["recipe"] == "distil"
    stages = longctx.run_status(distilled)
    assert [stage.name for stage in stages] == ["pretrain", "extend-1536", "recover"]
    assert [result["name"] for result in stages[-1].verdict.measurements] == ["context", "recall", "far_loss", "drift"]
    assert not longctx.Checkpoint.open(stages[-1].checkpoint).manifest.trained_on_retrieval
    before, after = (outcome(distilled, stage)[0] for stage in ("pretrain", "recover"))
    assert {name.split(".")[-2] for name in before if before[name] != after[name]} == {"q_proj", "k_proj"}
    snapshot = torch.load(next(distilled.glob("recover/state/train-*/pytorch_model.bin")))
    assert {name.split(".")[-1] for name in snapshot} == {"matrices", "whitening", "fisher"}
    assert all(torch.equal(each, snapshot[name]) for name, each in load_file(stages[-1].checkpoint / ADAPTERS).items())


@second_device()
def test_distil_resumes_exactly_on_a_device_with_memory_of_its_own(cli, distil_flags, distilled, tmp_path, interrupt):
    for stop in (("extend-1536", "train", 5), ("recover", "train", 1), ("recover", "gate", 1)):
        interrupt(*stop)
        assert cli("run", *distil_flags, "--run-dir", tmp_path / "run").code == 130
    assert cli("run", "--run-dir", tmp_path / "run").code == 0
    assert outcome(tmp_path / "run") == outcome(distilled)
    assert (
        longctx.run_status(tmp_path / "run")[-1].verdict.measurements
        == longctx.run_status(distilled)[-1].verdict.measurements
    )


def test_an_adapted_search_breeds_beyond_its_seeds_and_resumes_exactly(cli, distil_flags, tmp_path, interrupt):
    changes = ["search.adaptation_steps=1", "search.generations=1", "search.select_windows=1", "train.steps=1"]
    flags = [*distil_flags, *(f"--set=extend.{each}" for each in changes), "--until", "extend-1536", "--run-dir"]
    assert "after a short adaptation" in cli("run", *flags, tmp_path / "whole").err
    interrupt("extend-1536", "search", 9)
    assert [cli("run", *flags, tmp_path / "stopped").code for _ in range(2)] == [130, 0]
    whole, stopped = (
        json.loads(next(tmp_path.glob(f"{run}/*/search.json")).read_text()) for run in ("whole", "stopped")
    )
    assert whole["candidates"] > 5 and (whole["factors"], whole["selection"]) == (
        stopped["factors"],
        stopped["selection"],
    )


def test_an_adapted_search_is_refused_where_nothing_distils(cli, tiny_base, books, tmp_path):
    flags = ["--model", tiny_base, "--target", 1024, "--data", books, "--out", tmp_path / "out"]
    done = cli("search", *flags, "--set=extend.search.adaptation_steps=2")
    assert done.code == 2 and "goes on to distil" in done.err


def test_a_model_alone_keeps_adopt_and_points_to_distil(cli, tiny_base, books, tmp_path):
    done = cli("run", "--model", tiny_base, "--data", books, "--run-dir", tmp_path / "run", "--until", "nothing")
    assert "Using the adopt recipe" in done.err and "distil" in done.err


def test_a_chat_model_learns_from_its_own_answers_and_is_gated_on_others(
    cli, distil_flags, tiny_base, tokenizer, tmp_path
):
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    chatty.save_pretrained(base := shutil.copytree(tiny_base, tmp_path / "chat"))
    failed = cli("run", *distil_flags, "--model", base, "--run-dir", tmp_path / "run", "--json")
    assert failed.code == 3 and "KL from the base on its own answers" in failed.err
    assert failed.json["stages"][-1]["measurements"][-1]["results"][-1]["prompts"] == len(prompts.HELD_OUT)
    samples = next(iter(json.loads((tmp_path / "run" / "memo.json").read_text())["entries"].values()))
    assert all(chatty.decode(row).startswith("<user>") for row in samples)


def test_a_budget_is_planned_once_and_a_failed_gate_can_be_given_more_steps(
    cli, distil_flags, tmp_path, monkeypatch, interrupt, paced
):
    run = tmp_path / "run"
    interrupt("extend-1536", "train", 2)
    started = cli("run", *budgeted(distil_flags), "--minutes", 15, "--run-dir", run)
    assert "The plan for 15 minutes" in started.err and "extend-1536: 4 steps" in started.err
    monkeypatch.setattr(plans, "measure_pace", None)
    assert cli("run", "--run-dir", run).code == 0
    assert [len(rows(run, stage)) for stage in ("extend-1536", "recover")] == [4, 3]
    assert cli("run", "--run-dir", run, "--set", "recover.train.steps=2").code == 0
    assert [len(rows(run, stage)) for stage in ("extend-1536", "recover")] == [4, 2]


def test_a_budget_that_cannot_cover_the_gates_is_refused_at_the_start(cli, distil_flags, tmp_path):
    done = cli("run", *budgeted(distil_flags), "--minutes", 0.001, "--run-dir", tmp_path / "run")
    assert done.code == 2 and "cannot cover this run" in done.err and "gates alone" in done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe adopt --minutes 5", "only the distil recipe"),
        ("--minutes 0", "minutes"),
        ("--set extend.train.needle_share=0.5", "never reads it"),
        ("--set extend.train.window=full", "needs skips"),
        ("--set extend.search.strategy=genetic", "needs the memetic strategy"),
    ],
)
def test_what_distil_cannot_do_is_refused(cli, tiny_base, books, tmp_path, flags, message):
    start = [
        "--recipe",
        "distil",
        "--model",
        tiny_base,
        "--target",
        "3x",
        "--data",
        books,
        "--run-dir",
        tmp_path / "run",
    ]
    done = cli("run", *start, *flags.split())
    assert done.code == 2 and message in done.err


def test_the_precision_that_was_timed_is_recorded_and_kept(cli, distil_flags, tmp_path, monkeypatch, interrupt):
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "bf16")
    interrupt("extend-1536", "train", 1)
    assert "bf16" in cli("run", *distil_flags, "--run-dir", tmp_path / "run").err
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "fp32")
    resumed = cli("run", "--run-dir", tmp_path / "run")
    assert resumed.code == 0 and "; bf16;" in resumed.err
    assert cli("export", "--ckpt", tmp_path / "run", "--out", tmp_path / "hf").code == 0


def test_two_processes_distil_as_one_does(cli, distil_flags, tmp_path):
    command = ["run", *distil_flags, "--set=extend.train.batch_rows=2", "--set=recover.train.batch_rows=2", "--run-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    done = two_processes(tmp_path, "never", *command, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    for key in ("transfer_loss", "drill_loss"):
        one, two = ([row[key] for row in rows(tmp_path / name, "extend-1536")] for name in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
