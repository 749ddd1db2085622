"""A prompt has the tokens of its whole text, and an answer ends where stock `generate` ends it."""

import copy
import os
import string
from argparse import Namespace

import numpy as np
import pytest
import torch
from support import TEMPLATE, ours, prose, stock
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import longctx
from longctx.config.sections.train import TrainSettings
from longctx.config.suites import load_suite
from longctx.data.prompt_tokens import encode_prompt, encode_questions
from longctx.data.stops import stop_tokens
from longctx.data.tokenizer import encode
from longctx.examples import prompts
from longctx.examples.needles import Prompter
from longctx.phases import distilling

SPACED = "{{ bos_token }}{% for m in messages %}[Q] {{ m.content }} [/Q]{% endfor %}"
ROLES_ALONE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)


def with_roles(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>", "<|assistant|>"]})
    tokenizer.chat_template = ROLES_ALONE
    return tokenizer


@pytest.mark.parametrize("stated_in", ["generation_config.json", "config.json"])
def test_generate_stops_where_stock_transformers_does(tmp_path, tokenizer, stated_in):
    ids = torch.tensor([tokenizer.encode("the ship")])
    written = stock().generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
    for part in (stock(eos_token_id=[0, written[3]]), tokenizer):
        part.save_pretrained(tmp_path)
    if stated_in == "config.json":
        (tmp_path / "generation_config.json").unlink()
    assert stop_tokens(AutoTokenizer.from_pretrained(tmp_path)) == [0, written[3]]
    found = longctx.generate(tmp_path, "the ship", max_tokens=6)
    assert found["stopped"] and found["text"] == tokenizer.decode(written[: written.index(written[3])])


def test_where_a_template_closes_no_turn_the_next_role_ends_it(tokenizer):
    tokenizer = with_roles(tokenizer)
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == ["<|endoftext|>", "<|user|>"]


@pytest.fixture(scope="module", params=["bytes", "metaspace", "prepend"])
def any_kind(request):
    """Byte-level with Llama 3's joining of a stop and a line break, or SentencePiece in its new and its old form."""
    rules = Tokenizer(models.BPE(unk_token="<unk>"))
    if request.param == "bytes":
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\d| ?[^\s\p{L}\d]+\n*|\s+"), "isolated")
        rules.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif request.param == "metaspace":
        rules.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        rules.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        rules.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    rules.decoder = decoders.ByteLevel() if request.param == "bytes" else decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "<go>", "</s>"], show_progress=False)
    rules.train_from_iterator([prose(0, 500) + string.printable, "the sea.\n\n" * 50], trainer)
    rules.post_processor = processors.TemplateProcessing("<s> <go> $A", special_tokens=[("<s>", 1), ("<go>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=rules, bos_token="<s>", eos_token="</s>", chat_template=SPACED)


def stock_tokens(tokenizer, text, in_chat):
    if not in_chat:
        return tokenizer.encode(text)
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("in_chat", [False, True])
def test_a_prompt_has_the_tokens_of_its_whole_text(any_kind, in_chat):
    document, questions = f"{prose(1, 90)}the sea.", ["\n\nWhat is it?", "\n\nFind the ship."]
    head, middle, tails = encode_questions(any_kind, document, questions, in_chat)
    for question, tail in zip(questions, tails, strict=True):
        expected = stock_tokens(any_kind, document + question, in_chat)
        assert encode_prompt(any_kind, document + question, in_chat).tolist() == expected == [*head, *middle, *tail]
    assert any_kind.decode(head).replace(" ", "") == ("<s>[Q]" if in_chat else "<s><go>")


def test_text_that_follows_other_text_gains_no_space(any_kind):
    parts = [encode_prompt(any_kind, "the ship"), encode(any_kind, " sailed"), encode(any_kind, "\nWhat")]
    assert np.concatenate(parts).tolist() == any_kind.encode("the ship sailed\nWhat")


def test_a_users_words_that_spell_a_special_token_stay_text(any_kind):
    ids = encode_prompt(any_kind, "the </s> ship", in_chat=True).tolist()
    assert ids[0] == any_kind.bos_token_id and any_kind.eos_token_id not in ids
    assert any_kind.decode(ids).endswith("[Q] the </s> ship [/Q]")


@pytest.mark.parametrize(
    ("opening", "closed"),
    [
        ("<think>\n", "<think>\n</think>\n\n"),
        ("[THINK]", "[THINK][/THINK]\n\n"),
        ("<|begin_of_thought|>", "<|begin_of_thought|><|end_of_thought|>\n\n"),
        ("<|START_THINKING|>", "<|START_THINKING|><|END_THINKING|>\n\n"),
        ("{{ '<think></think>' if enable_thinking is false }}", "<think></think>"),
    ],
)
def test_an_evaluation_asks_outside_the_thought_that_a_template_opens(tokenizer, opening, closed):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = f"{TEMPLATE}<bot>{opening}{{{{ '' }}}}"
    task = Prompter(tokenizer, load_suite("passkey"), chat=True).task(np.random.default_rng(0), for_gate=True)
    assert tokenizer.decode(task.tail).endswith(f"<bot>{closed}The pass key is")
    assert encode_prompt(tokenizer, "Hi", True, thinking=True).tolist() == stock_tokens(tokenizer, "Hi", True)


@pytest.mark.parametrize(("row", "written"), [(512, 16), (64, None)])
def test_the_bases_own_texts_have_room_beyond_a_long_system_prompt(tmp_path, tokenizer, capsys, row, written):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = prose(0, 100) + TEMPLATE
    train = TrainSettings(skip_tokens=row, distil={"sample_rows": 2, "sample_tokens": 32})
    base = Namespace(manifest=Namespace(window=512), digest="base")
    ctx = Namespace(settings=Namespace(train=train), recipe=Namespace(seed=0), tokenizer=tokenizer, base=base)
    ctx.stage, ctx.folder = "extend", tmp_path / "extend"
    samples = distilling.own_samples(ctx, ours(stock(max_position_embeddings=512)))
    if written:
        assert samples.shape == (2, max(map(len, prompts.for_training(tokenizer, 2))) + written)
    else:
        assert not len(samples) and "leaves no room for an answer" in capsys.readouterr().err


def test_a_prompt_that_is_not_utf_8_gets_one_message(cli, tiny_base):
    refused = cli("generate", "--ckpt", tiny_base, os.fsdecode(b"caf\xe9"))
    assert refused.code == 2 and "a byte that is not UTF-8" in refused.err
