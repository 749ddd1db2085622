import re
import shutil

import longctx


def test_the_page_holds_every_plot_and_shows_names_as_text(cli, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "<b>x</b>")
    assert cli("report", "--run-dir", run).code == 0
    page = (run / "report" / "report.html").read_text()
    assert "<h1>A new llama model to 384 tokens</h1>" in page and str(tmp_path) not in page
    record = run / "run.json"
    record.write_text(record.read_text().replace('"window": 96', '"window": 96, "source": "<b>x</b>"'))
    page = longctx.write_report(run).read_text()
    assert "<h1>&lt;b&gt;x&lt;/b&gt; to 384" in page and "<b>" not in page
    assert page.count('src="data:image/png') == len(list((run / "report").glob("*.png"))) == 7
    assert not re.search(r"https?://|<script", page)
    assert f"--ckpt '{run}'" in cli("status", "--run-dir", run).out


def test_an_unfinished_run_shows_what_it_has(cli, recipe, books, tmp_path, interrupt):
    interrupt("pretrain", "train", 4)
    cli("run", "--recipe", recipe, "--data", books, "--run-dir", tmp_path / "run")
    with (tmp_path / "run" / "pretrain" / "metrics.jsonl").open("a") as log:
        log.write('{"phase": "tra')
    assert cli("report", "--run-dir", tmp_path / "run", "--out", tmp_path / "out").code == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "training.png"]
    assert "interrupted" in (tmp_path / "out" / "report.html").read_text()


def test_a_report_replaces_no_file_of_the_users(cli, finished, tmp_path):
    for name in ("report.html", "training.png"):
        (tmp_path / name).write_text("mine")
        assert cli("report", "--run-dir", finished, "--out", tmp_path).code == 2
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
