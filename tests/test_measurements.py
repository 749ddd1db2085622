"""Recall, far-token loss and drift, and the commands that show them. Each gate fails a model that deserves it."""

import copy
import re
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy.stats import binom
from support import TEMPLATE, checkpoint_of, prose, ramp, stock, stock_scaled

import longctx
from longctx.batch import Batch
from longctx.config.sections.data import DataSettings
from longctx.config.sections.gate import GateSettings, RecallSettings
from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.splits import Splits
from longctx.evals import comparison, drift, far_loss, harness, passes, recall
from longctx.evals.measurements import enabled
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result
from longctx.model.branches import Branch
from longctx.model.decode import _written_out
from longctx.model.spec import geometry_of
from longctx.plan.costs import Costs
from longctx.rope.baselines import closed_forms
from longctx.store.result_cache import ResultCache

WINDOW, TARGET = 600, 2400
AS_THE_RUN = "--set=runtime.precision=fastest"


def eval_model(folder, model, tokenizer, factors=None):
    return EvalModel(
        folder.name, longctx.Checkpoint.open(checkpoint_of(folder, model, tokenizer, factors)), RuntimeSettings()
    )


@pytest.fixture
def model():
    return stock(max_position_embeddings=WINDOW)


@pytest.fixture
def ctx(tmp_path, model, tokenizer, books):
    text = Splits(DataSettings(source=str(books)), tokenizer).test
    return EvalContext(eval_model(tmp_path / "base", model, tokenizer), text, 0, ResultCache())


@dataclass
class Reader:
    """In a decoder's place: it looks a fact up in the last `reach` tokens, and is confused by any beyond `clear`."""

    tokenizer: object
    reach: int = TARGET
    clear: int = TARGET
    by_name: bool = True
    ending: str = "."

    def read(self, document, tail, total):
        return torch.full((tail,), 3.0 if len(document) > self.clear else 2.0)

    def answers(self, document, questions, counts, stop, total):
        branches = [each if isinstance(each, Branch) else Branch(each) for each in questions]
        return [self._answer(document, *pair, total) for pair in zip(branches, counts, strict=True)]

    def _answer(self, document, branch, count, total):
        prompt = torch.cat([document, branch.ids])
        for low, high in branch.masked:
            prompt[low:high] = 0
        assert len(prompt) + count <= total
        text = self.tokenizer.decode(prompt[-self.reach :])
        name = re.findall(r"of the (\w+) is$", text)[0] if self.by_name else r"\w+"
        found = re.findall(rf"of the {name} is (\d+)", text)
        return self.tokenizer.encode(f" {found[0] if found else 'what'}{self.ending}")[:count]


def read_by(monkeypatch, ctx, reader):
    """A model that reads as `reader` does, beside a base that reads without fault."""
    longer = replace(ctx.base, label="long").under_yarn(TARGET)
    monkeypatch.setattr(EvalModel, "decoder", lambda self: reader if self is longer else Reader(reader.tokenizer))
    return longer


@pytest.mark.parametrize(
    ("flaw", "most"), [({"reach": WINDOW}, 10), ({"by_name": False}, 4), ({"ending": "7"}, 0)], ids=str
)
def test_recall_fails_a_model_that_sees_only_its_old_window_ignores_the_name_or_runs_on(
    monkeypatch, ctx, tokenizer, flaw, most
):
    result = recall.measure(read_by(monkeypatch, ctx, Reader(tokenizer, **flaw)), ctx, GateSettings(), TARGET)
    assert result.results[0]["correct"] <= most and "the base has 32/32" in result.failures[0]


def test_a_faultless_reader_passes_recall_and_far_loss(monkeypatch, ctx, tokenizer):
    longer = read_by(monkeypatch, ctx, Reader(tokenizer))
    result = recall.measure(longer, ctx, GateSettings(), TARGET)
    assert not result.failures and result.results[0]["by_depth"] == [[8, 8]] * 4
    assert not far_loss.measure(longer, ctx, GateSettings(), TARGET).failures


@pytest.mark.parametrize("accuracy", [0.3, 0.5, 0.8])
def test_recall_passes_an_equal_model_19_times_in_20_and_seldom_one_that_is_far_worse(accuracy):
    settings, counts = RecallSettings(), np.arange(97)
    assert settings.texts * settings.facts == 96
    needed = np.array([recall.fewest_right(base, 96, settings.min_ratio, settings.margin) for base in counts])
    equal, worse = (binom.pmf(counts, 96, accuracy) @ binom.sf(needed - 1, 96, p) for p in (accuracy, accuracy / 4))
    assert equal >= 0.95 and worse < 0.05


def test_far_loss_fails_a_model_that_far_tokens_confuse(monkeypatch, ctx, tokenizer):
    result = far_loss.measure(read_by(monkeypatch, ctx, Reader(tokenizer, clear=WINDOW)), ctx, GateSettings(), TARGET)
    assert result.results[0]["ratio"] == pytest.approx(torch.e) and "above 1.02" in result.failures[0]


def test_a_cropped_base_recalls_only_the_last_quarter(monkeypatch, ctx, tokenizer):
    read_by(monkeypatch, ctx, Reader(tokenizer))
    by_depth = recall.measure(replace(ctx.base, crops=True), ctx, GateSettings(), TARGET).results[0]["by_depth"]
    assert [right for right, _ in by_depth[:3]] == [0, 0, 0] and by_depth[3][0] > 0


def test_a_recall_document_is_exactly_its_length_and_asks_the_same_at_every_length(ctx, tokenizer):
    short, long = (passes.recall_document(tokenizer, ctx.text, length, 0, 1, 8) for length in (WINDOW, TARGET))
    assert len(long.ids) + max(len(each.ids) + each.room for each in long.questions) == TARGET
    assert [each.expected for each in short.questions] == [each.expected for each in long.questions]
    assert not re.search(r"\d", tokenizer.decode(long.ids[long.is_text]))


@pytest.mark.parametrize(
    ("length", "tokens", "sizes"),
    [
        (8192, 2e6, [1, 1, 1, 1]),
        (16_384, 2e6, [2, 2]),
        (32_768, 2e6, [4]),
        (256_000, 300_000, [4]),
        (8192, 20_000, [2, 2]),
        (2048, 5000, [1, 1]),
    ],
)
def test_sets_of_facts_share_a_text_where_a_prefill_is_costly_or_text_is_short(length, tokens, sizes):
    assert list(map(len, passes.sets_by_document(4, length, 2048, tokens))) == sizes


def test_a_question_in_a_shared_text_sees_just_the_facts_that_the_base_sees(ctx, tokenizer):
    shared = passes.recall_document(tokenizer, ctx.text, TARGET, 0, 0, 8, range(4))
    assert len(set(re.findall(r"number of the (\w+)", tokenizer.decode(shared.ids)))) == 32
    for index in range(4):
        alone, question = passes.recall_document(tokenizer, ctx.text, WINDOW, 0, index, 8), shared.questions[8 * index]
        seen = _written_out(torch.from_numpy(shared.ids), Branch(torch.from_numpy(question.ids), question.masked))
        facts = [re.findall(r"(\w+) is (\d+)", tokenizer.decode(ids)) for ids in (seen, alone.ids)]
        assert facts[0] == facts[1] and question.expected == facts[0][0][1]


def test_recall_never_reads_a_text_twice_and_says_when_it_asks_less(monkeypatch, ctx, tokenizer):
    ctx = replace(ctx, text=ctx.text.between(0, 3 * WINDOW))
    texts = [passes.recall_document(tokenizer, ctx.text, WINDOW, 0, index, 8) for index in range(3)]
    runs = [set(map(bytes, np.lib.stride_tricks.sliding_window_view(each.ids[each.is_text], 40))) for each in texts]
    assert len(set.union(*runs)) == sum(map(len, runs))
    result = recall.measure(read_by(monkeypatch, ctx, Reader(tokenizer)), ctx, GateSettings(), 3 * WINDOW)
    assert result.results[0]["trials"] == result.results[0]["base"]["trials"] == 24 and "only 3 of" in result.notes[0]


def test_far_loss_sets_each_of_its_blocks_against_the_window_that_ends_with_it(ctx, model):
    longer, length = ctx.base.under_yarn(TARGET), 4 * WINDOW
    (found,) = passes.passes(longer, ctx, length, 1, 8)
    (found["cropped"],) = far_loss.near_losses(longer, ctx, length, 1, 8)
    document = passes.recall_document(longer.checkpoint.tokenizer, ctx.text, length, 0, 0, 8)
    loaded, ids, size = longer.load(), torch.from_numpy(document.ids), WINDOW // 4
    near = len(ids) - 3 * WINDOW
    blocks = [loaded(Batch.of(ids[end - near : end])).nll[0, -size:] for end in (len(ids) - size, len(ids))]
    for key, losses in (("whole", loaded(Batch.of(ids)).nll[0, -2 * size :]), ("cropped", torch.cat(blocks))):
        assert found[key] == pytest.approx(losses[document.is_text[-2 * size :]].tolist(), abs=1e-3)


def test_recall_reads_no_near_window_and_a_stop_among_those_keeps_the_long_pass(monkeypatch, ctx, tokenizer):
    totals, stops = [], [KeyboardInterrupt]

    class Stopped(Reader):
        def read(self, document, tail, total):
            totals.append(total)
            if total == WINDOW and stops:
                raise stops.pop()
            return super().read(document, tail, total)

    longer = read_by(monkeypatch, ctx, Stopped(tokenizer))
    with pytest.raises(KeyboardInterrupt):
        far_loss.measure(longer, ctx, GateSettings(), TARGET)
    assert totals == [TARGET, WINDOW]
    recall.measure(longer, ctx, GateSettings(), TARGET)
    assert len(totals) == 2
    far_loss.measure(longer, ctx, GateSettings(), TARGET)
    assert totals[2:] == [WINDOW] * 2


def test_drift_passes_the_base_and_fails_a_model_that_has_moved(tmp_path, ctx, model, tokenizer):
    same = drift.measure(ctx.base, ctx, GateSettings(), TARGET)
    assert not same.failures and [(row["kl"], row["ratio"]) for row in same.results] == [(0, 1)] * 3
    model.lm_head.weight.data *= 1.5
    moved = drift.measure(eval_model(tmp_path / "moved", model, tokenizer), ctx, GateSettings(), TARGET)
    assert [row["kind"] for row in moved.results] == ["test text", "code", "technical prose"]
    assert len(moved.failures) == 3


def test_drift_scores_no_token_twice_however_many_windows_are_asked_for(ctx):
    ctx = replace(ctx, text=ctx.text.between(0, 200))
    result = drift.measure(ctx.base, ctx, GateSettings(drift={"length": 50, "windows": 9}), TARGET)
    assert [row["tokens"] for row in result.results] == [3 * 49, 9 * 49, 9 * 49]
    assert result.notes == ["The test text is long enough for only 3 of 9 short inputs."]


def test_drift_is_stock_transformers_loss_and_kl_under_the_served_factors(tmp_path, ctx, model, tokenizer):
    scaled = eval_model(tmp_path / "scaled", model, tokenizer, ramp(model))
    row = drift.measure(scaled, ctx, GateSettings(drift={"length": 50, "windows": 1}), TARGET).results[0]
    ids = drift._windows(ctx.text, 50, 1)[0].ids
    served, base = type(model).from_pretrained(tmp_path / "scaled")(ids, labels=ids), model(ids, labels=ids)
    own, expected = (each.logits[0, :-1].log_softmax(-1) for each in (served, base))
    assert row["ratio"] == pytest.approx((served.loss - base.loss).exp().item(), rel=1e-4)
    assert row["kl"] == pytest.approx((expected.exp() * (expected - own)).sum(-1).mean().item(), rel=1e-3)


def test_drift_fails_a_chat_model_that_no_longer_ends_its_turn(tmp_path, ctx, model, tokenizer):
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    model.model.embed_tokens.weight.data[:, 0] = 50  # every state is then the same, and one logit decides
    models = []
    for name, logit in (("stops", 9), ("rambles", -9)):
        model.lm_head.weight.data[chatty.eos_token_id, 0] = logit
        models.append(eval_model(tmp_path / name, model, chatty))
    ctx = replace(ctx, base=models[0])
    assert not drift.measure(models[0], ctx, GateSettings(), TARGET).failures
    failures = " ".join(drift.measure(models[1], ctx, GateSettings(), TARGET).failures)
    assert (
        "it ends 0 of 12 turns, and the base ends 12" in failures and "KL from the base on its own answers" in failures
    )


def scored(right, kl):
    trials = [{"length": 100, "correct": index < right} for index in range(32)]
    return [Result("recall", [], [], [], trials=trials), Result("drift", [{"kl": kl}], [], [])]


@pytest.mark.parametrize(
    ("right", "kl", "better", "words"),
    [
        (20, 0.01, True, "recalls more than free YaRN: 20 against 2 of 32"),
        (4, 0.01, False, "no better than free YaRN: 4 against 2 of 32, which could be chance"),
        (20, 0.2, False, "no closer to the base"),
    ],
)
def test_a_comparison_says_plainly_when_the_result_is_no_better(right, kl, better, words):
    judged = comparison.judge({"result": scored(right, kl), "YaRN": scored(2, 0.1), "base, cropped": scored(3, 0)}, 100)
    assert judged["better"] == better and words in " ".join(judged["conclusion"])


def test_compare_reuses_the_gate_and_reaches_the_report_and_the_card(cli, distilled, tiny_base, tmp_path):
    run = shutil.copytree(distilled, tmp_path / "run")
    found = cli("compare", "--run-dir", run, "--with", tiny_base, "--json").json
    gate = longctx.run_status(run)[-1].verdict.measurements
    assert found["table"][1][0] == "Gain on code at 1,536"
    assert found["table"][0] == ["", "base, cropped", "YaRN", "result", str(tiny_base)] and not found["better"]
    assert found["models"]["result"][2:] == gate[1:] and found["models"]["result"][0] == gate[0]
    cache = (run / "memo.json").stat().st_mtime_ns
    assert "no better than free YaRN" in cli("compare", "--run-dir", run).out
    assert (run / "memo.json").stat().st_mtime_ns == cache
    assert "no better than free YaRN" in longctx.write_report(run).read_text()
    assert cli("export", "--ckpt", run, "--out", tmp_path / "hf").code == 0
    assert "| Recall at 1,536 | 0/8 |" in (tmp_path / "hf" / "README.md").read_text()
    exported = cli("eval", "drift", "--ckpt", tmp_path / "hf", "--base", tiny_base, AS_THE_RUN, "--json").json
    assert exported["results"][1]["kl"] == pytest.approx(found["models"]["result"][-1]["results"][1]["kl"], rel=1e-3)


def test_compare_prices_only_what_the_gate_has_not_measured(distilled, monkeypatch):
    def check_evaluation(_config, _runtime, _length, work):
        raise StopIteration(work(Costs(None, 0)))

    def sides(_, gate, window):
        return len(enabled(gate)) * (window + 512)

    monkeypatch.setattr("longctx.plan.estimate.check_evaluation", check_evaluation)
    monkeypatch.setattr(Costs, "measurements", sides)
    yarn, base_and_result = 4 * 1536, 512 + 1536
    for flags, expected in [({}, yarn), ({"trials": 2}, yarn + 2 * base_and_result)]:
        with pytest.raises(StopIteration) as priced:
            longctx.compare_run(distilled, **flags)
        assert priced.value.value == expected


def test_eval_finds_the_base_and_the_held_out_text_of_a_run(cli, distilled, tiny_base):
    gate = {result["name"]: result["results"] for result in longctx.run_status(distilled)[-1].verdict.measurements}
    for name in ("recall", "far-loss"):
        found = cli("eval", name, "--ckpt", distilled, "--trials", 1, AS_THE_RUN, "--json").json
        assert found["results"] == gate[name.replace("-", "_")] and found["text"].endswith("(test)")
    assert "--base" in cli("eval", "drift", "--ckpt", tiny_base).err


def test_generate_equals_stock_transformers_and_never_cuts_its_input(cli, tmp_path, model, tokenizer):
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    folder = checkpoint_of(tmp_path / "ckpt", model, chatty, ramp(model))
    text = prose(0, 600).strip()
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command = ["generate", "--ckpt", folder, "--file", tmp_path / "a.txt", "--max-tokens", 5, "Who?", "--json"]
    found = cli(*command).json
    ids = chatty.apply_chat_template([{"role": "user", "content": f"{text}\n\nWho?"}], return_tensors="pt")["input_ids"]
    expected = type(model).from_pretrained(folder).generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    assert found["prompt_tokens"] == ids.shape[1] > WINDOW and found["text"] == chatty.decode(expected)
    (tmp_path / "a.txt").write_text(prose(0, 4000))
    assert "leaves no room" in cli(*command).err


def test_ruler_uses_the_harness_prompts_and_scoring(cli, tiny_base, tokenizer, monkeypatch):
    pytest.importorskip("lm_eval")
    command = ["eval", "ruler", "--ckpt", tiny_base, "--tasks", "niah_single_1", "--trials", 2, "--lengths", 1024]
    found = cli(*command, "--yarn", "--json").json
    assert [(row["task"], row["trials"], row["score"]) for row in found["results"]] == [
        ("niah_single_1", 2, 0),
        ("mean", 2, 0),
    ]
    request = harness.requests(tokenizer, "niah_single_1", 1024, 0, 2)[0]
    assert (
        request["prompt"].endswith("mentioned in the provided text is") and request["expected"][0] in request["prompt"]
    )
    ids = torch.tensor([tokenizer.encode(request["prompt"])])
    geometry = geometry_of((base := stock(max_position_embeddings=512)).config)
    served = stock_scaled(base, closed_forms(geometry, 1024)["YaRN"], target=1024)
    written = served.generate(ids, max_new_tokens=8, min_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert found["trials"][0]["answer"].startswith(tokenizer.decode(written).rstrip("\ufffd"))
    assert harness.score("it is 12 or 34", ["12", "56"]) == 0.5

    def finds(_decoder, prompt, *_):
        return tokenizer.encode(re.search(r"\d{7}", tokenizer.decode(prompt))[0])

    monkeypatch.setattr("longctx.model.decode.Decoder.__call__", finds)
    assert cli(*command, "--json").json["results"][0]["score"] == 1
    assert "--tasks takes" in cli(*command, "--tasks", "nothing").err
