"""`eval --work-dir`."""

import signal

import pytest

from longctx.config.sections.runtime import RuntimeSettings
from longctx.evals.model import EvalModel
from longctx.model.decode import Decoder
from longctx.model.saved_prefill import SavedPrefill
from longctx.store.checkpoint import Checkpoint


def evaluation(suite, run, *flags):
    return ["eval", suite, "--ckpt", run, "--trials", 2, "--json", "--set=runtime.prefill_chunk=256", *flags]


@pytest.mark.parametrize("suite", ["passkey", "context", "recall"])
def test_a_stopped_evaluation_goes_on_inside_its_prefill(cli, distilled, tmp_path, monkeypatch, suite):
    command, safe_point = evaluation(suite, distilled, "--work-dir", tmp_path / "work"), SavedPrefill.safe_point

    def stopped(self, caches):
        if caches[0].length == 768:
            monkeypatch.setattr(SavedPrefill, "safe_point", safe_point)
            signal.raise_signal(signal.SIGINT)
        safe_point(self, caches)

    monkeypatch.setattr(SavedPrefill, "safe_point", stopped)
    assert cli(*command).code == 130
    resumed = cli(*command)
    assert "Resuming a prefill at token 768" in resumed.err and not (tmp_path / "work" / "prefills").exists()
    assert resumed.json == cli(*evaluation(suite, distilled)).json


def test_finished_parts_serve_only_the_same_question(cli, distilled, tmp_path, monkeypatch):
    command = evaluation("context", distilled, "--work-dir", tmp_path / "work")
    first, other_seed = cli(*command).json, cli(*command, "--seed", 1).json
    assert first["trials"] != other_seed["trials"]
    monkeypatch.setattr(Decoder, "losses", None)
    assert cli(*command).json == first


def test_four_bit_weights_and_two_sets_have_results_of_their_own(tiny_base):
    base, usual = Checkpoint.open(tiny_base), RuntimeSettings()
    models = [EvalModel("", base, each) for each in (usual, RuntimeSettings(frozen_weights="4bit"))]
    assert len({str(each.identity) for each in (*models, EvalModel("", base, usual, two_sets=True))}) == 3


@pytest.mark.parametrize("name", ["notes.txt", "prefills/0/mine.txt"])
def test_a_folder_that_holds_other_things_is_refused_and_left_alone(cli, distilled, tmp_path, name):
    (mine := tmp_path / "work" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    before = sorted(tmp_path.glob("work/**/*"))
    for place in (tmp_path / "work", mine):
        done = cli(*evaluation("passkey", distilled, "--work-dir", place))
        assert done.code == 2 and "new or empty --work-dir" in done.err
    assert sorted(tmp_path.glob("work/**/*")) == before and mine.read_text() == "mine"
