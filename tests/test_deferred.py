"""A deferred gate lets the ladder go on, is never taken for a pass, and can be run later on the same weights."""

import json
import shlex
import shutil

import pytest
from support import outcome, states

from longctx.store.verdict import Verdict

ALL = [f"--set={kind}.gate.deferred=true" for kind in ("pretrain", "extend", "recover")]


def verdicts(run):
    return {path.parent.name: Verdict.read(path.parent) for path in run.glob("*/verdict.json")}


def test_deferred_gates_run_later_by_the_printed_command_on_the_same_weights(cli, distil_flags, distilled, tmp_path):
    run = tmp_path / "my run"
    done = cli("run", *distil_flags, *ALL, "--run-dir", run)
    assert done.code == 0 and done.out.startswith("UNFINISHED: the gate of recover is deferred")
    assert {each.outcome for each in verdicts(run).values()} == {"deferred"}
    assert "passed" not in states(cli, run).values() and outcome(run) == outcome(distilled)

    exported = cli("export", "--ckpt", run, "--out", tmp_path / "hf")
    assert exported.code == 0 and "its gate was deferred" in exported.out + exported.err
    card = (tmp_path / "hf/README.md").read_text()
    assert "It has not been gated." in card and "| extend-1536 | 1,536 | not run |" in card
    assert "| base | 512 | not run |" in card
    assert cli("report", "--run-dir", run).code == 0

    later = cli(*shlex.split(done.out.partition("Next: longctx")[2]))
    assert later.code == 0 and later.out.startswith("PASSED") and outcome(run) == outcome(distilled)
    assert verdicts(run)["recover"].figures() == verdicts(distilled)["recover"].figures()

    before = (run / "recover/verdict.json").read_text()
    (advice,) = (line for line in later.err.splitlines() if line.startswith("extend-1536's gate is deferred"))
    assert cli(*shlex.split(advice.partition("To run it: longctx")[2])).code == 0
    assert verdicts(run)["extend-1536"].trials == verdicts(distilled)["extend-1536"].trials
    assert (run / "recover/verdict.json").read_text() == before


def test_deferring_a_gate_that_passed_keeps_its_verdict(cli, copied):
    before = verdicts(copied)
    for change in (ALL, [each.replace("true", "false") for each in ALL]):
        assert cli("run", "--run-dir", copied, *change).code == 0
        assert verdicts(copied) == before


@pytest.mark.parametrize("deferred_first", [False, True])
def test_deferring_hides_no_failure(cli, distil_flags, tmp_path, deferred_first):
    run, deferring = ["run", "--run-dir", tmp_path / "run", "--until", "extend-1536"], "--set=extend.gate.deferred="
    first = cli(*run, *distil_flags, "--set=extend.gate.min_accuracy=1", deferring + json.dumps(deferred_first))
    assert first.code == (0 if deferred_first else 3)
    assert cli(*run, deferring + json.dumps(not deferred_first)).code == 3
    assert verdicts(tmp_path / "run")["extend-1536"].outcome == "failed"


def test_a_gate_that_is_run_again_is_priced_without_its_training_and_says_how_it_ran(
    cli, distilled, tmp_path, monkeypatch
):
    run, plans = shutil.copytree(distilled, tmp_path / "run"), []
    monkeypatch.setattr("longctx.plan.estimate.refuse_hopeless", plans.append)
    for change in ("recover.gate.recall.enabled=false", "recover.train.steps=3"):
        assert cli("run", "--run-dir", run, "--set", change, "--set=runtime.precision=bf16").code == 0
    gate_only, whole = ({phase.name: phase.flops for _, phase in plan.phases} for plan in plans)
    assert gate_only == whole | {"train": 0} and min(whole.values()) > 0 and plans[0].minutes < plans[1].minutes

    before, after = (" ".join(verdicts(each)["recover"].notes) for each in (distilled, run))
    assert ".enabled" not in before and "gate.recall.enabled = false" in after and "drift.enabled" not in after
    assert "The gate of recover ran with runtime.precision=bf16." in after
