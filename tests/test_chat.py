import copy
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from support import checkpoint_of, prose, ramp, stock

from longctx import LongctxError
from longctx.config.sections.data import DataSettings
from longctx.data import survey
from longctx.data.splits import Splits
from longctx.examples.conversations import Conversations
from longctx.train import next_token

PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
EACH = "{% for m in messages %}<|open|>{{ m.role }}\nBODY<|shut|>\n{% endfor %}" + PROMPT
TEMPLATES = {
    "turn token": EACH.replace("BODY", "{{ m.content }}"),
    "trimmed": "{{ bos_token }}" + EACH.replace("BODY", "{{ m.content | trim }}"),
    "spaced": "{% for m in messages %}{% if m.role == 'user' %}Q {{ m.content }} A:{% else %} {{ m.content }} "
    "{{ eos_token }}{% endif %}{% endfor %}",
    "no prompt": "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}",
    "own mask": EACH.replace(
        "BODY",
        "{% if m.role == 'user' %}{{ m.content }}{% else %}So: {% generation %}{{ m.content }}{% endgeneration %}"
        "{% endif %}",
    ),
    "forgets thoughts": EACH.replace(
        "BODY", "{{ '(hm)' if loop.last and m.role != 'user' }}{{ m.content.split('|')[-1] }}"
    ),
    "tools": "{{ tools | tojson if tools }}"
    + EACH.replace(
        "BODY",
        "{{ m.reasoning_content or '' }}{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}"
        "{% endfor %}",
    ),
}
ASK, ANSWER = {"role": "user", "content": "the ship"}, {"role": "assistant", "content": "sailed"}


def templated(tokenizer, name="turn token"):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<|first|>", "additional_special_tokens": ["<|open|>", "<|shut|>"]})
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def prepared(tmp_path, tokenizer, rows, name="a.jsonl"):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    settings = DataSettings(source=str(tmp_path / name), column="messages")
    return Splits(settings, tokenizer, chat=True).for_evaluation()[0]


def scored(corpus, tokenizer):
    return [part["text"] for part in survey.marked(corpus, 0, tokenizer) if part["scored"]]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("turn token", ["sea|over <|shut|>", "sailed<|shut|>"]),
        ("trimmed", ["sea|over<|shut|>", "sailed<|shut|>"]),
        ("spaced", [" sea|over  <|endoftext|>", " sailed <|endoftext|>"]),
        ("no prompt", ["sea|over <|endoftext|>", "sailed<|endoftext|>"]),
        ("own mask", [" sea|over <|shut|>", " sailed<|shut|>"]),
        ("forgets thoughts", ["over <|shut|>", "(hm)sailed<|shut|>"]),
    ],
)
def test_the_tokens_are_the_templates_and_each_answer_is_scored_with_its_end(tmp_path, tokenizer, name, answers):
    tokenizer = templated(tokenizer, name)
    messages = [ASK, ANSWER | {"content": "sea|over "}, ASK | {"content": " sailed\n"}, ANSWER]
    corpus = prepared(tmp_path, tokenizer, [{"messages": messages}] * 2)
    row, expected = Conversations(corpus, 500).row(1), tokenizer.apply_chat_template(messages)["input_ids"]
    assert row.ids[0, : len(expected)].tolist() == expected and not row.weights[0, len(expected) :].any()
    assert corpus.sizes.tolist() == [len(expected)] * 2 and scored(corpus, tokenizer) == answers


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tools_calls_and_reasoning_reach_the_template_and_only_the_assistant_is_scored(tmp_path, tokenizer, name):
    tokenizer, tools = templated(tokenizer, "tools"), [{"type": "function", "function": {"name": "f"}}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    messages = [ASK, call, {"role": "tool", "content": "sea"}, ANSWER | {"reasoning_content": "hm "}, ANSWER]
    corpus = prepared(tmp_path, tokenizer, [{"messages": messages, "tools": tools}], name)
    assert survey.marked(corpus, 0, tokenizer)[0]["text"].startswith(json.dumps(tools))
    answers = ['{"name": "f", "arguments": {"a": 1}}', "hm sailed", "sailed"]
    assert scored(corpus, tokenizer) == [f"{answer}<|shut|>" for answer in answers]


def test_an_answer_that_comes_first_is_scored_and_one_of_weight_0_is_not(tmp_path, tokenizer):
    tokenizer, messages = templated(tokenizer), [ANSWER, ASK, ANSWER | {"content": "no", "weight": 0}]
    assert scored(prepared(tmp_path, tokenizer, [{"messages": messages}]), tokenizer) == ["sailed<|shut|>"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK | {"role": "Human"}, ANSWER | {"role": "gpt"}]},
        {"conversations": [{"from": "human", "value": "the ship"}, {"from": "gpt", "value": "sailed"}]},
        {"messages": json.dumps([ASK, ANSWER])},
        {"messages": [ASK | {"content": [{"type": "text", "text": "the ship"}]}, ANSWER], "prompt": "unused"},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": "the ship", "completion": "sailed"},
        {"instruction": "the ship", "input": "", "output": "sailed", "text": "unused"},
        {"Question": "the ship", "Answer": "sailed"},
        {"prompt": "the ship", "chosen": [ASK, ANSWER], "rejected": [ASK]},
    ],
)
def test_the_usual_layouts_give_the_same_conversation(tmp_path, tokenizer, row):
    tokenizer = templated(tokenizer)
    usual = prepared(tmp_path, tokenizer, [{"messages": [ASK, ANSWER]}], "b.jsonl")
    assert prepared(tmp_path, tokenizer, [row]).fingerprint == usual.fingerprint


def test_data_that_scores_nothing_is_refused(tmp_path, tokenizer):
    corpus = prepared(tmp_path, templated(tokenizer), [{"messages": [ASK, ANSWER | {"role": "oracle"}]}])
    with pytest.raises(LongctxError, match="no message has the assistant's role"):
        Conversations(corpus, 500)


def test_the_data_command_marks_what_a_conversation_scores(cli, tmp_path, tokenizer):
    base = checkpoint_of(tmp_path / "base", stock(vocab_size=410, max_position_embeddings=64), templated(tokenizer))
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'prompt': 'the ship', 'completion': 'sailed'})}\n" * 100)
    shown = cli("data", tmp_path / "a.jsonl", "--model", base).out
    assert "assistant\n⟦sailed<|shut|>⟧" in shown and "90 conversations train whole" in shown


@pytest.mark.parametrize("tied", [True, False])
def test_long_conversations_train_whole_and_lora_trains_the_token_that_ends_a_turn(
    cli, tmp_path, tokenizer, books, monkeypatch, tied
):
    tokenizer = templated(tokenizer)
    model = stock(vocab_size=403, max_position_embeddings=2048, tie_word_embeddings=tied)
    base = checkpoint_of(tmp_path / "base", model, tokenizer, ramp(model))
    chats = [[ASK | {"content": prose(seed, words)}, ANSWER] for seed in range(10) for words in (3, 4800, 9000)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    seen, real = [], next_token.accumulate
    monkeypatch.setattr(next_token, "accumulate", lambda *given: seen.extend(given[2]) or real(*given))
    changes = ["extend.targets=[]", "pretrain.gate.trials=1", f"finetune.data={tmp_path / 'a.jsonl'}"]
    changes += [f"finetune.train.{each}" for each in ("steps=4", "lora_rank=2", "lengths=[128]", "lr=0.01")]
    changes += ["finetune.gate.trials=1", "finetune.gate.min_accuracy=0"]
    flags = ["--model", base, "--data", books, "--run-dir", tmp_path / "run", *(f"--set={each}" for each in changes)]
    done = cli("run-stage", "finetune", *flags)
    assert done.code == 0 and "Left out: 9 that are longer than the window of 8,192" in done.err
    texts = [tokenizer.decode(ids) for batch in seen for ids in batch.ids]
    whole = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats[1::3]]
    assert any(text.startswith(each) for text in texts for each in whole)
    assert 6000 < max(batch.length for batch in seen if not batch.answer.any()) <= 8192
    tuned = tmp_path / "run/finetune/checkpoint"
    moved = load_file(tuned / "model.safetensors")["model.embed_tokens.weight"] != model.model.embed_tokens.weight
    assert torch.nonzero(moved.any(1))[:, 0].tolist() == tokenizer.convert_tokens_to_ids(["<|open|>", "<|shut|>"])
    stops = json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]
    assert stops == [0, tokenizer.convert_tokens_to_ids("<|shut|>")]
