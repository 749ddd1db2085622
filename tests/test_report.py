import re
import shutil


def test_the_page_holds_every_plot_and_shows_names_as_text(cli, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "<b>x</b>")
    assert cli("report", "--run-dir", run).code == 0
    page = (run / "report" / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;</h1>" in page and "<b>" not in page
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
