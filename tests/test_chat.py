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
from longctx.data.chat import ChatEncoder
from longctx.data.layouts import Conversation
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
        {"contents": [{"role": "user", "parts": [{"text": "the ship"}]}, {"role": "model", "parts": ["sai", "led"]}]},
        {"messages": [ASK | {"role": "User:"}, ANSWER | {"weight": "1"}]},
        {"data": [{"messages": [ASK, ANSWER]}]},
        {"prompt": "the ship", "chosen": [ASK, ANSWER], "rejected": [ASK]},
    ],
)
def test_the_usual_layouts_give_the_same_conversation(tmp_path, tokenizer, row):
    tokenizer = templated(tokenizer)
    usual = prepared(tmp_path, tokenizer, [{"messages": [ASK, ANSWER]}], "b.jsonl")
    assert prepared(tmp_path, tokenizer, [row]).fingerprint == usual.fingerprint


@pytest.mark.parametrize("history", [[ASK, ANSWER], [["the ship", "sailed"]], [{"bot": "sailed", "user": "the ship"}]])
def test_a_history_keeps_its_words(tmp_path, tokenizer, history):
    tokenizer, row = templated(tokenizer), {"prompt": "the ship", "response": "sailed", "history": history}
    usual = prepared(tmp_path, tokenizer, [{"messages": [ASK, ANSWER] * 2}], "b.jsonl")
    assert prepared(tmp_path, tokenizer, [row]).fingerprint == usual.fingerprint


def test_exchanges_are_read_from_a_spreadsheets_csv(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("My chats;\nQuestion;Answer\nthe ship, then?;sailed\n")
    splits = Splits(DataSettings(source=str(tmp_path / "a.csv"), column="messages"), templated(tokenizer), chat=True)
    assert scored(splits.for_evaluation()[0], splits.tokenizer) == ["sailed<|shut|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASK, {"role": "assistant", "utterance": "sailed"}]}, "no content. It has: utterance"),
        ({"messages": [ASK, {"who": "bot", "content": "sailed"}]}, "no role. It has: who"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}]}, "not text, but: inlineData"),
        ({"prompt": "a", "response": "b", "history": ["the", "sea"]}, "history holds 'the'"),
        ({"messages": [ASK, ANSWER | {"weight": "n/a"}]}, "weight is 'n/a'"),
        ({"messages": [ASK, ANSWER | {"content": "the \ud83d"}]}, "row 1 holds half of a surrogate pair"),
    ],
)
def test_words_that_cannot_be_read_are_refused_by_their_key(tmp_path, tokenizer, row, message):
    with pytest.raises(LongctxError, match=message):
        prepared(tmp_path, templated(tokenizer), [row])


@pytest.mark.parametrize("name", ["turn token", "own mask"])
@pytest.mark.parametrize("change", [{"content": ""}, {"content": None}, {"content": " \n"}, {"weight": "0"}])
def test_an_empty_answer_never_trains(tmp_path, tokenizer, name, change):
    tokenizer = templated(tokenizer, name)
    (found,) = scored(prepared(tmp_path, tokenizer, [{"messages": [ASK, ANSWER | change, ASK, ANSWER]}]), tokenizer)
    assert found.endswith("sailed<|shut|>")


def test_the_work_on_a_conversation_grows_with_its_length_and_no_faster(tokenizer):
    class Counted(list):
        copied = 0

        def __getitem__(self, index):
            Counted.copied += len(range(len(self))[index]) if isinstance(index, slice) else 1
            return super().__getitem__(index)

    ChatEncoder(templated(tokenizer))(Conversation(Counted([ASK, ANSWER] * 200)), "here")
    assert 400 < Counted.copied < 10 * 400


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
    model = stock(vocab_size=403, max_position_embeddings=256, tie_word_embeddings=tied)
    base = checkpoint_of(tmp_path / "base", model, tokenizer, ramp(model))
    chats = [[ASK | {"content": prose(seed, words)}, ANSWER] for seed in range(10) for words in (3, 600, 1200)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    seen, real = [], next_token.accumulate
    monkeypatch.setattr(next_token, "accumulate", lambda *given: seen.extend(given[2]) or real(*given))
    changes = ["extend.targets=[]", "pretrain.gate.trials=1", f"finetune.data={tmp_path / 'a.jsonl'}"]
    changes += [f"finetune.train.{each}" for each in ("steps=4", "lora_rank=2", "lengths=[128]", "lr=0.01")]
    changes += ["finetune.gate.trials=1", "finetune.gate.min_accuracy=0"]
    flags = ["--model", base, "--data", books, "--run-dir", tmp_path / "run", *(f"--set={each}" for each in changes)]
    done = cli("run-stage", "finetune", *flags)
    assert done.code == 0 and "Left out: 9 that are longer than the window of 1,024" in done.err
    texts = [tokenizer.decode(ids) for batch in seen for ids in batch.ids]
    whole = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats[1::3]]
    assert any(text.startswith(each) for text in texts for each in whole)
    assert 700 < max(batch.length for batch in seen if not batch.answer.any()) <= 1024
    tuned = tmp_path / "run/finetune/checkpoint"
    moved = load_file(tuned / "model.safetensors")["model.embed_tokens.weight"] != model.model.embed_tokens.weight
    assert torch.nonzero(moved.any(1))[:, 0].tolist() == tokenizer.convert_tokens_to_ids(["<|open|>", "<|shut|>"])
    stops = json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]
    assert stops == [0, tokenizer.convert_tokens_to_ids("<|shut|>")]


@pytest.mark.parametrize("from_an_earlier_release", [False, True])
def test_conversations_that_read_differently_stop_only_a_stage_that_this_release_began(
    cli, tmp_path, books, tokenizer, interrupt, from_an_earlier_release
):
    tokenizer, model = templated(tokenizer), stock(vocab_size=403, max_position_embeddings=256)
    base, chats = checkpoint_of(tmp_path / "base", model, tokenizer, ramp(model)), tmp_path / "a.jsonl"
    chats.write_text("\n".join(json.dumps({"messages": [ASK | {"content": prose(n, 9)}, ANSWER]}) for n in range(40)))
    changes = ["extend.targets=[]", "pretrain.gate.trials=1", f"finetune.data={chats}", "finetune.train.steps=4"]
    changes += ["finetune.train.lengths=[128]", "finetune.gate.trials=1", "finetune.gate.min_accuracy=0"]
    command = ["run-stage", "finetune", "--run-dir", tmp_path / "run"]
    interrupt("finetune", "train", 2)
    assert cli(*command, "--model", base, "--data", books, *(f"--set={each}" for each in changes)).code == 130
    record = json.loads((path := tmp_path / "run/finetune/settings.json").read_text())
    record["data"][-1] = "as it was read then"
    if from_an_earlier_release:
        del record["chat_reading"]
    path.write_text(json.dumps(record))
    resumed = cli(*command)
    if from_an_earlier_release:
        assert resumed.code == 0 and "read differently" in resumed.err and "Resuming from" in resumed.err
    else:
        assert resumed.code == 2 and "its chat part differs" in resumed.err
