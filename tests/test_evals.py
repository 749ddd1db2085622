import copy
import math
import re

import numpy as np
import pytest
import torch
from support import TEMPLATE, checkpoint_of, prose, stock

import longctx
from longctx.config.suites import load_suite
from longctx.config.tables import bundled_names
from longctx.evals import retrieval
from longctx.evals.intervals import perplexity_interval, proportion_interval
from longctx.evals.planting import sentence_start
from longctx.evals.retrieval import Evaluator, Trial
from longctx.examples.needles import Prompter

SUITES = bundled_names("eval")
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def accuracy(tokenizer, suite, answer):
    """The score of a model that maps the prompt's text to `answer`'s."""
    evaluator, done = Evaluator(Prompter(tokenizer, load_suite(suite)), 0), []

    def generate(prompt, count, _stop):
        return tokenizer.encode(answer(tokenizer.decode(prompt)))[:count]

    evaluator.run_all(generate, retrieval.plan_trials(evaluator.prompter.suite, [600]), done)
    results, control = retrieval.tally(done)
    assert control["correct"] == 0
    return results[0]["accuracy"]


def first_number(text):
    return " " + "".join(re.findall(r"\d+", text)[:1])


def reader(text):
    """Solves every bundled suite from the prompt's words alone."""
    body, question = text.rsplit("\n", 1)
    if "variables" in question:
        chain = re.findall(r"\d+", question)[:1]
        for name, source in re.findall(r"Set (\w+) = (\w+)", body):
            chain += [name] * (source == chain[-1])
        return " " + ", ".join(chain[1:])
    found = re.findall(r"(\w+) is (\d+)", body)
    return " " + " and ".join(value for name, value in found if name in question)


@pytest.mark.parametrize("suite", SUITES)
def test_a_reader_scores_1_and_an_echo_0(tokenizer, suite):
    assert accuracy(tokenizer, suite, reader) == 1
    assert accuracy(tokenizer, suite, lambda prompt: prompt) == 0


def test_the_first_number_passes_passkey_and_fails_multikey(tokenizer):
    assert accuracy(tokenizer, "passkey", first_number) == 1
    assert accuracy(tokenizer, "multikey", first_number) < 0.5


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("chat", [False, True])
def test_the_prompt_and_the_answer_total_the_stated_tokens(tokenizer, suite, chat):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, tokenizer.bos_token, tokenizer.add_bos_token = TEMPLATE, "<|endoftext|>", True
    seen = []
    evaluator = Evaluator(Prompter(tokenizer, load_suite(suite), chat), 0)
    evaluator.run(lambda prompt, count, _: seen.extend([prompt, count]) or [], Trial(4001, 0, 0.5))
    prompt, count = seen
    assert len(prompt) + count == 4001 and count < 40
    assert tokenizer.decode(prompt).startswith("<user>" if chat else "<|endoftext|>")
    assert ("<assistant>The" in tokenizer.decode(prompt)) == chat


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        (" 48213.", True),
        ("48213", True),
        (": **48213**", True),
        (" 482130", False),
        (" 4821", False),
        (" 1 48213", False),
    ],
)
def test_decoded_text_is_compared(answer, right):
    assert retrieval.is_correct(load_suite("passkey"), answer, ["48213"]) == right


def test_depths_are_spread_evenly(tokenizer):
    evaluator = Evaluator(Prompter(tokenizer, load_suite("passkey")), 0)
    for trial in retrieval.plan_trials(evaluator.prompter.suite, [5000], 5)[3:]:
        prompt, task = evaluator.prompt(trial)
        text = tokenizer.decode(prompt)
        assert text.index(task.expected[0]) / len(text) == pytest.approx(trial.index / 4, abs=0.03)


@pytest.mark.parametrize(
    ("sentence", "stop"),
    [("春眠不觉晓", "。"), ("यह एक वाक्य है", "।"), ("هل هذه جملة", "؟"), ("Go", "!"), ("天地玄黄", "")],
    ids=["Chinese", "Hindi", "Arabic", "English", "no stop"],
)
def test_a_needle_goes_after_a_sentence_in_any_script_and_never_inside_a_character(tokenizer, sentence, stop):
    haystack = np.array(tokenizer.encode((sentence + stop) * 60))
    for place in range(100, 160):
        before = tokenizer.decode(haystack[: (at := sentence_start(tokenizer, haystack, place))])
        assert place - 60 < at <= place and "\ufffd" not in before and before.endswith(stop)


def test_a_chat_question_is_asked_after_an_opened_thought_is_closed(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = TEMPLATE.replace("<assistant>{%", "<assistant><think>\n{%")
    prompt, _ = Evaluator(Prompter(tokenizer, load_suite("passkey"), chat=True), 0).prompt(Trial(600, 0, 0.5))
    assert re.search(r"<think>\s*</think>\s*The pass key is$", tokenizer.decode(prompt))


def test_gate_keys_never_appear_in_training(tokenizer):
    prompter, rng = (
        Prompter(tokenizer, load_suite("passkey").model_copy(update={"digits": 4})),
        np.random.default_rng(0),
    )
    gate, training = ({prompter.task(rng, for_gate).expected[0] for _ in range(600)} for for_gate in (True, False))
    assert not gate & training


def test_a_gate_needs_its_accuracy_and_a_failing_control():
    suite = load_suite("passkey")
    assert (suite.trials_at(256_000), suite.trials_at(2_048_000), suite.min_accuracy) == (20, 10, 0.9)
    rows = [{"length": 9, "trials": 20, "correct": n, "accuracy": n / 20} for n in (18, 17)]
    assert retrieval.failures(rows[:1], {"correct": 0}, 0.9) == []
    assert len(retrieval.failures(rows, {"correct": 1}, 0.9)) == 2


def test_effective_length_is_relative_to_the_shortest():
    rows = [{"length": 2**i, "accuracy": a} for i, a in enumerate([0.8, 0.75, 0.68, 0.6])]
    assert retrieval.effective_length(rows) == 4
    assert retrieval.effective_length(rows[:1]) is None


@pytest.mark.parametrize(("accuracies", "effective"), [([0.05, 0.35], None), ([1, 0.2, 1], 1), ([0.5, 0.45], 2)])
def test_a_failing_start_or_a_gap_earns_no_effective_length(accuracies, effective):
    assert retrieval.effective_length([{"length": 2**i, "accuracy": a} for i, a in enumerate(accuracies)]) == effective


def test_intervals():
    assert proportion_interval(20, 20) == [0.8316, 1.0] and proportion_interval(5, 10) == [0.1871, 0.8129]
    assert perplexity_interval([1.0, 2.0, 3.0]) == pytest.approx([math.exp(2 - 2.4841), math.exp(2 + 2.4841)], rel=1e-3)


def test_perplexity_is_stock_transformers_own(tmp_path, tokenizer):
    model, text = stock(), prose(0, 90)
    checkpoint, ids = checkpoint_of(tmp_path / "model", model, tokenizer), torch.tensor([*tokenizer.encode(text), 0])
    (tmp_path / "a.txt").write_text(text)
    for stride in (None, 7):
        windows = ids.unfold(0, 32, stride or 32)
        (row,) = longctx.evaluate_perplexity(checkpoint, tmp_path / "a.txt", lengths=[32], stride=stride)["results"]
        assert row["tokens"] == 31 * len(windows)
        assert row["perplexity"] == pytest.approx(model(windows, labels=windows).loss.exp().item(), rel=1e-5)
    (row,) = longctx.evaluate_perplexity(checkpoint, tmp_path / "a.txt", max_windows=2, positions=5)["results"]
    assert (row["tokens"], row["sampled_positions"]) == (10, 5)
    with pytest.raises(longctx.LongctxError, match=rf"has {len(ids)} tokens.* needs 4,000"):
        longctx.evaluate_perplexity(checkpoint, tmp_path / "a.txt", lengths=["4k"])
