import importlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from longctx import Checkpoint

FOLDER = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it takes minutes; run make gpu-check")


def test_the_gpu_checks_large_parts_run_small(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    parts = importlib.import_module("gpu_check").PARTS
    assert all(each["seconds"] and each["planned_gib"] for each in (*parts["distil"]().values(), parts["gate"]()))
    assert parts["stock"]()["length"] == 1024


def test_a_part_of_the_gpu_check_that_fails_hides_no_other(monkeypatch, tmp_path):
    def in_fresh_process(_flag, name):
        if name == "distil":
            raise subprocess.CalledProcessError(137, name)
        return {"seconds": 1}

    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("common.in_fresh_process", in_fresh_process)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path / "a.json")])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(FOLDER / "gpu_check.py"), run_name="__main__")
    record = json.loads((tmp_path / "a.json").read_text())
    assert stop.value.code and "137" in record["distil"]["error"] and record["gate"] == {"seconds": 1}


def test_the_factors_benchmark_gives_each_arm_its_own_factors_and_the_same_time(
    monkeypatch, tmp_path, capsys, distil_flags
):
    _, model, _, target, _, books, *keys = map(str, distil_flags)
    arms = ["YaRN", "late-ramp", "ramp"]
    flags = [
        books,
        "--model",
        model,
        "--target",
        target,
        "--out",
        str(tmp_path),
        *keys,
        "--steps",
        "8",
        "--arms",
        *arms,
    ]
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["factors.py", *flags])
    runpy.run_path(str(FOLDER / "factors.py"), run_name="__main__")
    yarn, late, usual = (Checkpoint.open(tmp_path / f"{arm}-recover/checkpoint").manifest for arm in arms)
    assert late.factors.factors[-1] == pytest.approx(late.window / late.base_window, rel=1e-4)
    assert len({yarn.factors, late.factors, usual.factors}) == 3 and "| Recall at 1,536 |" in capsys.readouterr().out
    yarn, usual = (json.loads((tmp_path / f"{arm}.json").read_text()) for arm in ("YaRN", "ramp"))
    step, extra = usual["extend"]["seconds"] / 8, yarn["extend"]["steps"] - 8
    assert usual["extend"]["steps"] == yarn["recover"]["steps"] == 8
    assert yarn["search"] + extra * step == pytest.approx(usual["search"], abs=step / 2)


def test_the_gate_benchmark_prices_each_part_in_prefills(monkeypatch, capsys, distilled, books):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["gate.py", "--ckpt", str(distilled), "--data", str(books), "--trials", "0"])
    runpy.run_path(str(FOLDER / "gate.py"), run_name="__main__")
    rows = re.findall(r"^\| (.+) \| [\d.]+ \| ([\d.]+) \|$", capsys.readouterr().out, re.M)
    prefills = {name: float(each) for name, each in rows}
    assert prefills.pop("one prefill") == 1
    assert prefills.pop("all: a recover gate") == pytest.approx(sum(prefills.values()), abs=0.04)
    assert {"context", "recall", "far_loss", "drift"} < set(prefills)
