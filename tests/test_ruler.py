"""What longctx adds around lm-evaluation-harness."""

import pytest

import longctx
from longctx.evals import harness

nltk = pytest.importorskip("nltk")
pytest.importorskip("lm_eval")


def test_a_task_whose_prompts_fall_short_shows_their_true_length(tiny_base, tokenizer, monkeypatch):
    request = {"prompt": "the ship sailed", "room": 1, "expected": ["sea"]}
    monkeypatch.setattr(harness, "requests", lambda *_: [request])
    found = longctx.evaluate_ruler(tiny_base, tasks=["ruler_cwe"], trials=1)
    assert found["figures"][0]["label"] == f"ruler_cwe at 512 (prompts of {len(tokenizer.encode(request['prompt']))})"


def test_a_task_with_essays_fetches_its_sentence_splitter_whatever_ran_before(tokenizer, monkeypatch):
    fetched = []
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", fetched.append)
    for name in ("niah_single_2", "niah_multiquery"):
        with pytest.raises(longctx.LongctxError, match=f"{name} needs NLTK's punkt_tab"):
            harness.requests(tokenizer, name, 512, 0, 1)
    assert fetched == ["punkt_tab"] * 2
