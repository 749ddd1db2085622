import csv
import gzip
import io
import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import prose

from longctx import LongctxError
from longctx.config.sections.data import DataSettings
from longctx.config.sections.train import TrainSettings
from longctx.config.sections.windows import WindowSettings
from longctx.config.suites import load_suite
from longctx.data import readers
from longctx.data import tokenizer as tokenizing
from longctx.data.splits import Splits
from longctx.examples.mixture import Mixture
from longctx.examples.needles import Prompter
from longctx.examples.windows import cut_window, window_starts

TEXTS = [prose(1, 40) + '\n"quoted", too', "NA", "007", prose(2, 60)]


def read(path, tokenizer, **settings):
    (corpus,) = Splits(DataSettings(source=str(path), **settings), tokenizer).for_evaluation()
    return corpus


def all_ids(corpus):
    return corpus.ids(np.arange(len(corpus))).tolist()


def expected_ids(tokenizer, texts):
    return [token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_token_id)]


def as_jsonl(texts):
    return "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(texts))


def as_csv(texts, delimiter=",", header="text"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([("id", header), *enumerate(texts)])
    return out.getvalue()


CONTAINERS = {
    "a.jsonl": lambda texts: as_jsonl(texts).replace("\n", "\n\n", 1),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False),
    "a [1].csv": as_csv,
    "semicolons.csv": lambda texts: as_csv(texts, ";", " Text"),
    "a.tsv": lambda texts: as_csv(texts, "\t"),
}
SAVED_AS = {
    "plain": ("", {}, str.encode),
    "windows": ("", {}, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
    "gzip": (".gz", {}, lambda text: gzip.compress(text.encode())),
    "zstd": (".zst", {}, lambda text: pa.compress(text.encode(), "zstd", asbytes=True)),
    "latin-1": ("", {"encoding": "latin-1"}, lambda text: text.encode("latin-1")),
    "utf-16": ("", {"encoding": "utf-16"}, lambda text: text.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", [*CONTAINERS, "a.txt"])
def test_the_same_text_gives_the_same_tokens(tmp_path, tokenizer, name, way):
    suffix, settings, encode = SAVED_AS[way]
    texts = TEXTS if name in CONTAINERS else TEXTS[:1]
    (tmp_path / (name + suffix)).write_bytes(encode(CONTAINERS.get(name, "".join)(texts)))
    assert all_ids(read(tmp_path, tokenizer, **settings)) == expected_ids(tokenizer, texts)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columnar_files_and_blank_rows(tmp_path, tokenizer, name, capsys):
    table = pa.table({"body": [TEXTS[0].replace("\n", "\r\n"), "", None, " \n", *TEXTS[1:]]})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name)
    else:
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    assert all_ids(read(tmp_path / name, tokenizer, column="body")) == expected_ids(tokenizer, TEXTS)
    assert f"{name}: 3 empty." in capsys.readouterr().err


def test_rows_that_are_left_out_are_reported_every_time_by_cause(tmp_path, tokenizer, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "the sea"}\n{"body": "ship"}\n{"body": "sea"}\n{"text": ""}')
    for _ in range(2):
        read(tmp_path, tokenizer)
        assert "2 without the column 'text'; 1 empty." in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".txt", ".jsonl.gz", ".parquet"])
def test_a_files_name_need_not_be_utf_8(tmp_path, tokenizer, suffix):
    pq.write_table(pa.table({"text": TEXTS[:1]}), table := io.BytesIO())
    contents = {".txt": TEXTS[0].encode(), ".jsonl.gz": gzip.compress(as_jsonl(TEXTS[:1]).encode())}
    (path := tmp_path / (os.fsdecode(b"caf\xe9") + suffix)).write_bytes(contents.get(suffix, table.getvalue()))
    assert all_ids(read(path, tokenizer)) == expected_ids(tokenizer, TEXTS[:1])


def test_a_nested_key_is_offered_and_read_by_its_dotted_name(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "page": {"body": "the sea"}}\n' * 2)
    with pytest.raises(LongctxError, match=r"It has: id, page\.body\. Set data\.column"):
        read(tmp_path, tokenizer)
    assert all_ids(read(tmp_path, tokenizer, column="page.body")) == expected_ids(tokenizer, ["the sea"] * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize(("name", "advice"), [("a.docx", r"a \.docx file.*as \.txt"), ("a.bin", "Save it as UTF-8")])
def test_a_binary_file_gets_advice_that_ends(tmp_path, tokenizer, name, advice, encoding):
    (tmp_path / name).write_bytes(b"PK\x03\x04\x00\x00\xe9")
    with pytest.raises(LongctxError, match=advice) as refusal:
        read(tmp_path / name, tokenizer, encoding=encoding)
    assert ("data.encoding=" in str(refusal.value)) == ((name, encoding) == ("a.bin", "utf-8"))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"the ship\n2\tsailed\n3\tover"\n', ['"the ship', "sailed", 'over"']),
        ("a.tsv", 'id\ttext\n1\t"the ""ship"" said"\n', ['the "ship" said']),
        ("a.csv", 'id, text\n1, "the, ship"\n2, sea\n', ["the, ship", "sea"]),
        ("a.jl", '{"text": "the\\nsea"}', ["the\nsea"]),
        ("a.jsonl", '{"text": "the", "s": NaN}\n{"text": NaN}\n{"text": "sea", "s": "x"}', ["the", "sea"]),
        ("a.jsonl", '{"id": 1}\n{"text": "the"}\n{"more": [1], "text": "sea"}', ["the", "sea"]),
        ("a.json", '{\n "text": "the"\n}\n{\n "text": "sea"\n}\n', ["the", "sea"]),
        ("a.json", '[{"role": "mate", "text": "the"}, {"role": "cook", "text": "sea"}]', ["the", "sea"]),
        ("a.json", '["the", "sea"]', ["the", "sea"]),
        ("a.json", '{"tags": ["x"], "data": [{"text": "the"}, {"text": "sea"}]}', ["the", "sea"]),
        ("a.csv", "Report,,\n,,\nid,date,text\n1,,the\n2,,sea\n", ["the", "sea"]),
        ("a.csv", "sep=;\nid;text\n1;the, ship\n", ["the, ship"]),
        ("a.csv", "```csv\ntext,id\nthe sea,1\n```\n", ["the sea"]),
    ],
)
def test_only_the_text_column_matters_and_a_tsv_has_no_quoting(tmp_path, tokenizer, name, content, texts):
    (tmp_path / name).write_text(content)
    assert all_ids(read(tmp_path, tokenizer)) == expected_ids(tokenizer, texts)


def test_a_setting_is_advised_only_where_it_would_harm_no_other_file(tmp_path, tokenizer):
    (tmp_path / "b.txt").write_bytes("café".encode("latin-1"))
    with pytest.raises(LongctxError, match=r"data\.encoding=latin-1"):
        read(tmp_path, tokenizer)
    (tmp_path / "a.txt").write_text("naïve")
    with pytest.raises(LongctxError, match=r"b\.txt is not utf-8 text.*save this one as utf-8") as refusal:
        read(tmp_path, tokenizer)
    assert "data.encoding" not in str(refusal.value)
    (tmp_path / "a.jsonl").write_text('{"rows": 5}')
    with pytest.raises(LongctxError, match=r"It has: rows\. None of them holds text\.$"):
        read(tmp_path, tokenizer)


def test_a_long_document_is_tokenized_in_pieces_without_a_trace(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARACTERS", 50)
    (tmp_path / "a.txt").write_text(prose(0, 500))
    assert all_ids(read(tmp_path, tokenizer)) == expected_ids(tokenizer, [prose(0, 500)])


def test_text_that_spells_a_special_token_stays_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("the <|endoftext|> ship")
    assert all_ids(read(tmp_path, tokenizer)).count(tokenizer.eos_token_id) == 1


def test_token_ids_with_a_loss_mask(tmp_path, tokenizer):
    np.save(tmp_path / "a.npy", np.arange(1, 13).reshape(2, 6))
    np.save(tmp_path / "a.mask.npy", np.arange(12).reshape(2, 6) % 2)
    row = cut_window(read(tmp_path, tokenizer), 0, 8)
    assert row.ids.tolist() == [[1, 2, 3, 4, 5, 6, 0, 7]]
    assert row.weights.tolist() == [[0, 1, 0, 1, 0, 1, 0, 0]]
    np.save(tmp_path / "b.npy", np.array([3, 9999]))
    with pytest.raises(LongctxError, match=r"b\.npy: id 9999 at index 1 is outside"):
        read(tmp_path, tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café au lait".encode("latin-1"), r"a\.txt is not utf-8"),
        ("a.jsonl", '{"text": "café"}'.encode("latin-1"), r"a\.jsonl is not utf-8"),
        ("a.csv", "text\ncafé".encode("latin-1"), r"a\.csv is not utf-8"),
        ("a.txt", "ship".encode("utf-16-le"), "utf-16"),
        ("a.jsonl", b'{"id": 1, "body": "x"}', "no column 'text'. It has: id, body"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}\n{"text": "c', "line 3 is not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3 is not valid JSON"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3 is not valid CSV"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2 is not valid CSV"),
        ("a.jsonl", b'{"text": 5}', "holds int"),
        ("a.jsonl", b'{"text": ["a", "b"]}', "has a list of str"),
        ("a.json", b'[{"text": "a"},]', r"a comma stands before the closing \]"),
        ("a.json", b'// mine\n[{"text": "a"}]', "line 1 is not valid JSON.* at '// mine'"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "each list of rows a file of its own"),
        ("a.csv", b"kind;body\ntext;a\ntext;b\n", "no column 'text'. It has: kind, body"),
        ("a.txt.gz", gzip.compress(b"the ship " * 99, mtime=0)[:-9], "Cannot read"),
        ("a.txt.zst", pa.compress(prose(0, 99).encode(), "zstd", asbytes=True)[:-9], "Cannot read"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.npy", b"not numpy", "not a readable"),
        ("a.txt", b" \n", "Too little text"),
        ("a.jsonl", rb'{"text": "the \ud83d"}', "row 1 holds half of a surrogate pair"),
        ("a.pdf", b"x", "holds no data files"),
    ],
)
def test_a_bad_file_is_named(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LongctxError, match=message):
        read(tmp_path, tokenizer)


def test_an_oversized_document_is_refused_before_it_is_read(tmp_path, tokenizer):
    with (tmp_path / "a.txt").open("wb") as handle:
        handle.truncate(readers.MAX_DOCUMENT_CHARACTERS + 1)
    with pytest.raises(LongctxError, match="over the limit"):
        read(tmp_path, tokenizer)


def test_the_corpus_is_cached_until_the_text_changes_or_the_cache_is_damaged(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(TEXTS[0])
    first = read(tmp_path, tokenizer)
    ids, written = all_ids(first), (first.folder / "tokens.bin").stat().st_mtime_ns
    assert (read(tmp_path, tokenizer).folder / "tokens.bin").stat().st_mtime_ns == written
    assert all_ids(pickle.loads(pickle.dumps(first))) == ids
    (first.folder / "tokens.bin").write_bytes(b"1234")
    assert all_ids(read(tmp_path, tokenizer)) == ids
    assert all_ids(read(tmp_path, tokenizer, eval_tokens=9)) == ids[:9]
    (tmp_path / "a.txt").write_text(TEXTS[3])
    assert read(tmp_path, tokenizer).fingerprint != first.fingerprint


def test_perplexity_windows_start_with_each_document_and_never_repeat(tmp_path, tokenizer):
    for index, size in enumerate([24, 3, 3, 3, 21, 2]):
        np.save(tmp_path / f"{index}.npy", np.ones(size, int))
    corpus = read(tmp_path, tokenizer)  # with their EOS, the documents start at 0, 25, 29, 33, 37 and 59
    assert [start for _, start in window_starts([corpus], 10)] == [0, 25, 37, 10, 47]
    assert [start for _, start in window_starts([corpus], 20, stride=2)] == [0, 25, 2, 4]


@pytest.fixture
def counting(tmp_path, tokenizer):
    """Each token is its own place, plus one."""
    np.save(tmp_path / "a.npy", np.arange(1, 300))
    return read(tmp_path, tokenizer)


@pytest.mark.parametrize("span", [200, 100_000])
def test_a_skip_window_spans_the_target_with_text_that_does_not_repeat(counting, span):
    row = cut_window(counting, 0, span, np.random.default_rng(1), WindowSettings(window="weighted", skip_tokens=64))
    assert row.length == 64 and row.positions[0, [0, -1]].tolist() == [0, span - 1]
    assert (row.positions.diff() > 1).sum() == 3 and len(row.ids.unique()) == 64
    assert row.stands_in[0].tolist() == [False] * 4 + [True] * 60
    if span == 200:
        assert torch.equal(row.ids, row.positions + 1)


@pytest.mark.parametrize("seed", range(10))
def test_a_planted_needle_is_whole_and_stands_only_for_itself(counting, tokenizer, seed):
    rng, shape = np.random.default_rng(seed), WindowSettings(window="weighted", skip_tokens=128)
    task = Prompter(tokenizer, load_suite("passkey")).task(rng, for_gate=False)
    row = cut_window(counting, 0, 5000, rng, shape, task, answer_weight=10)
    at = np.flatnonzero(
        (np.lib.stride_tricks.sliding_window_view(row.ids[0], len(task.needles[0])) == task.needles[0]).all(1)
    )
    needle = slice(at[0], at[0] + len(task.needles[0]))
    assert row.positions[0, needle].diff().eq(1).all() and not row.stands_in[0, needle].any()
    assert tokenizer.decode(row.ids[row.answer]) == f" {task.expected[0]}." and row.weights[row.answer].eq(10).all()
    assert row.positions[0, -1] == 4999


def mixture(corpus, tokenizer, target=None, base=20, **settings):
    return Mixture(corpus, Prompter(tokenizer, load_suite("passkey")), TrainSettings(**settings), 0, base, target)


def test_an_epoch_sees_each_window_once_in_an_order_fixed_by_the_step(counting, tokenizer):
    steps = mixture(counting, tokenizer, epochs=2, batch_rows=5)
    starts = [int(row.ids[0, 0]) for step in range(len(steps)) for row in steps[step]]
    assert len(steps) == 6 and starts[:15] != starts[15:]
    assert sorted(starts[:15]) == sorted(starts[15:]) == list(range(1, 300, 20))
    assert [int(row.ids[0, 0]) for row in mixture(counting, tokenizer, epochs=2, batch_rows=5)[4]] == starts[20:25]
    assert len(mixture(counting, tokenizer, tokens="1k", batch_rows=5)) == 10


def test_windows_overlap_by_tokens(counting, tokenizer):
    rows = mixture(counting, tokenizer, overlap=6, batch_rows=21)[0]
    assert sorted(int(row.ids[0, 0]) for row in rows) == list(range(1, 282, 14))
    with pytest.raises(LongctxError, match="must be shorter than the window"):
        mixture(counting, tokenizer, overlap=20)[0]


def test_short_windows_and_repeats_take_their_shares(counting, tokenizer):
    rows = mixture(counting, tokenizer, target=40, short_share=0.25, batch_rows=8)[0]
    assert sorted(row.length for row in rows) == [20] * 4 + [40] * 6
    for row in (
        mixture(counting, tokenizer, repeat_steps=1, batch_rows=8)[0]
        + mixture(counting, tokenizer, repeat_share=1, base=48)[0]
    ):
        period = int(row.weights[0].argmax()) - 1
        assert 4 <= period <= 16 and torch.equal(row.ids[0, period:], row.ids[0, :-period])


def test_isolation_numbers_the_documents_and_does_not_score_across_them(tmp_path, tokenizer):
    np.save(tmp_path / "a.npy", np.ones((3, 2), int))
    row = cut_window(read(tmp_path, tokenizer), 1, 6, isolate=True)
    assert row.documents.tolist() == [[0, 0, 1, 1, 1, 2]] and row.weights.tolist() == [[0, 1, 0, 1, 1, 0]]
