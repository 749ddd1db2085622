"""Changing a run: a model that passed stays, what the user typed is in force, and `export` agrees with `status`."""

import json
import random
import shutil
from pathlib import Path

import pytest
from support import budgeted, checkpoint_of, outcome, rows, states, stock

import longctx
from longctx.config import tables
from longctx.config.stage import Stage

FAILS, PASSES = "--set=extend.gate.min_accuracy=0.9", "--set=extend.gate.min_accuracy=0"


@pytest.fixture
def flags(distil_flags, paced):
    """A budgeted run with no target yet, and with the passkey gates alone."""
    kept = [each for each in budgeted(distil_flags[:2] + distil_flags[4:]) if "recover.gate." not in str(each)]
    off = [f"--set=recover.gate.{name}.enabled=false" for name in ("context", "recall", "far_loss", "drift")]
    return [*kept, *off, "--set=recover.gate.trials=1", "--set=recover.gate.min_accuracy=0", "--minutes", 15]


@pytest.fixture
def run(cli, flags, tmp_path):
    """It has passed at 1,024."""
    assert cli("run", *flags, "--target", 1024, "--run-dir", tmp_path / "run").code == 0
    return tmp_path / "run"


def exported(cli, run):
    shutil.rmtree(out := run.with_name("hf"), ignore_errors=True)
    done = cli("export", "--ckpt", run, "--out", out)
    assert done.code == 0, done.err
    return json.loads((out / "config.json").read_text())["max_position_embeddings"]


def test_a_model_that_passed_outlives_a_failed_longer_target_and_clean(cli, run):
    before = outcome(run)
    assert cli("run", "--run-dir", run, "--target", 1536, "--set=extend.at.1536.gate.min_accuracy=0.9").code == 3
    assert cli("clean", "--run-dir", run, "--superseded").code == 0
    assert exported(cli, run) == 1024 and outcome(run) == before


def test_another_target_in_the_ladder_leaves_a_passed_stage_as_it_is(cli, run):
    before = outcome(run, "extend-1024")
    assert cli("run", "--run-dir", run, "--target", 1024, "--target", 1536).code == 0
    assert outcome(run, "extend-1024") == before and exported(cli, run) == 1536


@pytest.mark.parametrize("ending", ["failed", "killed"])
def test_a_shorter_target_takes_the_place_of_one_that_did_not_pass(cli, flags, tmp_path, interrupt, ending):
    run = tmp_path / "run"
    if ending == "killed":
        interrupt("extend-1024", "train", 1)
    assert cli("run", *flags, "--target", 1024, FAILS, "--run-dir", run).code == {"failed": 3, "killed": 130}[ending]
    assert cli("run", "--run-dir", run, "--target", 768, PASSES).code == 0
    assert states(cli, run) == dict.fromkeys(["pretrain", "extend-768", "recover"], "passed")
    assert exported(cli, run) == 768


def test_a_failed_gates_advice_wins_over_the_plan_of_a_ladder(cli, flags, tmp_path):
    run = tmp_path / "run"
    failed = cli("run", *flags, "--minutes", 25, "--target", 768, "--target", 1024, FAILS, "--run-dir", run)
    assert failed.code == 3 and "--set extend.train.steps=N" in failed.err
    assert cli("run", "--run-dir", run, "--set=extend.train.steps=2", PASSES).code == 0
    assert len(rows(run, "extend-768")) == len(rows(run, "extend-1024")) == 2


def test_a_stage_run_alone_has_its_own_plan_and_says_that_recover_is_still_to_run(cli, run):
    done = cli("run-stage", "extend", "--target", 1536, "--minutes", 12, "--run-dir", run)
    assert done.code == 0 and len(rows(run, "extend-1536")) > len(rows(run, "extend-1024"))
    assert "recover is still to run" in done.out.splitlines()[0]
    assert "recover is still to run" in cli("export", "--ckpt", run, "--out", run.with_name("hf")).err


def test_plan_prints_the_recipe_and_the_steps_that_run_takes(cli, flags, run):
    plan = cli("plan", *flags, "--target", 1024, "--json").json
    assert plan["recipe"] == "distil" and plan["minutes"] <= 15
    assert plan["steps"] == {stage: len(rows(run, stage)) for stage in ("extend-1024", "recover")}


def test_a_run_shows_no_operations_for_steps_that_its_budget_will_replace(cli, flags, tmp_path):
    said = cli("run", *flags, "--target", 1024, "--until=base", "--run-dir", tmp_path / "run").err
    assert "Estimate, GiB" in said and "TFLOP" not in said
    assert "TFLOP" in cli("plan", *flags, "--target", 1024).out


def test_run_stage_chooses_the_recipe_as_run_does(cli, flags, tmp_path):
    done = cli("run-stage", "extend", *flags, "--target", 1536, "--run-dir", tmp_path / "run")
    assert done.code == 0 and "Recipe: distil" in done.err
    assert list(states(cli, tmp_path / "run")) == ["pretrain", "extend-1536", "recover"]


def test_a_key_that_only_adopt_reads_gets_adopt_and_the_reason(cli, tiny_base):
    done = cli("plan", "--model", tiny_base, "--target", "2x", "--set=extend.train.needle_share=0.5")
    assert "Recipe: adopt" in done.out and "not distil: extend.train.needle_share" in done.err


def test_a_model_is_known_by_its_content_and_is_not_needed_once_copied(
    cli, flags, tiny_base, tokenizer, tmp_path, monkeypatch, interrupt
):
    monkeypatch.chdir(tmp_path)
    command = ["run", *flags, "--model", shutil.copytree(tiny_base, Path("mine")), "--target", 768, "--run-dir", "run"]
    interrupt("extend-768", "train", 1)
    assert cli(*command).code == 130
    shutil.rmtree("mine")
    assert cli(*command).code == 0
    checkpoint_of(Path("mine"), stock(max_position_embeddings=512, initializer_range=0.1), tokenizer)
    refused = cli(*command)
    assert refused.code == 2 and "another model" in refused.err


def test_a_run_folder_inside_the_data_is_never_text(cli, recipe, books, tmp_path, monkeypatch, interrupt):
    monkeypatch.chdir(shutil.copytree(books, tmp_path / "data"))
    interrupt("extend-384", "train", 2)
    assert [cli("run", "--recipe", recipe, "--data", ".", "--run-dir", "train/run").code for _ in range(2)] == [130, 0]


@pytest.mark.parametrize("name", ["compare.json", "recover/verdict.json"])
def test_a_users_file_in_the_run_folder_is_never_replaced(cli, start, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    done = cli("run", *start)
    assert done.code == 2 and name in done.err and path.read_text() == '{"mine": 1}'


def test_an_evaluation_never_replaces_a_verdict(cli, copied):
    assert cli("eval", "passkey", "--ckpt", copied, "--out", copied / "recover" / "verdict.json").code == 2


def test_a_key_without_effect_under_distil_still_runs_and_says_so(cli, run):
    keys = ["recover.max_perplexity_ratio", "recover.search.generations", "extend.search.population"]
    done = cli("run", "--run-dir", run, *(f"--set={key}=9" for key in keys))
    assert done.code == 0 and all(f"{key} has no effect" in done.err for key in keys)


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_actions_loses_a_model_or_a_setting(cli, run, interrupt, seed):
    rng, typed, target = random.Random(seed), {}, 1024
    for step in range(7):
        action = rng.choice(["target", "budget", "setting", "seed", "kill", "fail", "mend", "clean"])
        target = rng.choice([768, 1024, 1536]) if action == "target" else target
        change = {
            "budget": {"minutes": rng.choice([14, 18])},
            "setting": {f"{rng.choice(['extend', 'recover'])}.train.steps": rng.randint(1, 3)},
            "seed": {"seed": rng.randint(1, 9)},
            "kill": {"recover.train.lr": rng.random() / 50},
            "fail": {f"{rng.choice(['extend', 'recover'])}.gate.min_accuracy": 0.9},
            "mend": {f"{kind}.gate.min_accuracy": 0 for kind in ("extend", "recover")},
        }.get(action, {})
        typed |= change
        if action == "kill":
            interrupt("recover", "train", 1)
        settings = [f"--set={key}={value}" for key, value in change.items()]
        words = ["clean", "--superseded"] if action == "clean" else ["run", "--target", target, *settings]
        done = cli(*words, "--run-dir", run)
        assert done.code in (0, 3, 130), done.err

        shown = cli("status", "--run-dir", run, "--json").json
        result = longctx.Checkpoint.open(shown["result"])
        assert result.verdict.passed and result.manifest.factors and result.weights(), (action, shown["verdict"])
        export = cli("export", "--ckpt", run, "--format", "csv", "--out", run.with_name(f"{step}.csv"), "--json").json
        assert export["checkpoint"] == shown["result"]
        if done.code == 0 and action != "clean":
            assert shown["verdict"].startswith("PASSED") and result.manifest.window == target
            for stage in (Stage("extend", target), Stage("recover")):
                stored = tables.flatten(json.loads((run / stage.name / "settings.json").read_text())["settings"])
                assert {key: stored[key] for key in typed if key in stored}.items() <= typed.items()
                assert len(rows(run, stage.name)) == stored[f"{stage.kind}.train.steps"]
