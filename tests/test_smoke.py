"""The `smoke` recipe with its real gates, from a built wheel and outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.build import build_wheel


def test_the_smoke_recipe_passes_from_a_wheel_and_its_base_fails_beyond_its_window(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"] == ["longctx"]
    monkeypatch.chdir(tmp_path)
    script = "import longctx.cli, sys; assert sys.argv[1] in longctx.cli.__file__; longctx.cli.main(sys.argv[2:])"
    command = [sys.executable, "-c", script, tmp_path, "run", "--recipe", "smoke", "--json"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert [stage["name"] for stage in stages] == ["pretrain", "extend-1024", "extend-2048", "recover"]
    assert all(row["trials"] == 20 and row["accuracy"] >= 0.9 for stage in stages for row in stage["results"])
    assert cli("eval", "passkey", "--ckpt", "runs/default", "--seed", 1).code == 0
    assert cli("eval", "passkey", "--ckpt", stages[0]["checkpoint"], "--lengths", 32 * 128).code == 3
