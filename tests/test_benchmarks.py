import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it takes minutes; run make gpu-check")
def test_the_gpu_check_runs_small_and_writes_its_figures(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"
    done = subprocess.run([sys.executable, script, "--out", tmp_path / "a.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads((tmp_path / "a.json").read_text())
    assert list(record["tests"].values()).count("passed") >= 4 and record["step"]["length"] == 1024
    assert all(each["seconds"] and each["planned_gib"] for each in record["plan"].values())
