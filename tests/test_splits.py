import json
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from support import prose
from test_data import all_ids, as_jsonl, expected_ids, read

from longctx import LongctxError
from longctx.config.recipes import data_table
from longctx.config.sections.data import DataSettings
from longctx.data.sources import open_sources
from longctx.data.splits import Splits


def folder(root, names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(as_jsonl([prose(index, 50)]) if name.endswith("jsonl") else prose(index, 50))
    return root


def divided(root, **settings):
    (source,) = open_sources(DataSettings(source=str(root), **settings))
    return {name: role for role, split in source.splits.items() for name in split.files}, source.left_out


@pytest.mark.parametrize(
    "roles",
    [
        {"wiki.train.txt": "train", "wiki.valid.txt": "validation", "wiki.test.raw": "test"},
        {"c4-train.00001.jsonl": "train", "c4_val.jsonl": "validation", "testSet.jsonl": "test", "contest.jsonl": None},
        {"a/b/Training/x.txt": "train", "a/b/dev_set/x.txt": "validation", "a/b/eval/Night Train.txt": "test"},
        {"train.txt": "train", "train2.txt": "train", "train_extra.txt": "train", "test.txt": "test"},
        {"train_test_split/train.txt": "train", "train_test_split/test.txt": "test"},
        {"Emma.txt": "train", "Train.txt": "train", "Ulysses.txt": "train"},
        {"Emma.txt": "train", "The Acid Test.txt": "train"},
        {"corpus.txt": "train", "test.txt": "test"},
        {"train.jsonl": "train", "meta.json": None, "prepare.py": None, "README.md": None, "cover.png": None},
        {"src/a.py": "train", "train.py": "train", "test_a.py": "train", "dev.txt": "train", "package.json": None},
        {"pkg/train/a.py": "train", "pkg/b.py": "train", "pkg/c.py": "train", "test/d.py": "train"},
        {"train/a.py": "train", "train/b.py": "train", "test/c.py": "test"},
    ],
    ids=lambda roles: next(iter(roles)),
)
def test_every_file_is_in_the_split_that_it_names_or_left_out_with_a_reason(tmp_path, roles):
    used, left_out = divided(folder(tmp_path, roles))
    assert used == {name: role for name, role in roles.items() if role}
    assert set(left_out) == set(roles) - set(used) and all(left_out.values())


def test_the_first_releases_rules_stay_as_they_were(tmp_path):
    used, _ = divided(folder(tmp_path, ["wiki.train.txt", "wiki.test.txt", "a.py"]), rules=1)
    assert used == {"wiki.train.txt": "train", "wiki.test.txt": "train"}


def test_linked_folders_are_followed_without_loops(tmp_path):
    root, other = folder(tmp_path / "root", ["a.txt"]), folder(tmp_path / "other", ["b.txt"])
    for name, target in {"link": other, "loop": root, "up": tmp_path, "twice": other, "gone": tmp_path / "x"}.items():
        (root / name).symlink_to(target)
    used, left_out = divided(root)
    assert list(used) == ["a.txt", "link/b.txt"] and set(left_out) == {"loop", "up", "twice", "gone"}


def test_a_saved_data_set_is_read_without_its_cache_files(tmp_path, tokenizer):
    rows = {name: datasets.Dataset.from_dict({"text": [f"the {name}"]}) for name in ("train", "test")}
    datasets.DatasetDict(rows).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: row)
    assert list(tmp_path.glob("test/cache-*.arrow"))
    for path in (tmp_path, tmp_path / "test"):
        assert all_ids(read(path, tokenizer)) == expected_ids(tokenizer, ["the test"])


@pytest.mark.parametrize("words", [[300], [300] * 2, [300] * 3, [100] * 20, [10, 900, 900], [900, 900, 5, 5]], ids=str)
def test_training_keeps_its_share_and_whole_documents_are_held_out_where_they_fit(tmp_path, tokenizer, words):
    (tmp_path / "a.jsonl").write_text(as_jsonl([prose(index, count) for index, count in enumerate(words)]))
    splits = Splits(DataSettings(source=str(tmp_path)), tokenizer)
    parts, whole = [all_ids(part) for part in (splits.train, splits.validation, splits.test)], read(tmp_path, tokenizer)
    assert [token for part in parts for token in part] == all_ids(whole)
    assert [len(part) / len(whole) for part in parts] == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert len(words) < 20 or [part.count(0) for part in parts] == [16, 2, 2]


@pytest.mark.parametrize("budget", [10**6, 30])
def test_a_held_out_document_leaves_the_training_split(tmp_path, tokenizer, capsys, budget):
    texts = [prose(index, 40) for index in range(4)]
    for name, chosen in {"train": [0, 1, 2, 1], "test": [1], "validation": [3]}.items():
        (tmp_path / f"{name}.jsonl").write_text(as_jsonl([texts[index] for index in chosen]))
    train = Splits(DataSettings(source=str(tmp_path), eval_tokens=budget), tokenizer).train
    assert all_ids(train) == expected_ids(tokenizer, texts[::2]) and len(train.sizes) == 2
    assert "2 of the 4 documents" in capsys.readouterr().err
    (tmp_path / "train.jsonl").write_text(as_jsonl([texts[1]]))
    with pytest.raises(LongctxError, match="leaves nothing to train on"):
        _ = Splits(DataSettings(source=str(tmp_path)), tokenizer).train


@pytest.mark.parametrize(("weights", "share"), [(("", ""), 0.2), ((":3", ""), 0.75), ((":.1", ":0.9"), 0.1)], ids=str)
def test_sources_are_mixed_in_their_shares_and_held_out_apart(tmp_path, tokenizer, weights, share):
    np.save(tmp_path / "a.npy", np.arange(1, 21).repeat(49).reshape(20, 49))
    np.save(tmp_path / "b.npy", np.arange(101, 181).repeat(49).reshape(80, 49))
    named = [f"{tmp_path / name}{weight}" for name, weight in zip(("a.npy", "b.npy"), weights, strict=True)]
    splits = Splits(DataSettings(**data_table(named)["data"]), tokenizer)
    train, validation, test = (np.array(all_ids(part)) for part in (splits.train, splits.validation, splits.test))
    assert (train[train > 0] < 100).mean() == pytest.approx(share, abs=0.01)
    assert set(train) == {0, *range(1, 17), *range(101, 165)}
    assert set(train) & {*validation, *test} == {0} and 0 < (test[test > 0] < 100).mean() < 1


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("LONGCTX_CACHE", str(tmp_path))
    asked, rows = [], {name: [{"text": f"{name} ship"}] for name in ("train_sft", "validation", "test_sft", "extra")}
    monkeypatch.setattr("datasets.load_dataset", lambda path, **options: asked.append((path, options)) or rows)
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, revision: SimpleNamespace(sha=f"{revision}!"))
    return asked


def test_a_hub_data_set_is_pinned_to_a_commit_and_then_needs_no_network(hub, monkeypatch, tokenizer):
    assert all_ids(read("pg19", tokenizer, revision="v1")) == expected_ids(tokenizer, ["test_sft ship"])
    assert hub[-1] == ("emozilla/pg19", {"streaming": True, "revision": "v1!"})
    assert all_ids(read("some/set", tokenizer, subset="en", split="extra")) == expected_ids(tokenizer, ["extra ship"])
    assert hub[-1][1]["name"] == "en"
    monkeypatch.setattr("datasets.load_dataset", None)
    assert all_ids(read("pg19", tokenizer, revision="v1")) == expected_ids(tokenizer, ["test_sft ship"])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("Dataset scripts are no longer supported"), "deepmind/pg19 is a script data set"),
        (ConnectionError("Couldn't reach it"), "the hub did not serve it: Couldn't reach it"),
    ],
)
def test_a_hub_failure_is_named(monkeypatch, error, message):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr("datasets.load_dataset", refuse)
    with pytest.raises(LongctxError, match=message):
        open_sources(DataSettings(source="deepmind/pg19"))


def test_the_data_command_shows_files_tokens_and_lengths(cli, tmp_path, tiny_base, tokenizer):
    folder(tmp_path, ["train/a.txt", "train/b.txt", "test/c.txt", "dev/d.txt", "e.pdf"])
    (tmp_path / "train/b.txt").write_text(prose(9, 900))
    found = cli("data", tmp_path, "--model", tiny_base, "--target", 1024, "--json").json
    assert found["splits"]["train"] == {
        "tokens": len(expected_ids(tokenizer, [prose(0, 50), prose(9, 900)])),
        "documents": 2,
    }
    assert [each["above"] for each in found["lengths"] if each["documents"]] == [64, 1024]
    shown = cli("data", tmp_path, "--model", tiny_base, "--set=data.train_tokens=200").out
    assert "stops at data.train_tokens" in shown
    assert "train: train/a.txt, train/b.txt" in shown and "left out (not a format that is read): e.pdf" in shown


def test_a_run_lists_and_records_its_sources(cli, recipe, books, tmp_path):
    other = folder(tmp_path / "code", [f"{index}.py" for index in range(20)])
    sources = ["--data", f"{books}:3", "--data", other]
    done = cli("run", "--recipe", recipe, *sources, "--run-dir", tmp_path / "run", "--until", "pretrain")
    assert done.code == 0 and "test: test/0.txt, test/1.txt, test/2.txt" in done.err and "and 14 more" in done.err
    record = json.loads((tmp_path / "run/run.json").read_text())["text"]
    assert [each["weight"] for each in record] == [3, 1] and len(record[1]["files"]["train"]) == 20


def test_a_run_from_before_these_rules_keeps_the_splits_that_it_began_with(cli, recipe, tmp_path, interrupt):
    (tmp_path / "text").mkdir()
    for index, name in enumerate(("train", "valid", "test")):
        (tmp_path / f"text/wiki.{name}.txt").write_text(prose(index, 2000))
    run, command = tmp_path / "run", ["run", "--run-dir", tmp_path / "run", "--until", "pretrain"]
    interrupt("pretrain", "train", 2)
    assert cli(*command, "--recipe", recipe, "--data", tmp_path / "text", "--set=data.rules=1").code == 130
    for path, key in ((run / "run.json", "overrides"), (run / "pretrain/settings.json", "settings")):
        record = json.loads(path.read_text())
        del record[key]["data"]["rules"]
        path.write_text(json.dumps(record))
    resumed = cli(*command)
    assert (
        resumed.code == 0 and "Resuming from" in resumed.err and "train: wiki.test.txt, wiki.train.txt" in resumed.err
    )
