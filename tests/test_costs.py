"""What `plan` and the long commands say that work will take, before it starts."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import stock

import longctx
from longctx.config import recipes
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.stage import stages_of
from longctx.kernels import targets
from longctx.model.decode import Decoder
from longctx.plan import pace
from longctx.plan.budget import Schedule
from longctx.plan.costs import Costs
from longctx.plan.memory import Hardware, MemoryModel
from longctx.plan.pace import Pace
from longctx.runner.plans import windows_of
from longctx.runtime import devices
from longctx.store.checkpoint import Checkpoint

SMOL = Costs(Pace(2.1e8, 3.5e4, 5.7e7, 2.7e8, record=2e11, step_row=3e11).at_rate(1e11), 2048)
"""About SmolLM-135M on two cores."""


def test_a_suite_is_priced_as_one_prefill_and_whole_trials_as_many():
    spliced, whole = (SMOL.gate(GateSettings(whole_trials=each), 32_768) for each in (False, True))
    assert 1 < spliced / SMOL.pace.prefill(32_768) < 1.5 and whole > 10 * spliced


def test_a_drill_is_priced_by_the_facts_that_it_has_on_this_base():
    train = recipes.check_recipe(recipes.read_recipe("distil")).recover.train
    only_drills = Pace(0, 0, 0, 0, record=0, step_row=0, drill=1)
    narrow, wide = (Costs(only_drills, window).training(train, 60, None) for window in (2048, 8192))
    assert wide / narrow == pytest.approx((24 / 3) / (8 / 2))
    assert Costs(only_drills, 8192).training(train, 60, 128_000) / wide == pytest.approx(3 / 2)


def schedule_of(lengths, minutes):
    changes = [f"extend.targets={lengths}", f"minutes={minutes}", "model.source=base"]
    recipe = recipes.check_recipe(recipes.apply_overrides(recipes.read_recipe("distil"), changes))
    return Schedule(recipe, windows_of(stages_of(recipe, 2048), 2048, max(lengths)), SMOL, ())


def test_a_thin_budget_names_the_minutes_that_give_each_stage_200_steps():
    thin = schedule_of([8192], 30)
    thin.fill()
    safer = schedule_of([8192], re.search(r"--minutes (\d+) is safer", thin.describe()[-1])[1])
    steps = [plan["keys"]["train.steps"] for stage, plan in safer.fill().items() if stage.kind != "pretrain"]
    assert 200 <= min(steps) < 220 and "safer" not in safer.describe()[-1]


def test_a_thin_budget_goes_to_recover_first():
    def steps(minutes):
        return [plan["keys"].get("train.steps") for plan in schedule_of([8192], minutes).fill().values()][1:]

    (fewest, fewer), (few, more), (some, enough), (most, many) = map(steps, (22, 30, 45, 120))
    assert fewer < fewest < 45 and few in (44, 45) and 2 * few < more < 199
    assert some < enough and enough in (199, 200) and 200 < many < most


def test_a_budget_gives_every_gate_its_full_trials_and_training_the_rest():
    schedule = schedule_of([8192, 32_768], 120)
    plans = schedule.fill()
    assert not any("gate" in key for plan in plans.values() for key in plan["keys"])
    assert sum("passkey trials: 20" in name for name, _ in schedule.lines) == 4
    assert sum(seconds for _, seconds in schedule.lines) == pytest.approx(120 * 60, rel=0.03)


@pytest.mark.parametrize("name", ["passkey", "recall", "context", "perplexity"])
def test_a_long_evaluation_first_says_how_many_days_it_takes(cli, tiny_base, books, monkeypatch, name):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "load", interrupted)
    command = ["eval", name, "--ckpt", tiny_base, "--data", books, "--lengths", 2000]
    assert "It takes" not in cli(*command).err
    monkeypatch.setattr(devices, "cpu_flops", lambda: 1000.0)
    monkeypatch.setattr("longctx.plan.estimate.kernel_flops", lambda _: 1000.0)
    assert " days. A shorter length, fewer trials or a GPU would shorten it." in cli(*command).err


def test_a_long_gate_is_priced_at_the_speed_of_the_attention_kernel(tiny_base, monkeypatch):
    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    monkeypatch.setattr(devices, "cpu_flops", lambda: 1e10)

    def planned(rate, *changes):
        monkeypatch.setattr("longctx.plan.estimate.kernel_flops", lambda _: rate)
        return longctx.plan_run(model=tiny_base, target=256_000, overrides=changes)

    without, slow, fast, instant = map(planned, (None, 7e9, 14e9, 1e99))
    assert slow.minutes == pytest.approx(without.minutes) and slow.minutes > 2 * instant.minutes
    assert slow.minutes - instant.minutes == pytest.approx(2 * (fast.minutes - instant.minutes), rel=1e-3)
    assert [phase.flops for _, phase in slow.phases] == [phase.flops for _, phase in fast.phases]
    assert planned(7e9, "extend.gate.deferred=true", "recover.gate.deferred=true").minutes < instant.minutes


def test_the_kernel_is_timed_only_where_it_runs():
    assert pace.kernel_flops(RuntimeSettings(attention="sdpa")) is None
    assert (pace.kernel_flops(RuntimeSettings()) is None) == (not targets.available())


def test_the_planned_cache_is_what_a_cpu_holds_under_bf16(tiny_base):
    runtime, checkpoint = RuntimeSettings(precision="bf16"), Checkpoint.open(tiny_base)
    decoder = Decoder(checkpoint.load(runtime))
    decoder(torch.arange(99), 1)
    held = sum(x.untyped_storage().nbytes() for cache in decoder._caches for x in cache.contents())
    hardware = replace(Hardware.here(runtime), gpu=decoder.model.device.type == "cuda")
    assert MemoryModel.of(checkpoint.config, runtime, hardware).gate(100).parts["cache"] == held


def test_the_plan_counts_the_export(tiny_base):
    plan = longctx.plan_run(model=tiny_base, target="2x")
    assert plan.export_disk_gib * devices.GIB == 4 * stock().num_parameters() and "an export then" in plan.describe()
    assert plan.to_dict()["export_host_gib"] > plan.export_disk_gib


def test_the_plan_counts_the_tables_that_an_exports_check_widens():
    config, runtime = stock().config, RuntimeSettings()
    config.vocab_size, config.tie_word_embeddings = 10**7, False
    memory = MemoryModel.of(config, runtime, Hardware(1e12, False, 4))
    narrow, wide = (memory.exporting(size * memory.parameters) for size in (2, 4))
    assert 6 * memory.parameters < narrow < 6 * memory.parameters + devices.GIB and wide < narrow


def test_the_plan_keeps_no_more_freed_memory_than_a_phase_used():
    keeping, returning = (
        MemoryModel.of(stock().config, RuntimeSettings(keep_freed_memory=keep), Hardware(1e12, False, 4))
        for keep in (True, False)
    )
    short = returning.gate(100)
    assert keeping.gate(100).peak - short.peak == pytest.approx(short.parts["activations"] + short.parts["cache"])
    assert keeping.gate(10**8).peak - returning.gate(10**8).peak == pytest.approx(devices.KEPT_WHEN_FREED)


def test_plan_refuses_the_text_that_run_would(cli, tiny_base, books):
    command = ["plan", "--model", tiny_base, "--data", books, "--target"]
    assert "test: test/0.txt" in cli(*command, "2x").out
    assert "Too little text" in cli(*command, "64x").err


def test_one_slow_round_does_not_change_the_pace(monkeypatch):
    times = iter([9, 9, 1, 2])
    monkeypatch.setattr(pace, "_seconds", lambda _: next(times))
    assert pace._least_seconds([print, print]) == [1, 2]


@pytest.mark.parametrize("slowed", [(5, 1), (1, 5)])
def test_a_slow_spell_over_a_whole_timing_of_inference_does_not_change_the_pace(monkeypatch, slowed):
    timings = (np.array([7, 3, 2 + 0.01 * 100, 2 + 0.01 * 400]) * each for each in slowed)
    monkeypatch.setattr(pace, "_inference_seconds", lambda *_: next(timings))
    monkeypatch.setattr(pace, "_training_seconds", lambda *_: [1, 1, 1, 1])
    found = pace._measure(None, SimpleNamespace(load=list, window=100), 400)
    assert (found.decode, found.head, found.per_token, found.per_pair) == pytest.approx((7, 3, 2, 0.01))
