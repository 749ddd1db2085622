"""The `distil` recipe, on a tiny random base. It recalls nothing, so these runs' gates ask for nothing."""

import copy
import itertools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from longctx.data.lessons import Exercise
from longctx.data.stretch import stretched
from longctx.model.mixers import projections
from longctx.model.sample import continue_all
from longctx.train.recording import View
from support import (
    LAYERWISE,
    TEMPLATE,
    gradients,
    ours,
    outcome,
    ramp,
    rows,
    stock,
    stock_scaled,
    tokens,
    two_processes,
)
from torch.testing import assert_close

import longctx
from longctx.batch import SHARED, Batch
from longctx.config import tables
from longctx.config.schema import Recipe
from longctx.config.sections.data import DataSettings
from longctx.config.stage import Stage
from longctx.config.suites import load_suite
from longctx.data import drills, prompts
from longctx.data.splits import Splits
from longctx.evals import reading
from longctx.model.decode import Decoder
from longctx.phases import distilling, timing
from longctx.phases.context import StageContext
from longctx.runner import budget
from longctx.runtime import devices
from longctx.train.loop import optimise

PACE = timing.Pace(
    load=0.01, per_token=1e-5, per_pair=1e-9, head=1e-6, decode=1e-4, sample=1e-3, record=0, practise=90, update=0
)


def workspace(tmp_path, books, tokenizer, **train):
    train = {"objective": "distil", "window": "weighted", "batch_rows": 1, "skip_tokens": 96} | train
    recipe = Recipe(extend={"train": train})
    return StageContext(Stage("extend", 2048), tmp_path, recipe, Splits(DataSettings(source=str(books)), tokenizer))


def objective_of(tmp_path, books, tokenizer, model, factors=None, **train):
    ctx, model = workspace(tmp_path, books, tokenizer, **train), model.requires_grad_(False)
    return distilling.objective_for(ctx, model, factors or model.rotary.factors, distilling.lessons_for(ctx, 256, 1024))


def wide(family="llama", **changes):
    original = {"original_max_position_embeddings": 256} if family == "phi3" else {}
    return stock(family, max_position_embeddings=256, **original, **changes)


def shaken(objective):
    torch.manual_seed(1)
    for index in objective.rescaled:
        mixer = objective.module.each[index]
        mixer.anchor.copy_(mixer.matrices.data.add_(0.05 * torch.randn_like(mixer.anchor)))
    return objective.module


@pytest.mark.parametrize("family", [*LAYERWISE, "olmo2", "cohere", "smollm3"])
@torch.no_grad()
def test_a_replay_of_a_few_queries_gives_the_merged_models_logits(tmp_path, books, tokenizer, family):
    base = wide(family, **({"no_rope_layers": [1, 0], "num_key_value_heads": 1} if family == "smollm3" else {}))
    objective = objective_of(tmp_path, books, tokenizer, ours(base), ramp(base), distil={"drill_from": 0})
    mixers, merged = shaken(objective), copy.deepcopy(base)
    (recording,) = objective.recorded(objective.lessons, range(1), range(0), student=True).texts
    queries, placing = torch.tensor([5, 40, 41, 90]), objective.lessons.text_row(0, True)[1]
    view = View(objective.model, objective.rotaries[True], recording.row, placing, queries)
    others = torch.tensor([at for at in range(90) if at not in queries])
    replayed = objective.model.head(objective.features(view, recording, others, others))
    mixers.merge_into(projections(merged))
    assert_close(
        replayed, stock_scaled(merged, ramp(base), target=1024)(recording.row.ids).logits[0, queries], atol=0.02, rtol=0
    )
    assert not torch.allclose(
        replayed, stock_scaled(base, ramp(base), target=1024)(recording.row.ids).logits[0, queries], atol=0.02
    )
    again = objective_of(tmp_path, books, tokenizer, ours(base)).module
    again.continue_from(projections(base), projections(merged))
    assert_close(again.each[1].matrices, mixers.each[1].matrices, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_transfer_is_zero_for_the_teacher_itself_and_not_under_factors(tmp_path, books, tokenizer, family):
    losses = []
    for factors in (None, ramp(wide(family))):
        objective = objective_of(tmp_path, books, tokenizer, ours(wide(family)), factors)
        (recording,) = objective.recorded(objective.lessons, range(1), range(0), student=False).texts
        losses.append(
            objective.transfer(recording, objective.lessons.exercise(recording.row, "within", np.random.default_rng(0)))
        )
    assert losses[0] == pytest.approx(0, abs=1e-9) and losses[1] > 1e-4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_distilling_brings_the_student_back_to_its_teacher(tmp_path, books, tokenizer, precision):
    base, batch = wide(hidden_size=64, initializer_range=0.08), tokens(90)
    factors, expected = ramp(base, top=1.1, scale=1.3), base(batch.ids).logits.log_softmax(-1)
    train = {"steps": 40, "lr": 0.03, "warmup_steps": 2, "distil": {"drills": 0, "long_weight": 0.1}}
    objective = objective_of(tmp_path, books, tokenizer, ours(base, precision=precision), factors, **train)

    def kl():
        return (
            (expected.exp() * (expected - stock_scaled(base, factors)(batch.ids).logits.log_softmax(-1))).sum().item()
        )

    before = kl()
    optimise(objective, objective.settings, objective.model.settings)
    objective.module.merge_into(projections(base))
    assert kl() < 0.7 * before


def test_drills_train_the_upper_layers_alone_and_lower_their_loss(tmp_path, books, tokenizer):
    objective = objective_of(tmp_path, books, tokenizer, ours(wide()), lr=0.05, distil={"drill_from": 0.5, "drills": 3})
    lessons, rng = objective.lessons, np.random.default_rng(0)
    recording = objective.recorded(lessons, range(0), range(1), student=True).drills[0]
    quiz = lessons.quiz(0, rng)
    exercise, optimizer, losses = lessons.answering(quiz, rng), objective.optimizer(), []
    for _ in range(5):
        drilled = objective.drill(recording, lessons.quiz(0), quiz, exercise, 1)
        losses.append(drilled.loss)
        for matrices, gradient in drilled.gradients:
            matrices.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1
    assert [torch.equal(mixer.matrices, mixer.anchor) for mixer in objective.module.each] == [True, False]


def test_new_facts_keep_a_backdrops_tokens_and_every_answer_is_scored(tmp_path, books, tokenizer):
    lessons, rng = objective_of(tmp_path, books, tokenizer, ours(wide())).lessons, np.random.default_rng(0)
    for number in range(20):
        recorded, fresh = lessons.quiz(number), lessons.quiz(number, rng)
        assert torch.equal(recorded.row.ids[0, recorded.backdrop], fresh.row.ids[0, fresh.backdrop])
        assert not torch.equal(recorded.row.ids, fresh.row.ids)
        exercise, row = lessons.answering(fresh, rng), fresh.row
        assert row.answer[0, exercise.queries + 1].sum() == row.answer.sum()
        assert 256 <= exercise.student.positions.max() + 2 <= 1025
        for branch in row.documents.unique()[1:]:
            seen = (row.documents[0] == SHARED) | (row.documents[0] == branch)
            assert row.positions[0, seen].tolist() == list(range(seen.sum()))


def test_transfer_estimates_the_kl_divergence_of_a_small_change(tmp_path, books, tokenizer):
    base = wide(hidden_size=64, initializer_range=0.08)
    factors = ramp(base, top=1, scale=1.05)
    objective = objective_of(tmp_path, books, tokenizer, ours(base), factors, distil={"drills": 0})
    pool = objective.recorded(objective.lessons, range(8), range(0), student=False)
    objective.calibrate(pool)
    row, placing = objective.lessons.text_row(0, False)
    estimate = objective.transfer(pool.texts[0], Exercise(torch.arange(1, row.length), placing, placing))
    theirs, own = (model(row.ids).logits.log_softmax(-1) for model in (base, stock_scaled(base, factors)))
    assert 0.5 < estimate / (theirs.exp() * (theirs - own)).sum(-1).mean().item() < 2


def test_chat_weight_bears_on_a_chat_models_own_answers_alone(tmp_path, books, tokenizer):
    chatty, losses = copy.deepcopy(tokenizer), {}
    chatty.chat_template = TEMPLATE
    for weight, share in itertools.product((1, 3), (0, 0.5)):
        own = {"drills": 0, "chat_weight": weight, "sample_share": share}
        objective = objective_of(tmp_path, books, tokenizer, ours(wide()), ramp(wide()), distil=own)
        lessons = replace(objective.lessons, tokenizer=chatty, samples=np.arange(5, 69).reshape(2, 32))
        pool = objective.recorded(lessons, range(1), range(0), student=False)
        losses[weight, share] = objective.practise(pool, lessons, 0, 0)[0]
    assert losses[3, 0] == losses[1, 0] > 0 and losses[3, 0.5] == pytest.approx(3 * losses[1, 0.5]) != 0


def test_two_threads_take_the_step_that_one_does(tmp_path, books, tokenizer):
    found, usual = [], torch.get_num_threads()
    for threads in (1, 2, 2):
        torch.set_num_threads(threads)
        objective = objective_of(tmp_path, books, tokenizer, ours(wide()), ramp(wide()))
        objective.practise(objective.recorded(objective.lessons, range(1), range(2), True), objective.lessons, 0, 1)
        found.append(gradients(objective.module))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(usual)
    assert torch.equal(found[1], found[2]) and torch.allclose(found[0], found[1], atol=1e-5)


def test_a_question_sees_its_fact_and_no_other_question(tmp_path, books, tokenizer):
    objective = objective_of(tmp_path, books, tokenizer, ours(wide()))
    for number in range(8):
        row, placing = objective.lessons.drill_row(number, beyond=False)
        assert placing.positions.max() < 256 and torch.equal(row.weights > 0, row.answer)
        view = View(objective.model, objective.model.rotary, row, placing, torch.tensor([row.length - 1]))
        last = row.documents[0, -1]
        assert set(row.documents[0, view.at(0)[2][0].isfinite()].tolist()) == {SHARED, int(last)}
        assert tokenizer.decode(row.ids[row.answer & (row.documents == last)])[:2] in tokenizer.decode(
            row.ids[row.documents == SHARED]
        )


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.integers(30, 200), st.integers(200, 5000), st.integers(0, 99))
def test_a_stretched_row_fills_its_span_and_the_teacher_agrees_inside_its_window(size, span, seed):
    free = (np.arange(size) >= 4) & (np.arange(size) < size - 20)
    student, teacher = stretched(free, span, 256, 0.1, np.random.default_rng(seed))
    assert student.positions[[0, -1]].tolist() == [0, span - 1] and student.positions.diff().min() > 0
    assert student.log_weights.exp().sum() == pytest.approx(span, rel=1e-4)
    theirs, near = teacher.positions[-1] - teacher.positions, span - 1 - student.positions < 256
    assert theirs.max() < 256 and torch.equal(theirs[near], (span - 1 - student.positions)[near])
    assert torch.equal(teacher.log_weights[near], student.log_weights[near])


def phrases(text, size=3):
    words = re.findall(r"\{\w+\}|[a-z]+", text.lower())
    found = {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}
    return {phrase for phrase in found if sum(word[0] != "{" for word in phrase) > 1}


def test_no_gates_wording_or_name_appears_in_training(tmp_path, books, tokenizer):
    suites = [load_suite(name) for name in tables.bundled_names("eval")]
    fields = ("instruction", "filler", "needle", "link", "question", "answer_prefix")
    tested = [reading.FACT, reading.QUESTION, *prompts.HELD_OUT, *(getattr(s, key) for s in suites for key in fields)]
    tested.append("One of the special magic numbers for {name} is: {value}.")  # RULER's
    forms = [*drills.STATEMENTS, *drills.QUESTIONS, *drills.LEAD_INS]
    trained = [form.replace("{attribute}", word) for form in forms for word in drills.ATTRIBUTES]
    trained += [*prompts.REQUESTS, *prompts.OPENINGS]
    assert not set().union(*map(phrases, tested)) & set().union(*map(phrases, trained))
    assert not re.search("pass|serial|magic", " ".join(trained).lower())

    names = {*reading.NAMES, *(name for suite in suites for name in suite.names)}
    wordy = copy.deepcopy(tokenizer)
    wordy.add_tokens([f"Ġ{name}" for name in [*names, "walrus"]])
    words = distilling.lessons_for(workspace(tmp_path, books, wordy), 256, 2048).drills.words
    assert "walrus" in words and not names & set(words)
    recipe = longctx.load_recipe("distil")
    assert not recipe.extend.train.plants_needles and not recipe.recover.train.plants_needles
    assert recipe.extend.search.fitness == "perplexity"


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_texts_written_together_equal_those_written_alone(family):
    model = ours(stock(family)).requires_grad_(False)
    openings = [tokens(length, seed=length).ids[0].numpy() for length in (3, 9, 5)]
    for opening, written in zip(openings, continue_all(model, openings, 20).tolist(), strict=True):
        assert written == [*opening, *Decoder(model)(torch.from_numpy(opening), 20 - len(opening))]


def test_a_reading_scores_its_tail_and_is_reused_by_the_next_prompt():
    model, ids = ours(stock("gemma3_text")), tokens(40).ids[0]
    decoder = Decoder(model)
    assert_close(decoder.read(ids[:34], 6, 50), model(Batch.of(ids[:34])).nll[0, -6:])
    assert decoder(ids, 5, total=50) == Decoder(model)(ids, 5)


def test_a_target_chooses_distil_and_runs_every_stage_and_gate(distilled):
    assert json.loads((distilled / "run.json").read_text())["recipe"] == "distil"
    stages = longctx.run_status(distilled)
    assert [stage.name for stage in stages] == ["pretrain", "extend-1536", "recover"]
    assert [result["name"] for result in stages[-1].verdict.measurements] == ["recall", "far_loss", "drift"]
    assert not longctx.Checkpoint.open(stages[-1].checkpoint).manifest.trained_on_retrieval
    before, after = (outcome(distilled, stage)[0] for stage in ("pretrain", "recover"))
    assert {name.split(".")[-2] for name in before if before[name] != after[name]} == {"q_proj", "k_proj"}
    snapshot = torch.load(next(distilled.glob("recover/state/train-*/pytorch_model.bin")))
    assert {name.split(".")[-1] for name in snapshot} == {"matrices", "anchor", "whitening", "sensitivity"}


def test_distil_resumes_exactly(cli, distil_flags, distilled, tmp_path, interrupt):
    for stop in (("extend-1536", "train", 5), ("recover", "train", 1), ("recover", "gate", 1)):
        interrupt(*stop)
        assert cli("run", *distil_flags, "--run-dir", tmp_path / "run").code == 130
    assert cli("run", "--run-dir", tmp_path / "run").code == 0
    assert outcome(tmp_path / "run") == outcome(distilled)
    assert (
        longctx.run_status(tmp_path / "run")[-1].verdict.measurements
        == longctx.run_status(distilled)[-1].verdict.measurements
    )


def test_a_model_alone_keeps_adopt_and_points_to_distil(cli, tiny_base, books, tmp_path):
    done = cli("run", "--model", tiny_base, "--data", books, "--run-dir", tmp_path / "run", "--until", "nothing")
    assert "Using the adopt recipe" in done.err and "distil" in done.err


def test_a_chat_model_learns_from_its_own_answers_and_is_gated_on_others(
    cli, distil_flags, tiny_base, tokenizer, tmp_path
):
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    chatty.save_pretrained(base := shutil.copytree(tiny_base, tmp_path / "chat"))
    failed = cli("run", *distil_flags, "--model", base, "--run-dir", tmp_path / "run", "--json")
    assert failed.code == 3 and "KL from the base on its own answers" in failed.err
    assert failed.json["stages"][-1]["measurements"][-1]["results"][-1]["prompts"] == len(prompts.HELD_OUT)
    samples = next(iter(json.loads((tmp_path / "run" / "memo.json").read_text())["entries"].values()))
    assert all(chatty.decode(row).startswith("<user>") for row in samples)


def budgeted(flags):
    return [flag for flag in flags if ".steps=" not in str(flag)]


def test_a_budget_is_planned_once_and_a_failed_gate_can_be_given_more_steps(
    cli, distil_flags, tmp_path, monkeypatch, interrupt
):
    monkeypatch.setattr(budget, "measure_pace", lambda *_: PACE)
    run = tmp_path / "run"
    interrupt("extend-1536", "train", 2)
    started = cli("run", *budgeted(distil_flags), "--minutes", 15, "--run-dir", run)
    assert "The plan for 15 minutes" in started.err and "extend-1536: 4 steps" in started.err
    monkeypatch.setattr(budget, "measure_pace", None)
    assert cli("run", "--run-dir", run).code == 0
    assert [len(rows(run, stage)) for stage in ("extend-1536", "recover")] == [4, 3]
    assert cli("run", "--run-dir", run, "--set", "recover.train.steps=2").code == 0
    assert [len(rows(run, stage)) for stage in ("extend-1536", "recover")] == [4, 2]


def test_a_budget_that_cannot_cover_the_gates_is_refused_at_the_start(cli, distil_flags, tmp_path):
    done = cli("run", *budgeted(distil_flags), "--minutes", 0.001, "--run-dir", tmp_path / "run")
    assert done.code == 2 and "cannot cover this run" in done.err and "gates alone" in done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe adopt --minutes 5", "only the distil recipe"),
        ("--minutes 0", "minutes"),
        ("--set extend.train.needle_share=0.5", "never reads it"),
        ("--set extend.train.window=full", "needs skips"),
        ("--set extend.search.strategy=genetic", "needs the memetic strategy"),
    ],
)
def test_what_distil_cannot_do_is_refused(cli, tiny_base, books, tmp_path, flags, message):
    start = ["--model", tiny_base, "--target", "3x", "--data", books, "--run-dir", tmp_path / "run"]
    done = cli("run", *start, *flags.split())
    assert done.code == 2 and message in done.err


def test_the_precision_that_was_timed_is_recorded_and_kept(cli, distil_flags, tmp_path, monkeypatch, interrupt):
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "bf16")
    interrupt("extend-1536", "train", 1)
    assert "bf16" in cli("run", *distil_flags, "--run-dir", tmp_path / "run").err
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "fp32")
    resumed = cli("run", "--run-dir", tmp_path / "run")
    assert resumed.code == 0 and "; bf16;" in resumed.err
    assert cli("export", "--ckpt", tmp_path / "run", "--out", tmp_path / "hf").code == 0


def test_two_processes_distil_as_one_does(cli, distil_flags, tmp_path):
    command = ["run", *distil_flags, "--set=extend.train.batch_rows=2", "--set=recover.train.batch_rows=2", "--run-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    done = two_processes(tmp_path, "never", *command, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    for key in ("transfer_loss", "drill_loss"):
        one, two = ([row[key] for row in rows(tmp_path / name, "extend-1536")] for name in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
