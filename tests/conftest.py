import gc
import json
import os
import runpy
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
from support import TINY_RECIPE, prose, stock, write_books

from longctx.cli import main
from longctx.data.readers import Document
from longctx.data.tokenizer import train_tokenizer


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_smoke.py")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """A run collects garbage after each model, and would walk all of torch and transformers every time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads or writes the user's caches, or reaches a tracker's server."""
    root = tmp_path_factory.mktemp("cache")
    os.environ.update(
        LONGCTX_CACHE=str(root), WANDB_CONFIG_DIR=str(root), WANDB_DATA_DIR=str(root), NETRC=str(root / "no")
    )
    os.environ.update(WANDB_CACHE_DIR=str(root), WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")
    os.environ.pop("WANDB_API_KEY", None)


@pytest.fixture(autouse=True)
def quick_export_check(monkeypatch):
    """The check's script runs in this process, which saves seconds of imports. One test undoes this."""

    def run(command, **_):
        with mock.patch("sys.argv", list(map(str, command[2:]))):
            runpy.run_path(str(command[2]), run_name="__main__")
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr("longctx.export.verify.subprocess", SimpleNamespace(run=run))


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer([Document("prose", [prose(0, 4000) + " What is the pass key? Remember it." * 200])], 400)


@pytest.fixture(scope="session")
def books(tmp_path_factory):
    return write_books(tmp_path_factory.mktemp("books"), 3, 900)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def finished(tmp_path_factory, recipe, books):
    """A whole run of the tiny recipe. Tests that change it copy it first."""
    import longctx

    folder = tmp_path_factory.mktemp("finished") / "run"
    longctx.run(recipe, data=books, run_dir=folder)
    return folder


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("base")
    for part in (stock(max_position_embeddings=512), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def distil_flags(tiny_base, books):
    """A few steps of the bundled `distil` recipe, with gates that a random model passes."""
    changes = ["extend.train.steps=6", "recover.train.steps=2", "extend.search.generations=0", "pretrain.gate.trials=1"]
    changes += [
        "recover.gate.drift.max_perplexity_ratio=9",
        "recover.gate.far_loss.max_ratio=9",
        "runtime.keep_freed_memory=false",
    ]
    changes += ["recover.gate.recall.texts=1", "recover.gate.far_loss.texts=1"]
    changes += [f"recover.gate.context.{each}" for each in ("passages=2", "margin=1", "max_excess_loss=9")]
    for stage in ("extend", "recover"):
        changes += [f"{stage}.train.{each}" for each in ("skip_tokens=128", "validation_rows=1", "distil.drills=3")]
        changes += [f"{stage}.train.distil.{each}" for each in ("round_steps=3", "text_rows=3", "drill_rows=2")]
        changes += [f"{stage}.train.distil.{each}" for each in ("sample_rows=2", "sample_tokens=80")]
        changes += [f"{stage}.gate.trials=1", f"{stage}.gate.min_accuracy=0"]
    return ["--model", tiny_base, "--target", 1536, "--data", books, *(f"--set={change}" for change in changes)]


@pytest.fixture(scope="session")
def distilled(tmp_path_factory, distil_flags):
    folder = tmp_path_factory.mktemp("distilled") / "run"
    with pytest.raises(SystemExit) as stop:
        main(["run", *map(str, distil_flags), "--run-dir", str(folder)])
    assert stop.value.code == 0
    return folder


@pytest.fixture
def cli(capsys):
    """The command line, in this process."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        parsed = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(code=stop.value.code, out=out, err=err, json=parsed)

    return call


@pytest.fixture
def interrupt(monkeypatch):
    """Send this process a signal when a phase reaches a step."""
    from longctx.store.snapshots import Snapshots

    real = Snapshots.safe_point

    def arm(stage, phase, step, number=signal.SIGINT):
        def safe_point(self, force=False):
            if (self.folder.parent.name, self.phase, self.progress.step) == (stage, phase, step):
                monkeypatch.setattr(Snapshots, "safe_point", real)
                signal.raise_signal(number)
            real(self, force)

        monkeypatch.setattr(Snapshots, "safe_point", safe_point)

    return arm


@pytest.fixture
def start(recipe, books, tmp_path):
    return ["--recipe", recipe, "--data", books, "--run-dir", tmp_path / "run"]


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def paced(monkeypatch):
    """A machine on which a step takes 90 seconds and all else hardly any time, so that a plan has few steps."""
    from longctx.plan.pace import Pace

    pace = Pace(per_token=1e-5, per_pair=1e-9, head=1e-6, decode=1e-4, record=0, step_row=90, load=0.01)
    monkeypatch.setattr("longctx.runner.plans.measure_pace", lambda *_: pace)
