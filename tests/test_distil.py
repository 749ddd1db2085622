"""The `distil` method, on a tiny random base."""

import copy
import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LAYERWISE, TEMPLATE, gradients, ours, ramp, stock, stock_scaled, tokens
from torch.testing import assert_close

import longctx
from longctx.batch import SHARED
from longctx.config import tables
from longctx.config.schema import Recipe
from longctx.config.sections.data import DataSettings
from longctx.config.sections.distil import DistilSettings
from longctx.config.stage import Stage
from longctx.config.suites import load_suite
from longctx.data.splits import Splits
from longctx.distil import needles, shampoo
from longctx.distil.adaptation import Adaptation
from longctx.distil.adapters import projections
from longctx.distil.positions import FarLayout, PositionMap, far_passage, stretched
from longctx.distil.qkv_cache import Geometry
from longctx.distil.retrieval import Haystack, retrieval_example
from longctx.distil.samples import FOR_SEQUELS, AttentionSample, drill_sample, far_sample, near_sample
from longctx.evals import passes, questions
from longctx.examples import prompts
from longctx.model.hooks import hooked
from longctx.phases import distilling
from longctx.phases.context import StageContext
from longctx.runtime import devices
from longctx.train.loop import optimise

SEEDED = settings(derandomize=True, database=None, max_examples=100, deadline=None)


@pytest.fixture
def data_of(books, tokenizer):
    def make(tokenizer=tokenizer, **train):
        train = {"objective": "distil", "window": "weighted", "batch_rows": 1, "skip_tokens": 96} | train
        splits = Splits(DataSettings(source=str(books)), tokenizer)
        ctx = StageContext(Stage("extend", 1024), Path(), Recipe(extend={"train": train}), splits)
        return distilling.data_for(ctx, 256, 1024)

    return make


@pytest.fixture
def objective_of(data_of):
    def make(model, factors=None, **train):
        data = data_of(**train)
        return distilling.objective_for(model.requires_grad_(False), factors or model.rotary.factors, data, data)

    return make


def wide(family="llama", **changes):
    original = {"original_max_position_embeddings": 256} if family == "phi3" else {}
    return stock(family, max_position_embeddings=256, **original, **changes)


def recorded(objective, texts=1, haystacks=0):
    return objective.record(objective.data, range(texts), range(haystacks))


def whole(cached, queries):
    """The row as the teacher read it, up to the last of the queries."""
    batch, every = cached.row.batch, torch.arange(int(queries[-1]) + 1)
    placed = PositionMap.unweighted(batch.positions[0, every])
    return AttentionSample(cached.start + every, batch.documents[0, every], queries, placed, placed)


def stock_logits(model, batch):
    return model(batch.ids, position_ids=batch.positions, attention_mask=torch.ones_like(batch.ids)).logits[0]


@torch.no_grad()
def replayed(objective, rows, queries):
    student, (cached,) = objective.student, rows.texts
    with hooked(objective.module.hooks(0)), objective.model.running(1024):
        features = student.features(rows.cache, whole(cached, queries), cached.row.batch.ids[0, queries])
    return objective.model.head(features)


@pytest.mark.parametrize("family", [*LAYERWISE, "olmo2", "cohere", "smollm3"])
@torch.no_grad()
def test_a_replay_gives_the_logits_of_the_base_and_of_the_merged_model(objective_of, family):
    base = wide(family, **({"no_rope_layers": [1, 0], "num_key_value_heads": 1} if family == "smollm3" else {}))
    plain, few = objective_of(ours(base)), torch.tensor([5, 40, 41, 60])
    rows = recorded(plain)
    row = rows.texts[0].row.batch.map(lambda x: x[:, :61])  # before the gap, which stock sliding layers ignore
    assert_close(replayed(plain, rows, few), stock_logits(base, row)[few], atol=0.02, rtol=0)

    objective, merged = objective_of(ours(base), ramp(base)), copy.deepcopy(base)
    for layer in objective.student.rescaled:
        objective.module.each[layer].matrices.add_(0.05 * torch.randn_like(objective.module.each[layer].matrices))
    own = replayed(objective, rows, torch.arange(61))
    objective.module.merge_into(projections(merged))
    assert_close(own, stock_logits(stock_scaled(merged, ramp(base), target=1024), row), atol=0.02, rtol=0)
    assert not torch.allclose(own, stock_logits(stock_scaled(base, ramp(base), target=1024), row), atol=0.02)
    plain.module.continue_from(projections(base), projections(merged))
    assert_close(plain.module.each[1].matrices, objective.module.each[1].matrices, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_transfer_is_zero_for_the_teacher_itself_and_not_under_factors(objective_of, family):
    losses = []
    for factors in (None, ramp(wide(family))):
        rows = recorded(objective := objective_of(ours(wide(family)), factors))
        sample = near_sample(objective.data, rows.texts[0], True, np.random.default_rng(0))
        losses.append(float(objective.student.transfer_loss(rows.cache, sample)))
    assert losses[0] == pytest.approx(0, abs=1e-9) and losses[1] > 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "gpt_neox"])
def test_layers_replayed_together_give_the_gradient_that_they_do_one_by_one(objective_of, family):
    found = []
    for most_heads in (1, 100):
        objective = objective_of(ours(wide(family)), ramp(wide(family)))
        objective.student.groups = objective.student.like_layers(most_heads)
        objective.calibrate(rows := recorded(objective, 2))
        objective.student.transfer_loss(rows.cache, whole(rows.texts[0], torch.tensor([9, 40, 60])), 1)
        found.append(gradients(objective.module))
    assert objective.student.groups == [[0, 1]] and found[0].norm() > 0
    assert (found[1] - found[0]).norm() < 1e-4 * found[0].norm()


@pytest.mark.parametrize("width", [16, 256])
def test_whitening_is_the_inverse_square_root_even_of_moments_with_one_direction(width):
    inputs = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0))
    inputs[0] = inputs[0, 0]
    moments = inputs.mT @ inputs
    root = shampoo._inverse_root(moments, 0.05).double()
    damped = moments / moments.diagonal(dim1=1, dim2=2).mean(-1)[:, None, None] + 0.05 * torch.eye(width)
    assert_close(root @ damped.double() @ root, torch.eye(width).double().expand(2, -1, -1), atol=2e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_step_at_32_layers_waits_for_the_device_under_20_times(objective_of, record_property):
    model = ours(wide(num_hidden_layers=32).to(devices.device()))
    objective, accelerator = objective_of(model, ramp(wide()), steps=2), devices.new_accelerator(model.settings)
    optimizer = objective.optimizer()
    objective.gradient(accelerator, None, 0)
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing") as waits:
        objective.gradient(accelerator, None, 1)
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    record_property("host_syncs", len(waits))
    assert len(waits) < 20, {(each.filename, each.lineno) for each in waits}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_distilling_brings_the_student_back_to_its_teacher(objective_of, precision):
    base, batch = wide(hidden_size=64, initializer_range=0.08), tokens(90)
    factors, expected = ramp(base, top=1.1, scale=1.3), base(batch.ids).logits.log_softmax(-1)
    train = {
        "steps": 40,
        "lr": 0.03,
        "warmup_steps": 2,
        "distil": {"drills": 0, "long_weight": 0.1, "sequel_weight": 0},
    }
    objective = objective_of(ours(base, precision=precision), factors, **train)

    def kl():
        return (
            (expected.exp() * (expected - stock_scaled(base, factors)(batch.ids).logits.log_softmax(-1))).sum().item()
        )

    before = kl()
    optimise(objective, objective.settings, objective.model.settings)
    objective.module.merge_into(projections(base))
    assert kl() < 0.7 * before


def test_distilling_teaches_a_student_to_read_far_passages_as_its_teacher_does(objective_of):
    base, train = wide(hidden_size=64, initializer_range=0.08), {"steps": 40, "lr": 0.03, "warmup_steps": 2}
    own = {"drills": 0, "drill_from": 0, "sequel_weight": 1}
    train["window"] = "plain"  # a random model cannot tell a passage from a crowd of other keys
    objective = objective_of(ours(base), ramp(base, scale=1.5), distil=own, **train)
    unseen = objective.record(objective.data, range(500, 506), range(0))

    @torch.no_grad()
    def errors():
        rng, student = np.random.default_rng(0), objective.student
        samples = [(far_sample(objective.data, each, unseen.texts, FOR_SEQUELS, rng), each) for each in unseen.texts]
        attention = sum(student.transfer_loss(unseen.cache, sample) for sample, _ in samples)
        with hooked(objective.module.hooks(0)):
            return attention, sum(student.sequel_loss(unseen.cache, *each) for each in samples)

    before = errors()
    optimise(objective, objective.settings, objective.model.settings)
    attention, predictions = errors()
    assert attention < 0.7 * before[0]
    assert predictions < before[1]  # they have a floor: the teacher made its own with no other keys around


def test_adaptation_prefers_the_factors_whose_harm_training_undoes_and_scores_each_alike_in_any_order(objective_of):
    base, own = wide(hidden_size=64, initializer_range=0.08), {"text_rows": 4, "drills": 0, "far_share": 1}
    trainable, lasting = ramp(base, top=1, scale=1.6), ramp(base, top=1.5, scale=1)
    first, second = (Adaptation(objective_of(ours(base), lr=0.1, window="plain", distil=own), 6) for _ in range(2))
    frozen, adapted = ([first.loss(each, blocks, 0) for each in (trainable, lasting)] for blocks in (0, 2))
    assert frozen[0] - frozen[1] > 0.01 and adapted[0] - adapted[1] < (frozen[0] - frozen[1]) / 3
    assert second.loss(lasting, 2, 0) == adapted[1]


def test_the_far_keys_around_a_passage_of_the_users_text_come_from_its_own_excerpt(objective_of):
    objective, rng = objective_of(ours(wide())), np.random.default_rng(0)
    rows = recorded(objective, 18).texts
    owner = [each for each in rows for _ in range(each.row.batch.length)]
    of_text = [each for each in rows if each.row.excerpt]
    assert len({each.row.excerpt for each in of_text}) == 2
    for cached in of_text:
        excerpt, ids = objective.data.text.ids(np.array(cached.row.excerpt)), cached.row.batch.ids[0].numpy()
        assert len(excerpt) == 1024 and ids[-cached.row.sequel :].tobytes() in excerpt.astype(ids.dtype).tobytes()
        sample = far_sample(objective.data, cached, rows, FOR_SEQUELS, rng)
        start = len(ids) - cached.row.ending
        far = [owner[slot] for slot in sample.slots[start : start + int(FOR_SEQUELS.far * len(ids))]]
        assert all(each is not cached and each.row.excerpt == cached.row.excerpt for each in far)


@pytest.mark.parametrize("like_crowd", [True, False])
def test_a_like_crowd_puts_only_code_around_code_and_only_text_around_text(objective_of, like_crowd):
    objective, rng = objective_of(ours(wide()), distil={"like_crowd": like_crowd}), np.random.default_rng(0)
    rows = recorded(objective, 9).texts
    is_code = np.repeat([each.row.excerpt is None for each in rows], [each.row.batch.length for each in rows])
    assert 0 < is_code.mean() < 1
    for cached in rows:
        slots = far_sample(objective.data, cached, rows, FOR_SEQUELS, rng).slots
        assert (len(set(is_code[slots])) == 1) == like_crowd


@pytest.mark.parametrize(("tuned", "window"), [(None, 8192), (2048, 256), (2048, 2048)])
def test_a_window_that_the_keys_suit_changes_nothing(tuned, window):
    given = DistilSettings(tuned_window=tuned, far_distance=0.6)
    assert given.for_window(window) == given and given.teacher_window(window) == window


@pytest.mark.parametrize(
    ("window", "read", "facts", "every"),
    [(2560, 2048, 10, 2), (4096, 2457, 16, 3), (8192, 4915, 24, 3), (2**17, 78643, 24, 3)],
)
def test_a_wider_window_gets_a_nearer_teacher_and_fewer_larger_drills(window, read, facts, every):
    given = longctx.load_recipe("distil").recover.train.distil
    found = given.for_window(window)
    assert (given.teacher_window(window), found.drills, found.drill_every) == (read, facts, every)
    assert found.far_distance * read == pytest.approx(given.far_distance * window, abs=1)
    assert found.drill_weight / every == pytest.approx(given.drill_weight / given.drill_every, rel=0.2)
    assert found.private_share and found.late_weight == facts / given.drills and found.lone_share == given.lone_share
    assert found.like_crowd and found.long_weight > given.long_weight
    assert given.model_copy(update={"drills": 0}).for_window(window).drills == 0


def test_only_a_wider_base_at_a_long_target_gets_more_drills_with_more_weight_on_digits():
    given = longctx.load_recipe("distil").recover.train.distil
    usual, long = given.for_window(8192), given.for_window(8192, 128_000)
    assert given.for_window(8192, 32_768) == usual and given.for_window(2048, 128_000) == given
    assert given.model_copy(update={"tuned_target": None}).for_window(8192, 128_000).opening_share == 0
    assert (long.drills, long.drill_every, long.late_weight, long.first_token_weight) == (24, 2, 1, 4)
    assert long.drill_weight * long.first_token_weight == pytest.approx(usual.drill_weight * usual.first_token_weight)
    assert (long.private_share, long.opening_share, long.ending_share) == (0.6, 0.25, 0.4)
    assert given.model_copy(update={"opening_share": 0.1}).for_window(8192, 128_000).opening_share == 0.1


def test_a_nearer_teacher_reads_nothing_beyond_its_window_and_far_samples_start_there(objective_of):
    objective = objective_of(ours(wide()), full_span_share=0, distil={"tuned_window": 128, "far_distance": 0.5})
    rows = recorded(objective, 3)
    drawn = [sample for number in range(40) for sample, _ in objective.samples(rows, number, False).transfers]
    assert 120 < max(each.teacher.positions.max() for each in drawn) < 128
    assert any(128 < each.student.positions.max() < 256 for each in drawn)


def test_a_large_drill_gives_the_same_gradient_after_the_other_losses_as_beside_them(objective_of, monkeypatch):
    weights, found = wide(), []
    for most, drill_weight in ((12, 1), (64, 1), (12, 0)):
        monkeypatch.setattr("longctx.distil.objective._FACTS_SIDE_BY_SIDE", most)
        objective = objective_of(ours(weights), steps=2, distil={"drills": 16, "drill_weight": drill_weight})
        objective.gradient(Accelerator(cpu=True), None, 0)
        found.append(objective.module.each[-1].matrices.grad)
    assert_close(found[0], found[1])
    assert not torch.allclose(found[0], found[2], rtol=0.1)


def test_only_every_third_step_has_a_drill_if_that_is_asked(objective_of):
    objective, accelerator = objective_of(ours(wide()), steps=4, distil={"drill_every": 3}), Accelerator(cpu=True)
    steps = [objective.gradient(accelerator, None, step) for step in range(4)]
    assert ["drill_loss" in each for each in steps] == [True, False, False, True]
    assert all(each["sequel_loss"] > 0 for each in steps) and steps[3]["drill_loss"] > 0


@pytest.mark.parametrize(
    ("tuned", "heads", "scale"), [(None, 480, 1), (270, 48, 1), (270, 270, 1), (270, 360, 9 / 16), (270, 1024, 1 / 3)]
)
def test_a_model_with_more_heads_than_the_weights_suit_gets_gentler_ones(tuned, heads, scale):
    given = DistilSettings(tuned_heads=tuned, drill_weight=0.006, sequel_weight=0.03, first_token_weight=4)
    found = given.for_heads(heads)
    assert (found.drill_weight, found.sequel_weight, found.lone_share, found.first_token_weight) == pytest.approx(
        (0.006 * scale, 0.03 * scale, 0.5 * scale, 1 + 3 * scale)
    )
    assert found.for_heads(heads) == found


def test_a_step_under_tuned_heads_is_one_with_the_gentler_values_typed(objective_of):
    weights = wide()
    heads = weights.config.num_hidden_layers * weights.config.num_attention_heads

    def gradient(**distil):
        objective = objective_of(ours(weights), steps=2, distil=distil)
        objective.gradient(Accelerator(cpu=True), None, 0)
        return objective.module.each[-1].matrices.grad

    given = {"drill_weight": 0.9, "sequel_weight": 0.3, "lone_share": 0.9, "first_token_weight": 4}
    typed = gradient(drill_weight=0.3, sequel_weight=0.1, lone_share=0.3, first_token_weight=2)
    torch.testing.assert_close(gradient(tuned_heads=heads // 2, **given), typed)
    assert not torch.allclose(gradient(tuned_heads=heads, **given), typed, rtol=0.1)


def test_drills_train_the_upper_layers_alone_and_lower_their_loss(objective_of):
    objective = objective_of(ours(wide()), lr=0.05, distil={"drill_from": 0.5, "drills": 3})
    rows, optimizer, losses = recorded(objective, 1, 1), objective.optimizer(), []
    row, sample = drill_sample(objective.data, *rows.haystacks[0], np.random.default_rng(0))
    for _ in range(5):
        with hooked(objective.module.hooks(1)):
            loss, _ = objective.student.drill_loss(rows.cache, sample, row)
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1
    assert [torch.equal(each.matrices[0], torch.eye(16)) for each in objective.module.each] == [True, False]


def test_each_question_of_a_drill_is_scored_and_sees_its_fact_and_no_other_question(objective_of, tokenizer):
    objective, rng = objective_of(ours(wide())), np.random.default_rng(0)
    for number in range(20):
        haystack = objective.data.haystack(number)
        row, sample = drill_sample(objective.data, haystack, 0, rng)
        assert row.ids[0, sample.slots >= 0].tolist() == [*haystack.head, *haystack.text]
        assert row.answer[0, sample.queries + 1].sum() == row.answer.sum() and torch.equal(row.weights > 0, row.answer)
        assert 256 <= sample.student.positions.max() + 2 <= 1025
        bias = Geometry(objective.model, objective.model.rotary, sample.student, sample.documents, sample.queries)[0][1]
        last = row.documents[0, -1]
        assert set(row.documents[0, bias[-1].isfinite()].tolist()) == {SHARED, int(last)}
        answer, shared = row.ids[row.answer & (row.documents == last)], row.ids[row.documents == SHARED]
        assert tokenizer.decode(answer)[:2] in tokenizer.decode(shared)


def test_first_token_weight_bears_on_the_first_token_of_each_answer_alone(objective_of):
    plain, weighted = (
        drill_sample(data, data.haystack(0), 0, np.random.default_rng(0))[0]
        for data in (objective_of(ours(wide()), distil={"first_token_weight": each}).data for each in (1, 4))
    )
    ratios = weighted.weights / plain.weights
    for branch in plain.documents[plain.answer].unique():
        first, *rest = ratios[plain.answer & (plain.documents == branch)].tolist()
        assert first == 4 and set(rest) == {1}


def test_late_weight_moves_a_drills_weight_to_its_late_facts_and_adds_none(tokenizer):
    drawn = [needles.Needle(f"Lot {n} is #{n}.", "", f"Lot {n} is", f" #{n}.") for n in range(8)]
    haystack = Haystack(np.zeros(0, np.int64), np.resize(tokenizer.encode("a b"), 200), "")
    plain, tilted = (
        retrieval_example(tokenizer, haystack, drawn, 2000, np.random.default_rng(0), late_weight=each).row
        for each in (1, 3)
    )
    text = tokenizer.decode(plain.ids[plain.documents == SHARED])
    by_place = sorted(range(8), key=lambda n: text.index(drawn[n].fact))
    ratios = [float((tilted.weights / plain.weights)[plain.answer & (plain.documents == n)][0]) for n in by_place]
    assert ratios == sorted(ratios) and 1.5 < ratios[-1] / ratios[0] < 3 and np.mean(ratios) == pytest.approx(1)


def drills_of(objective, count):
    haystack = objective.data.haystack(0)
    return haystack, [drill_sample(objective.data, haystack, 0, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("opening_share", [0, 1])
def test_an_opening_fact_has_nothing_stretched_before_it(objective_of, opening_share):
    objective = objective_of(ours(wide()), distil={"drills": 3, "opening_share": opening_share})
    unstretched = []
    for row, sample in drills_of(objective, 20)[1]:
        last_text = int((sample.slots >= 0).nonzero()[-1])
        facts = (sample.slots[:last_text] < 0).nonzero()[:, 0]
        unstretched.append(bool((sample.student.positions[facts] == row.positions[0, facts]).all()))
        assert sample.student.positions.max() >= 256
    assert all(unstretched) if opening_share else np.mean(unstretched) < 0.2  # a few lie there by chance


@pytest.mark.parametrize("ending_share", [0, 0.4])
def test_a_drill_may_end_its_haystack_early_and_still_finds_its_tokens_in_the_cache(objective_of, ending_share):
    haystack, drawn = drills_of(objective_of(ours(wide()), distil={"ending_share": ending_share}), 20)
    cached, sizes = torch.from_numpy(np.concatenate([haystack.head, haystack.text])), set()
    for row, sample in drawn:
        slots = sample.slots[sample.slots >= 0]
        assert torch.equal(row.ids[0, sample.slots >= 0], cached[slots])
        sizes.add(len(slots))
    assert min(sizes) >= (1 - ending_share) * len(cached) and (len(sizes) > 5) == bool(ending_share)


def test_a_question_on_a_private_fact_sees_that_fact_and_its_decoy_and_no_other(objective_of, tokenizer):
    objective, rng = objective_of(ours(wide())), np.random.default_rng(0)
    haystack, drawn = objective.data.haystack(0), objective.data.needles.draw(rng, 59, private_share=1)
    example = retrieval_example(tokenizer, haystack, drawn, 10_000, rng)
    row, planted = example.row, ~example.in_haystack
    ends = torch.stack([(row.documents[0] == number).nonzero()[-1, 0] for number in range(30)])
    placed = PositionMap.unweighted(row.positions[0])
    bias = Geometry(objective.model, objective.model.rotary, placed, row.documents[0], ends)[0][1]
    for needle, seen in zip(drawn, bias.isfinite(), strict=True):
        assert seen[example.in_haystack].all()
        facts, asked = tokenizer.decode(row.ids[0, seen & planted]).split("\n", 1)
        assert facts.replace(f" {needle.fact}", "").strip() == needle.decoy and needle.lead in asked


def test_some_private_facts_with_a_digit_have_a_decoy_with_words_for_the_value(data_of, tokenizer):
    writer, rng = data_of(tokenizer).needles, np.random.default_rng(0)
    assert not any(each.decoy or each.private for each in [*writer.draw(rng, 8), *writer.draw(rng, 8, 1)])
    with_decoys = [each for each in writer.draw(rng, 200, private_share=1) if each.decoy]
    assert 30 < len(with_decoys) < 60
    for each in with_decoys:
        before, value, after = map(re.escape, each.fact.rpartition(each.answer.strip(" .;)")))
        assert re.search(r"\d", value) and re.fullmatch(f"{before}[a-z]+ [a-z]+{after}", each.decoy)


def test_a_scaled_haystack_has_more_and_lighter_keys_and_leaves_room_for_facts(objective_of):
    def drill(scale):
        data = objective_of(ours(wide()), full_span_share=1, distil={"haystack_scale": scale, "drills": 1}).data
        sample = drill_sample(data, data.haystack(0), 0, np.random.default_rng(0))[1]
        weights = sample.student.log_weights[sample.slots >= 0].exp()
        return len(data.haystack(0).text), float(weights.sum() / len(weights)), data.haystack(0).lead_in

    (count, weight, lead_in), doubled, most = map(drill, (1, 2, 8))
    assert doubled == (2 * count, pytest.approx(weight / 2, rel=0.1), 2 * lead_in)
    assert most[0] == 256 // 2


def test_a_large_drill_keeps_less_for_the_backward_pass_and_has_the_same_gradient(objective_of, monkeypatch):
    objective = objective_of(ours(wide()))
    rows, matrices = objective.record(objective.data, range(1), range(1)), objective.module.each[-1].matrices
    row, sample = drill_sample(objective.data, *rows.haystacks[0], np.random.default_rng(0))

    def passed(most):
        monkeypatch.setattr("longctx.distil.losses.MOST_KEPT_PAIRS", most)
        kept = []
        counting = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
        with hooked(objective.module.hooks(0)), counting:
            loss, _ = objective.student.drill_loss(rows.cache, sample, row)
        return sum(kept), torch.autograd.grad(loss, matrices)[0]

    (whole, expected), (less, found) = passed(10**9), passed(0)
    assert less < whole and expected.any() and torch.equal(found, expected)


def test_about_half_of_the_drills_state_each_fact_in_a_wording_of_its_own(data_of, tokenizer):
    writer, rng = data_of(tokenizer).needles, np.random.default_rng(0)
    writer.words = ["".join(letters) for letters in itertools.product("qxz", repeat=6)]

    def wordings(drawn):
        return {re.sub("[^ ]*([qxzQXZ]{6}|[A-Z][aeiou]..[a-z][aeiou])[^ ]*", "", each.lead) for each in drawn}

    counts = [len(wordings(writer.draw(rng, 8, 0.5))) for _ in range(100)]
    assert 35 < sum(count == 1 for count in counts) < 65 and 35 < sum(count >= 6 for count in counts) < 65


def test_transfer_estimates_the_kl_divergence_of_a_small_change(objective_of):
    base = wide(hidden_size=64, initializer_range=0.08)
    factors = ramp(base, top=1, scale=1.05)
    objective = objective_of(ours(base), factors)
    objective.calibrate(rows := recorded(objective, 8))
    row = rows.texts[0].row.batch
    estimate = objective.student.transfer_loss(rows.cache, whole(rows.texts[0], torch.arange(1, row.length)))
    theirs, own = (stock_logits(model, row).log_softmax(-1) for model in (base, stock_scaled(base, factors)))
    assert 0.5 < estimate / (theirs.exp() * (theirs - own)).sum(-1).mean().item() < 2


def test_chat_weight_bears_on_a_chat_models_own_answers_alone(objective_of, tokenizer):
    chatty, losses = copy.deepcopy(tokenizer), {}
    chatty.chat_template = TEMPLATE
    for weight, share in itertools.product((1, 3), (0, 0.5)):
        own = {"drills": 0, "chat_weight": weight, "sample_share": share}
        objective = objective_of(ours(wide()), ramp(wide()), distil=own)
        data = replace(objective.data, tokenizer=chatty, samples=np.arange(5, 69).reshape(2, 32))
        losses[weight, share] = objective.step_losses(objective.record(data, range(6), range(0)), 0, 0, False)[
            "transfer_loss"
        ]
    assert losses[3, 0] == losses[1, 0] > 0 and losses[3, 0.5] > 1.2 * losses[1, 0.5]


def test_two_threads_take_the_step_that_one_does(objective_of):
    found, usual = [], torch.get_num_threads()
    for threads in (1, 2, 2):
        torch.set_num_threads(threads)
        objective = objective_of(ours(wide()), ramp(wide()))
        objective.step_losses(recorded(objective, 2, 2), 0, 1, True)
        found.append(gradients(objective.module))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(usual)
    assert torch.equal(found[1], found[2]) and torch.allclose(found[0], found[1], atol=1e-5)


@SEEDED
@given(st.integers(30, 200), st.integers(200, 5000), st.integers(0, 99))
def test_a_stretched_row_fills_its_span(size, span, seed):
    placed = stretched((np.arange(size) >= 4) & (np.arange(size) < size - 20), span, np.random.default_rng(seed))
    assert placed.positions[[0, -1]].tolist() == [0, span - 1] and placed.positions.diff().min() > 0
    assert placed.log_weights.exp().sum() == pytest.approx(span, rel=1e-4)


@SEEDED
@given(st.integers(1024, 2_000_000), st.integers(0, 99))
def test_the_teacher_reads_a_far_passage_in_its_window_and_alike_at_every_length(span, seed):
    layout, passage, inside = FarLayout(passage=60, far=30, near=12, ending=30), slice(1, 61), slice(-42, None)
    student, teacher = far_passage(layout, span, 256, 0.18, np.random.default_rng(seed))
    usual = far_passage(layout, 1024, 256, 0.18, np.random.default_rng(seed))[1]
    assert torch.equal(teacher.positions, usual.positions) and torch.equal(teacher.log_weights, usual.log_weights)
    assert teacher.positions.max() == 255 and student.positions.max() == span - 1
    assert student.positions[passage].max() < span - 256 and teacher.positions[passage].max() < 128
    assert torch.equal(student.positions[inside] - (span - 256), teacher.positions[inside])
    for placed in (student, teacher):
        assert (placed.positions[passage].diff() == 1).all() and not placed.log_weights[passage].any()
    assert student.log_weights[:-42].exp().sum() == pytest.approx(span - 256, rel=0.01)


@SEEDED
@given(st.sampled_from([(1, 256), (0.75, 192), (0.5, 128), (0.01, 91)]), st.integers(0, 99))
def test_far_distance_brings_far_text_nearer_the_teacher_but_never_past_its_queries(case, seed):
    (distance, farthest), layout = case, FarLayout(passage=60, far=30, near=12, ending=30)
    student, teacher = far_passage(layout, 1024, 256, 0.18, np.random.default_rng(seed), distance)
    usual_student, usual = far_passage(layout, 1024, 256, 0.18, np.random.default_rng(seed))
    back = 256 - teacher.positions
    assert back[1:91].max() < farthest and back[61:91].min() >= farthest / 2 and back[1:61].min() > layout.ending
    assert teacher.positions[0] == 0 and torch.equal(teacher.positions[91:], usual.positions[91:])
    assert torch.equal(teacher.log_weights, usual.log_weights)
    assert torch.equal(student.positions, usual_student.positions)


def phrases(text, size=3):
    words = re.findall(r"\{\w+\}|[a-z]+", text.lower())
    found = {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}
    return {phrase for phrase in found if sum(word[0] != "{" for word in phrase) > 1}


def test_no_gates_wording_or_name_appears_in_training(data_of, tokenizer):
    suites = [load_suite(name) for name in tables.bundled_names("eval")]
    fields = ("instruction", "filler", "needle", "link", "question", "answer_prefix")
    tested = [
        questions.PROMPT,
        passes.FACT,
        passes.QUESTION,
        *prompts.HELD_OUT,
        *(getattr(s, key) for s in suites for key in fields),
    ]
    tested.append("One of the special magic numbers for {name} is: {value}.")  # RULER's
    forms = [*needles.STATEMENTS, *needles.QUESTIONS, *needles.LEAD_INS]
    trained = [form.replace("{attribute}", word) for form in forms for word in needles.ATTRIBUTES]
    trained += [*prompts.REQUESTS, *prompts.OPENINGS]
    assert not set().union(*map(phrases, tested)) & set().union(*map(phrases, trained))
    assert not re.search("pass|serial|magic", " ".join(trained).lower())

    names = {*passes.NAMES, *(name for suite in suites for name in suite.names)}
    wordy = copy.deepcopy(tokenizer)
    wordy.add_tokens([f"Ġ{name}" for name in [*names, "walrus"]])
    words = data_of(wordy).needles.words
    assert "walrus" in words and not names & set(words)
    recipe = longctx.load_recipe("distil")
    assert not recipe.extend.train.plants_needles and not recipe.recover.train.plants_needles
    assert recipe.extend.search.fitness == "perplexity"
