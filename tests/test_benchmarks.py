import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
