"""A prompt has the tokens of its whole text, and an answer ends where stock `generate` ends it."""

import copy

import pytest
import torch
from support import stock
from transformers import AutoTokenizer

import longctx
from longctx.data.stops import stop_tokens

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
