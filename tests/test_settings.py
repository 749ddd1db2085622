"""The effect of each setting that no other test turns."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import TEMPLATE, prose
from test_data import as_jsonl, mixture
from test_search import PROBLEM, recording

import longctx
from longctx.config.schema import Recipe
from longctx.config.sections.data import DataSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.windows import WindowSettings
from longctx.config.stage import PRETRAIN, Stage, stages_of
from longctx.config.suites import load_suite
from longctx.data.splits import Splits
from longctx.examples.needles import Prompter
from longctx.examples.windows import cut_window
from longctx.phases import gating
from longctx.phases.context import StageContext
from longctx.search.fitness import SearchWindows
from longctx.search.run import evolve
from longctx.stages import finetune

SKIPS = {"window": "weighted", "skip_tokens": 128}


@pytest.fixture
def splits(books, tokenizer):
    return Splits(DataSettings(source=str(books)), tokenizer)


def test_the_validation_share_and_the_token_budget(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text(as_jsonl([prose(0, 20)] * 40))
    size = len(tokenizer.encode(prose(0, 20))) + 1
    splits = Splits(DataSettings(source=str(tmp_path), validation_share=0.25, train_tokens=20 * size), tokenizer)
    assert [len(part) // size for part in (splits.train, splits.validation, splits.test)] == [10, 5, 5]


def test_the_shares_of_spans_and_needles(splits, tokenizer):
    def rows(**settings):
        return mixture(splits.train, tokenizer, 10_000, 128, batch_rows=200, **SKIPS, **settings)[0]

    for share in (0, 0.3, 1):
        whole = [int(row.positions.max()) == 9999 for row in rows(full_span_share=share)]
        long = [bool(row.answer.any()) for row in rows(needle_share=share)]
        short = [bool(row.answer.any()) for row in rows(short_share=1, short_needle_share=share, needle_share=0.5)]
        assert [np.mean(each) for each in (whole, long, short)] == pytest.approx([share] * 3, abs=0.08)


def test_a_step_draws_one_of_the_lengths_and_the_seed_orders_the_text(splits, tokenizer):
    steps = mixture(splits.train, tokenizer, lengths=[10, 40], batch_rows=2, validation_rows=3)
    assert {tuple(row.length for row in steps[step]) for step in range(12)} == {(10,) * 8, (40,) * 2}
    assert len(steps.validation(splits.validation)[0]) == 3
    reseeded = replace(steps, seed=1)
    assert not torch.equal(steps[0][0].ids[:, :10], reseeded[0][0].ids[:, :10])


def test_the_tail_layout_keeps_the_recent_half_whole(splits):
    shape = WindowSettings(**SKIPS, skip_layout="tail", skip_chunks=8)
    row = cut_window(splits.train, 0, 2000, np.random.default_rng(0), shape)
    assert row.positions[0, 64:].tolist() == list(range(1936, 2000)) and (row.positions.diff() > 1).sum() == 8
    assert row.weights[0].tolist() == [0] * 96 + [1] * 32


def search_windows(splits, **settings):
    prompter = Prompter(splits.tokenizer, load_suite("passkey"))
    return SearchWindows(splits.validation, splits.test, prompter, SearchSettings(**settings), 400, 0)


@pytest.mark.parametrize(("fitness", "text", "answer"), [("perplexity", 1, 0), ("needle", 0, 1), ("both", 1, 0.5)])
def test_fitness_weighs_the_text_and_the_answer(splits, fitness, text, answer):
    batch = search_windows(splits, fitness=fitness, needle_weight=0.5, rows=3, positions=10).batch("fit", 0)
    assert [batch.weights[~batch.answer].sum(), batch.weights[batch.answer].sum()] == pytest.approx([text, answer])
    assert len(batch.ids) == 3 and batch.weights[~batch.answer].count_nonzero() <= 30


@pytest.mark.parametrize(("confirm", "length"), [(True, 400), (False, 128)])
def test_confirming_uses_true_length_on_text_that_was_not_fitted(splits, confirm, length):
    windows = search_windows(splits, **SKIPS, confirm=confirm, confirm_positions=7)
    batch = windows.batch("select", 0)
    assert batch.length == length and 4 <= batch.weights.count_nonzero() <= 7
    assert windows.corpora["fit"].offsets[-1] <= windows.corpora["select"].offsets[0]


def test_the_sizes_of_a_search():
    def jobs(**settings):
        list(evolve(recording(found := []), PROBLEM, SearchSettings(generations=1, **settings)))
        return found

    assert sum(job.gradient for job in jobs(elites=2, gradient_steps=3)) == 6
    assert len(jobs(strategy="genetic", population=7, mutations=2, crossovers=3, windows=2)) == 24
    for step_size in (0.01, 0.1):
        first, second = (job.factors for job in jobs(step_size=step_size, gradient_steps=2) if job.gradient)
        assert np.abs(np.log(second.factors) - np.log(first.factors)).max() == pytest.approx(step_size, rel=0.15)
    rare, common = (
        np.mean([job.factors.start_tokens > 0 for job in jobs(strategy="genetic", mutation_rate=rate)])
        for rate in (0.1, 1)
    )
    assert rare < 0.6 < common


def test_a_gates_lengths_haystack_and_chat(splits, tmp_path):
    splits.tokenizer = copy.deepcopy(splits.tokenizer)
    splits.tokenizer.chat_template = TEMPLATE
    stage = StageContext(PRETRAIN, tmp_path, Recipe(), splits)
    for settings, words in (({}, "river"), ({"haystack": "text"}, "harbour"), ({"chat": True}, "<user>")):
        evaluator, trials = gating.suite_trials(stage, GateSettings(lengths=[300, 999], **settings), 500)
        text = splits.tokenizer.decode(evaluator.prompt(trials[-1])[0])
        assert words in text and ("river" in text) != ("harbour" in text)
        assert [trial.length for trial in trials if not trial.control] == [300] * 20 + [500] * 20


def test_the_stages_of_a_ladder():
    recipe = longctx.load_recipe("adopt", ["extend.targets=[4x,1k]", "recover.enabled=false", "finetune.data=chats"])
    assert [stage.name for stage in stages_of(recipe, 512)] == ["pretrain", "extend-1000", "extend-2048", "finetune"]


def test_chat_data_is_read_from_its_column_and_only_answers_are_scored(splits, tmp_path):
    turns = '{"turns": [{"role": "user", "content": "the ship"}, {"role": "assistant", "content": "sea"}]}\n'
    (tmp_path / "chat.jsonl").write_text(turns * 30)
    (tmp_path / "template").write_text(TEMPLATE)
    chat = {"data": f"{tmp_path}/chat.jsonl", "column": "turns", "chat_template": f"{tmp_path}/template"}
    recipe = Recipe(finetune=chat | {"train": {"needle_share": 0.5, "batch_rows": 2}})
    long, *short = finetune._mixture(StageContext(Stage("finetune"), tmp_path, recipe, splits), 128, 200)[0][0]
    assert torch.equal(long.weights > 0, long.answer)
    assert {splits.tokenizer.decode(row.ids[row.weights > 0]) for row in short} == {"sea<|endoftext|>"}
