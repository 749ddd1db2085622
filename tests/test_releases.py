"""What was written against a release, or stored by one, still works.

`releases/COMMIT.json` lists that commit's Python API, flags, recipe keys and bundled recipes. `COMMIT.tar.xz` holds a
finished run and an interrupted one that it wrote, with their text. Those of 003f614 come with a search, and those of
71a20cf are `distil` runs. Never change either file.
"""

import inspect
import json
import tarfile
from pathlib import Path

import pytest
import torch
import typer.main
from support import outcome, rows, states

import longctx
from longctx.cli.commands import app
from longctx.config import tables
from longctx.evals.measurements import MEASUREMENTS, enabled

RELEASES = Path(__file__).parent / "releases"


@pytest.fixture(params=sorted(path.stem for path in RELEASES.glob("*.json")))
def commit(request):
    return request.param


@pytest.fixture
def released(commit):
    return json.loads((RELEASES / f"{commit}.json").read_text())


@pytest.fixture
def stored(commit, tmp_path):
    with tarfile.open(RELEASES / f"{commit}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_every_call_of_the_api_still_binds(released):
    for name, then in released["api"].items():
        now = getattr(longctx, name)
        assert all(hasattr(now, attribute) for attribute in then["attributes"]), name
        if then["parameters"]:
            signature = inspect.signature(now)
            positional = [key for key, kind, _ in then["parameters"] if kind == "POSITIONAL_OR_KEYWORD"]
            assert signature.bind(*positional).arguments == dict(zip(positional, positional, strict=True))
            signature.bind(**{key: None for key, _, _ in then["parameters"]})
            signature.bind(**{key: None for key, _, optional in then["parameters"] if not optional})


def test_every_flag_still_exists(released):
    for words, flags in released["flags"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(flags) <= {flag for each in command.params for flag in each.opts}, words


def test_every_recipe_key_is_accepted_and_keeps_its_default(released, tmp_path):
    (tmp_path / "empty.toml").touch()
    for overrides in ({}, released["defaults"]):
        now = tables.flatten(longctx.load_recipe(str(tmp_path / "empty.toml"), overrides).model_dump(mode="json"))
        assert {key: now[key] for key in released["defaults"]} == released["defaults"]


def test_a_copy_of_each_bundled_recipe_still_loads_without_the_later_gates(released, tmp_path):
    (tmp_path / "empty.toml").touch()
    for keys in released["recipes"].values():
        gate = longctx.load_recipe(str(tmp_path / "empty.toml"), keys).recover.gate
        assert enabled(gate) == [name for name in MEASUREMENTS if keys.get(f"recover.gate.{name}.enabled")]


def test_a_finished_run_opens_exports_and_reports_without_its_text(cli, commit, stored):
    run = stored / "finished"
    before = outcome(run)
    assert cli("run", "--run-dir", run).code == 0 and outcome(run) == before
    assert set(states(cli, run).values()) == {"passed"} and not (run / "superseded").exists()
    assert cli("export", "--ckpt", run, "--out", stored / "hf", *["--two-sets"] * (commit == "003f614")).code == 0
    assert cli("report", "--run-dir", run).code == 0


@pytest.mark.parametrize("commit", ["003f614"])
def test_an_interrupted_run_resumes_to_what_the_release_made_of_it(cli, stored):
    run = stored / "interrupted"
    assert cli("report", "--run-dir", run).code == 0
    resumed = cli("run", "--run-dir", run, "--data", stored / "books")
    assert resumed.code == 0 and "train-00000003" in resumed.err and not (run / "superseded").exists()
    ours, theirs = outcome(run, "extend-384")[0], outcome(stored / "finished", "extend-384")[0]
    for name in theirs:  # another CPU rounds otherwise
        torch.testing.assert_close(torch.tensor(ours[name]), torch.tensor(theirs[name]), atol=2e-5, rtol=0)
    assert cli("export", "--ckpt", run, "--out", stored / "hf").code == 0


@pytest.mark.parametrize("commit", ["003f614"])
def test_a_search_opens_exports_and_reports(cli, stored):
    assert cli("export", "--ckpt", stored / "searched", "--format", "csv", "--out", stored / "f.csv").code == 0
    assert cli("report", "--run-dir", stored / "searched").code == 0


@pytest.mark.parametrize("commit", ["71a20cf"])
def test_an_interrupted_distil_run_keeps_its_plan_and_finishes_under_the_new_teacher(cli, stored):
    run = stored / "interrupted"
    resumed = cli("run", "--run-dir", run, "--data", stored / "books")
    assert resumed.code == 0 and "train-00000004" in resumed.err and "today's teacher" in resumed.err
    assert [len(rows(run, stage)) for stage in ("extend-1536", "recover")] == [6, 5]
    assert cli("export", "--ckpt", run, "--out", stored / "hf").code == 0 and not (run / "superseded").exists()


@pytest.mark.parametrize("commit", ["71a20cf"])
def test_a_checkpoint_without_saved_adapters_is_trained_on_from_where_it_was(cli, stored):
    run, changes = stored / "finished", ["--set=recover.train.lr=1e-9", "--set=recover.train.steps=1"]
    assert cli("run", "--run-dir", run, "--data", stored / "books", *changes).code == 0
    ours, theirs = outcome(run)[0], outcome(run, "extend-1536")[0]
    for name in theirs:
        torch.testing.assert_close(torch.tensor(ours[name]), torch.tensor(theirs[name]), atol=1e-4, rtol=0)
