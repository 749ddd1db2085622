"""One haystack for a whole gate: what lies in it, what it costs, and that sharing a cache changes no result."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import checkpoint_of, stock, write_books

import longctx
from longctx.config.sections.data import DataSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.splits import Splits
from longctx.errors import Interrupted, LongctxError
from longctx.evals import context, mixed
from longctx.evals.model import EvalContext, EvalModel
from longctx.model.decode import Decoder
from longctx.plan.costs import Costs
from longctx.plan.pace import Pace
from longctx.store.result_cache import ResultCache

WINDOW, TARGET = 512, 3000
ON = {"enabled": True}
GATE = GateSettings(
    context=ON | {"passages": 4}, recall=ON | {"texts": 2, "facts": 4}, far_loss=ON, trials=4, haystack="text"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return write_books(tmp_path_factory.mktemp("library"), 8, 3000, first_seed=100)


@pytest.fixture
def made(tmp_path, tokenizer, library):
    def make(family="llama", suite="passkey", length=TARGET, **changes):
        model = stock(family, max_position_embeddings=WINDOW, **changes)
        base = longctx.Checkpoint.open(checkpoint_of(tmp_path / family, model, tokenizer))
        text = Splits(DataSettings(source=str(library)), tokenizer).test
        ctx = EvalContext(EvalModel("base", base, RuntimeSettings(prefill_chunk=600)), text, 0, ResultCache())
        return mixed.MixedPass.of(ctx.base.under_yarn(length), ctx, GATE.model_copy(update={"suite": suite}), length)

    return make


@pytest.mark.parametrize("suite", ["passkey", "multikey"])
def test_the_haystack_holds_each_tests_material_and_is_the_whole_trials_prompt(made, tokenizer, suite):
    found = made(suite=suite)
    ids, spans = found.body.ids, found.body.spans
    prompt, task = found.evaluator.prompt(found.trials[0])
    assert (
        TARGET - 20 < len(prompt) < TARGET and (ids[: len(prompt) - len(task.tail)] == prompt[: -len(task.tail)]).all()
    )
    for kind in context.KINDS:
        for pair, (low, high) in zip(found.passages[kind].pairs, spans(kind), strict=True):
            is_own = np.isin(found.body.labels[low:high], found.body.items[kind])  # a needle may lie in it
            assert (ids[low:high][is_own] == pair.passage).all() and high < found.end - WINDOW
        assert spans(kind)[0][0] < TARGET / 4 < TARGET / 2 < spans(kind)[-1][0]
    for question, (low, high) in zip(found.body.questions, spans("facts"), strict=True):
        assert question.expected in tokenizer.decode(ids[low:high]) and high <= found.end
        assert question.depth == pytest.approx(low / TARGET, abs=0.1)
    assert {int(4 * each.depth) for each in found.body.questions} == {0, 1, 2, 3}


def test_each_kind_of_sequel_follows_the_filler_that_it_follows_in_the_bases_window(made):
    found = made()
    text = found.body.ids[: found.end][found.body.is_text[: found.end]]
    for kind, ids in {"text": text, "code": found.body.code_ending}.items():
        assert (ids[-WINDOW:] == context.filler_ids(found.passages[kind].filler, WINDOW)).all()


def test_all_the_tests_read_the_haystack_once(made, monkeypatch):
    found, read, feed = made(), [], Decoder._feed

    def counted(self, stack, ids, *others, **options):
        read.append(len(ids) * (self._caches[0].capacity == TARGET))
        return feed(self, stack, ids, *others, **options)

    monkeypatch.setattr(Decoder, "_feed", counted)
    result = found.run()
    assert TARGET - 50 < sum(read) <= TARGET + WINDOW
    assert [row["kind"] for row in result.trials] == ["whole", "spliced", "spliced", "spliced"]
    assert [len(result.results[name].trials) for name in mixed.MEASURED] == [8, 8, 0]


@pytest.mark.parametrize(
    "model",
    [{}, {"family": "qwen2", "use_sliding_window": True, "sliding_window": 90, "max_window_layers": 1}],
    ids=len,
)
def test_each_test_finds_what_it_would_with_a_prefill_of_its_own(made, model):
    found = made(**model)
    shared, fresh = found._read(), found.model.decoder
    assert shared["retrieval"] == found._suite(fresh()) and shared["recall"] == found._recall(fresh())
    for kind in context.KINDS:
        for ours, alone in zip(shared[f"gain on {kind}"], found._gain(kind, fresh()), strict=True):
            assert ours == pytest.approx(alone, abs=1e-4) and ours["with"] != ours["without"]


def test_the_gains_sequels_show_progress_after_the_prefill(made, monkeypatch, capsys):
    monkeypatch.setattr("longctx.runtime.console._LINE_EVERY_SECONDS", 0)
    monkeypatch.setattr("longctx.model.decode._BRANCH_TOKENS", 70)  # two of the eight branches at a time
    found = made()
    found.run()
    assert re.findall(r"gain on code at 3,000: (\d+)%", capsys.readouterr().err) == ["25", "50", "75"]
    context.measure(found.model, found.ctx, GATE, TARGET, ["code"])
    shares = re.findall(r"gain on code at 3,000: (\d+)%", capsys.readouterr().err)
    assert shares[-5:] == ["85", "89", "93", "96", "100"]  # the prefill counts as 3,000 of 3,512 tokens


def test_a_pass_that_was_stopped_keeps_its_parts_and_its_prefill(made, tmp_path, capsys):
    found, stops = made(), iter([False, False, True])
    unbroken = found._read()

    def stop():
        if next(stops, False):
            raise Interrupted(15)

    saving = replace(
        found.model, prefills=tmp_path / "prefills", runtime=RuntimeSettings(prefill_chunk=600, save_every_seconds=0)
    )
    found = replace(found, model=saving, ctx=replace(found.ctx, cache=ResultCache(tmp_path, stop)))
    with pytest.raises(Interrupted):
        found._read()
    capsys.readouterr()
    assert found._read() == unbroken
    said = capsys.readouterr().err
    assert "Resuming a prefill at token 2,400" in said and "recall at" not in said


@pytest.mark.parametrize(
    ("length", "why"), [(WINDOW, "longer than 512"), (1200, "too short"), (90_000, "tokens of filler")]
)
def test_a_haystack_that_cannot_be_mixed_is_refused_with_the_reason(made, length, why):
    found = made(length=2 * WINDOW + 2000)
    with pytest.raises(LongctxError, match=why):
        mixed.measure(found.model, found.ctx, GATE, length)


def test_only_a_long_gate_with_every_test_is_mixed():
    assert mixed.is_wanted(GATE, 128_000, 8192) and not mixed.is_wanted(GATE, 32_768, 8192)
    for change in ({"far_loss": {}}, {"recall": ON | {"texts": 5}}):
        assert not mixed.is_wanted(GateSettings.model_validate(GATE.model_dump() | change), 128_000, 8192)


@pytest.mark.parametrize("change", [{"haystack": "filler"}, {"whole_trials": True}], ids=str)
def test_a_suite_that_needs_prompts_of_its_own_is_left_out(made, change):
    found = made()
    assert (
        mixed.for_gate(found.model, found.ctx, GATE.model_copy(update=change | {"mixed_from": 1}), TARGET).trials == []
    )


@pytest.mark.parametrize(("asked", "used"), [("text", "mixed"), ("filler", "filler")])
def test_a_stage_gates_on_a_mixed_haystack_and_a_random_model_fails_it(cli, tmp_path, tokenizer, library, asked, used):
    base = checkpoint_of(tmp_path / "base", stock(max_position_embeddings=WINDOW), tokenizer)
    keys = [
        f"targets=[{TARGET}]",
        f"gate.haystack={asked}",
        "search.space=YaRN",
        "gate.mixed_from=3000",
        "gate.trials=4",
        "gate.lengths=[256,1000]",
    ]
    keys += [
        "gate.context.passages=4",
        "gate.recall.facts=4",
        *(f"gate.{name}.enabled=true" for name in mixed.MEASURED),
    ]
    flags = ["--model", base, "--data", library, "--run-dir", tmp_path / "run", "--set=pretrain.gate.trials=1"]
    ran = cli(
        "run-stage", "extend", "--target", TARGET, "--no-finetune", *flags, *(f"--set=extend.{key}" for key in keys)
    )
    assert ran.code == 3, ran.err
    verdict = longctx.run_status(tmp_path / "run")[1].verdict
    assert [(row["length"], row["trials"]) for row in verdict.results] == [(256, 4), (1000, 4), (TARGET, 4)]
    assert verdict.haystack == used and any("shared one haystack" in note for note in verdict.notes)
    assert [each["name"] for each in verdict.measurements] == list(mixed.MEASURED)
    compared = cli("compare", "--run-dir", tmp_path / "run", "--json")
    assert "result: gain on code" not in compared.err and "result: retrieval" not in compared.err
    assert any("shared one haystack" in note for note in compared.json["models"]["YaRN"][0]["notes"])
    assert compared.json["models"]["result"][0]["results"] == verdict.measurements[0]["results"]


def test_eval_mixed_reports_all_four_tests(cli, tmp_path, tokenizer, library):
    base = checkpoint_of(tmp_path / "base", stock(max_position_embeddings=WINDOW), tokenizer)
    found = cli("eval", "mixed", "--ckpt", base, "--data", library, "--lengths", 8500, "--json")
    assert found.code == 3, found.err
    assert [row["test"] for row in found.json["results"]] == ["passkey", "context", "context", "recall", "far_loss"]
    assert "leave out --trials" in cli("eval", "mixed", "--ckpt", base, "--trials", 2).err


def test_a_base_too_small_for_recall_is_refused_before_the_long_prefill(cli, tmp_path, tokenizer, library):
    base = checkpoint_of(tmp_path / "base", stock(max_position_embeddings=128), tokenizer)
    found = cli("eval", "mixed", "--ckpt", base, "--data", library, "--lengths", TARGET)
    assert found.code == 2 and "too few for recall" in found.err and "model:" not in found.err


def test_the_plan_prices_a_mixed_gate_at_two_prefills_or_with_its_suite_at_one():
    costs, gate = Costs(Pace(0, 1, 0, 0, 0, 0), 8192), GateSettings(context=ON, recall=ON, far_loss=ON)
    apart = costs.gate(gate.model_copy(update={"mixed_from": 10**6}), 256_000)
    assert costs.gate(gate, 256_000) / apart == pytest.approx(2.2 / 4.2, abs=0.02)
    assert costs.gate(gate.model_copy(update={"haystack": "text"}), 256_000) / apart == pytest.approx(
        1.2 / 4.2, abs=0.02
    )
