"""Many trials for one prefill: spliced needles, cut caches, and a prefill that is stopped and resumed."""

import re
import shlex
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from support import checkpoint_of, ours, ramp, stock, tokens
from torch.testing import assert_close

import longctx
from longctx.config.suites import load_suite
from longctx.errors import Interrupted
from longctx.evals import retrieval
from longctx.evals.splicing import MARGIN, SplicingEvaluator
from longctx.examples.needles import Prompter
from longctx.model.branches import Branch
from longctx.model.cache import KeyValues
from longctx.model.decode import Decoder, _written_out
from longctx.model.saved_prefill import SavedPrefill
from longctx.runtime import signals
from longctx.store.verdict import Verdict

DOCUMENT, NEEDLE, SEQUEL = (tokens(length, seed=length).ids[0] for length in (60, 5, 8))
BRANCHES = [
    Branch(SEQUEL),
    Branch(SEQUEL, start=31),
    Branch(SEQUEL, ((2, 7),), splices=((4, NEEDLE),)),
    Branch(SEQUEL[:5], ((2, 7),), 50, ((0, NEEDLE[:2]), (20, NEEDLE), (27, NEEDLE), (45, NEEDLE))),
    Branch(SEQUEL, ((52, 55),), splices=((55, NEEDLE),)),
]


def by_a_dense_mask(model, branch):
    """Stock transformers on the document and then the branch, under the mask and positions that a splice means."""
    positions, starts = branch.places(len(DOCUMENT))
    positions, size = torch.cat([torch.arange(len(DOCUMENT)), positions]), len(DOCUMENT) + len(positions)
    seen = torch.ones(size, size, dtype=torch.bool).tril()
    seen[len(DOCUMENT) :, : len(DOCUMENT)] = torch.arange(len(DOCUMENT)) < starts[:, None]
    for low, high in [*branch.masked, *((at, at + len(ids)) for at, ids in branch.splices)]:
        seen[len(DOCUMENT) :, low:high] = False
    masks = {"full_attention": seen, "sliding_attention": seen & (positions[:, None] - positions < 8)}
    masks = {kind: torch.where(mask, 0.0, -torch.inf)[None, None] for kind, mask in masks.items()}
    mask = masks if model.config.model_type == "gemma3_text" else masks["full_attention"]
    logits = model(torch.cat([DOCUMENT, branch.tokens])[None], attention_mask=mask, position_ids=positions[None]).logits
    return F.cross_entropy(logits[0, -len(branch.ids) : -1], branch.ids[1:], reduction="none")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_a_spliced_needle_sees_the_text_before_its_depth_and_replaces_what_was_there(family):
    model = stock(family, max_position_embeddings=128)
    decoder = Decoder(ours(model, prefill_chunk=16))
    for branch, losses in zip(BRANCHES, decoder.losses(DOCUMENT, BRANCHES, 68), strict=True):
        assert_close(losses, by_a_dense_mask(model, branch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_cut_cache_or_a_needle_at_the_very_end_gives_the_whole_prompts_answer(family):
    model = ours(stock(family, max_position_embeddings=128), prefill_chunk=16)
    branches = [Branch(SEQUEL, start=31), Branch(SEQUEL[:3], splices=((55, NEEDLE),))]
    for branch, answer in zip(branches, Decoder(model).answers(DOCUMENT, branches, [6, 6], None, 74), strict=True):
        assert answer == Decoder(model)(_written_out(DOCUMENT, branch), 6)


@pytest.mark.parametrize("suite", ["passkey", "tracking"])
def test_every_spliced_trial_has_its_own_needles_at_its_depth_and_its_exact_length(tokenizer, suite):
    evaluator, decoder, done, calls = (
        SplicingEvaluator(Prompter(tokenizer, load_suite(suite)), 0),
        Decoder(ours(stock())),
        [],
        [],
    )

    def answers(document, branches, counts, _stop, total):
        calls.append(
            [(_written_out(document, each), each, count) for each, count in zip(branches, counts, strict=True)]
        )
        return [[] for _ in branches]

    decoder.answers = answers
    trials = retrieval.plan_trials(evaluator.prompter.suite, [2000, 5000], 5)[3:]
    evaluator.run_all(decoder, trials, done)
    assert len(calls) == 1 and [row["kind"] for row in done] == ["spliced"] * 5 + ["whole"] + ["spliced"] * 4
    assert calls[0][5][0].tolist() == evaluator.prompt(trials[5])[0].tolist() and trials[5].depth == 0
    keys = [tokenizer.decode(evaluator.draw(trial).needles[0]) for trial in trials]
    for trial, (prompt, branch, count) in zip(trials, calls[0], strict=True):
        assert branch.start + len(branch.ids) + count == trial.length
        own = torch.from_numpy(evaluator.prompt(trial)[0])
        for low, high in evaluator.document(evaluator.draw(trial))[1]:
            assert torch.equal(prompt[max(0, low - MARGIN) : high + MARGIN], own[max(0, low - MARGIN) : high + MARGIN])
        assert [key in tokenizer.decode(prompt) for key in keys] == [each is trial for each in trials]


def test_a_suite_costs_one_prefill_unless_whole_trials_are_asked_for(cli, tmp_path, tokenizer, monkeypatch):
    model, fed, feed = stock(max_position_embeddings=256), [], Decoder._feed
    monkeypatch.setattr(Decoder, "_feed", lambda *given, **named: fed.append(len(given[2])) or feed(*given, **named))
    folder = checkpoint_of(tmp_path / "model", model, tokenizer, ramp(model))
    command = ["eval", "passkey", "--ckpt", folder, "--lengths", "1000,4000", "--trials", 4, "--json"]
    spliced, prefilled = cli(*command).json, sum(fed)
    assert [(row["trials"], row["spliced"]) for row in spliced["results"]] == [(4, 4), (4, 3)]
    assert spliced["results"][0]["by_depth"] == [[0, 1]] * 4 and prefilled < 4000 + 3 * 512
    whole = cli(*command, "--whole-trials").json
    assert {row["kind"] for row in whole["trials"]} == {"whole"} and sum(fed) - prefilled > 3 * 4000
    assert whole["trials"][7] == spliced["trials"][7] and whole["trials"][7]["answer"]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("layers_done", "every", "damaged", "segments_kept"),
    [(4, 1e9, False, 2), (4, 0, False, 2), (4, 0, True, 1), (5, 1e9, False, 2), (5, 0, False, 2), (1, 0, False, 0)],
)
def test_a_signal_stops_a_prefill_within_a_layer_and_it_goes_on_from_its_last_whole_save(
    tmp_path, family, layers_done, every, damaged, segments_kept
):
    model, shares, seen = ours(stock(family, max_position_embeddings=128), prefill_chunk=16), [], []
    unbroken = Decoder(model)
    unbroken.report = shares.append
    expected = unbroken.losses(DOCUMENT, BRANCHES, 68)
    assert len(shares) == 4 * 2 and shares == sorted(shares) and shares[-1] == 1  # segments of two layers
    stopped = Decoder(model, SavedPrefill(tmp_path, "weights", every))
    stopped.report = lambda _: seen.append(1) or (len(seen) == layers_done and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted), signals.deferred():
        stopped.losses(DOCUMENT, BRANCHES, 68)
    assert len(seen) == layers_done
    if damaged:
        (max(tmp_path.iterdir()) / "1.pt").write_bytes(b"")
    for weights, skipped in (("other weights", 0), ("weights", 2 * segments_kept)):
        resumed, reported, done = Decoder(model, SavedPrefill(tmp_path, weights, 1e9)), [], [0, *shares][skipped]
        resumed.report = reported.append
        assert_close(resumed.losses(DOCUMENT, BRANCHES, 68), expected, atol=0, rtol=0)
        # Restored work is not progress, or the ETA would count it as done in no time.
        assert reported == pytest.approx([(share - done) / (1 - done) for share in shares[skipped:]])


def test_a_gate_that_a_signal_stops_in_a_prefill_resumes_there(cli, copied, monkeypatch):
    expected, safe_point = longctx.run_status(copied)[-1].verdict.trials, SavedPrefill.safe_point
    (copied / "recover" / "verdict.json").unlink()
    for snapshot in copied.glob("recover/state/gate-*"):
        shutil.rmtree(snapshot)

    def stopped(self, caches):
        if caches[0].length == 256:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGTERM)
        safe_point(self, caches)

    monkeypatch.setattr(SavedPrefill, "safe_point", stopped)
    assert cli("run", "--run-dir", copied, "--set=runtime.prefill_chunk=128").code == 143
    resumed = cli("run", "--run-dir", copied)
    assert resumed.code == 0 and "Resuming a prefill at token 256" in resumed.err
    assert longctx.run_status(copied)[-1].verdict.trials == expected and not list(copied.glob("*/state/prefills"))


def test_a_gate_that_only_spliced_misses_fail_gives_a_command_that_retries_them_whole(cli, copied):
    extend = ["run-stage", "extend", "--target", 768, "--no-finetune", "--run-dir", copied]
    hopeless = cli(*extend, "--set=extend.at.768.gate.trials=4", "--set=extend.at.768.gate.min_accuracy=1")
    assert hopeless.code == 3 and "whole_trials" not in hopeless.err  # its one whole trial has missed
    assert "train.steps" not in hopeless.err  # it does not train
    doubtful = cli(*extend, "--set=extend.at.768.gate.min_accuracy=0.75")
    retried = cli(*shlex.split(re.search(r"longctx (run[^:]*whole_trials=true)", doubtful.err)[1]))
    assert retried.code == 3 and "whole_trials=true" not in retried.err
    assert {trial["kind"] for trial in Verdict.read(copied / "extend-768").trials} == {"whole"}


def test_an_offloaded_cache_moves_no_more_often_for_many_questions_than_for_one(monkeypatch):
    model, moves, counts = ours(stock(), offload_cache=True), [], []
    for name in ("move", "contents_on"):
        real = getattr(KeyValues, name)
        monkeypatch.setattr(KeyValues, name, lambda *given, real=real: moves.append(1) or real(*given))
    for questions in (1, 400):
        Decoder(model).answers(DOCUMENT, [SEQUEL] * questions, [3] * questions, None, 71)
        Decoder(model).losses(DOCUMENT, [Branch(SEQUEL)] * questions, 71)
        counts.append(len(moves) - sum(counts))
    assert counts == [2 * (2 + 3 + 2 + 1)] * 2  # in each layer: both ways for a prefill, and once for each pass
