"""The gain from a far passage. The gate fails a model that ignores it, and one whose gain is false."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support import checkpoint_of, prose, stock

import longctx
from longctx.config.sections.data import DataSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.splits import Splits
from longctx.evals import context
from longctx.evals.model import EvalContext, EvalModel
from longctx.examples.passages import copied_share, draw_pairs
from longctx.store.result_cache import ResultCache

WINDOW, TARGET = 512, 2048


@dataclass
class Reader:
    """In a decoder's place: a sequel costs `loss`, less `gain` if its passage is visible within `reach`."""

    texts: list
    reach: int = TARGET
    gain: float = 0.3
    loss: float = 3.0

    def losses(self, document, branches, total, report):
        return [torch.tensor([self._loss(document.clone(), branch, total)]) for branch in branches]

    def _loss(self, document, branch, total):
        assert len(document) + len(branch.ids) <= total
        for low, high in branch.masked:
            document[low:high] = 0
        sequel, seen = spelled(branch.ids[1:]), spelled(document[-self.reach :])
        passages = [text[: text.index(sequel)][-WINDOW // 8 :] for text in self.texts if sequel in text]
        return self.loss - self.gain * any(passage in seen for passage in passages)


def spelled(ids):
    return "".join(map(chr, ids.tolist()))


@pytest.fixture
def ctx(tmp_path, tokenizer, books):
    base = longctx.Checkpoint.open(checkpoint_of(tmp_path / "base", stock(max_position_embeddings=WINDOW), tokenizer))
    text = Splits(DataSettings(source=str(books)), tokenizer).test
    return EvalContext(EvalModel("base", base, RuntimeSettings()), text, 0, ResultCache())


@pytest.fixture
def measured(monkeypatch, ctx, tokenizer):
    """The gate's result for a reader with these flaws, beside a base that has none."""
    texts = [spelled(each.ids(np.arange(len(each)))) for each in (ctx.text, context.builtin.code(tokenizer, "test"))]
    longer = ctx.base.under_yarn(TARGET)

    def measure(model=longer, passages=16, **flaws):
        monkeypatch.setattr(EvalModel, "decoder", lambda self: Reader(texts, **(flaws if self is longer else {})))
        return context.measure(model, ctx, GateSettings(context={"passages": passages}), TARGET)

    return measure


def test_a_model_that_reads_far_text_as_near_text_keeps_the_whole_gain(measured):
    result = measured()
    assert not result.failures and [row["kind"] for row in result.results] == ["code", "text"]
    for row in result.results:
        assert row["share"] == pytest.approx(1, abs=0.07) and row["base_gain"] == pytest.approx(0.3, abs=0.02)
        assert row["interval"][0] <= row["share"] <= row["interval"][1] and None not in row["by_depth"]


@pytest.mark.parametrize("flaw", [{"reach": WINDOW}, {"gain": 0.06}], ids=str)
def test_a_model_that_sees_only_its_old_window_or_hardly_uses_the_rest_fails(measured, flaw):
    assert [failure.split(" gives")[0] for failure in measured(**flaw).failures] == ["far code", "far text"]


def test_a_large_gain_fails_where_the_model_is_poor_without_the_passage(measured):
    result = measured(loss=3.5, gain=0.6)
    assert result.results[0]["share"] > 1.8 and len(result.failures) == 2
    assert all("without its passage" in failure for failure in result.failures)


def test_depths_show_how_far_back_a_model_reads(measured):
    assert measured(reach=TARGET * 5 // 8).results[0]["by_depth"][::3] == [0, pytest.approx(1)]


def test_the_cropped_base_gains_nothing(measured, ctx):
    assert [row["share"] for row in measured(replace(ctx.base, crops=True)).results] == [0, 0]


def test_too_little_text_gives_fewer_passages_and_a_note(measured):
    result = measured(passages=100)
    assert result.results[1]["passages"] < 100 and "gives only" in result.notes[0]


def test_filler_that_repeats_is_named_in_a_note(measured, ctx):
    (note,) = measured(passages=2).notes  # the code is long enough
    assert note.startswith(ctx.text.name) and "repeat at 2,048" in note


def test_a_sequel_that_copies_its_passage_is_left_out(tmp_path, tokenizer):
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "copies.txt").write_text(prose(0, 12) * 60)
    (tmp_path / "test" / "story.txt").write_text(prose(1, 700))
    text = Splits(DataSettings(source=str(tmp_path)), tokenizer).test
    pairs, copies = draw_pairs(text, 64, 32, 99, np.random.default_rng(0))
    assert len({pair.document for pair in pairs}) == 1 and len(pairs) > 5 and copies > 5
    assert copied_share(np.arange(40), np.r_[10:20, 100:130]) == 0.25


def test_eval_context_gives_the_gates_own_figures(cli, distilled):
    found = cli("eval", "context", "--ckpt", distilled, "--trials", 2, "--set=runtime.precision=fastest", "--json").json
    assert found["results"] == longctx.run_status(distilled)[-1].verdict.measurements[0]["results"]
