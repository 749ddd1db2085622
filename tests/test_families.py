"""Any RoPE model: the path that its check finds, portable factors, and a stated window."""

import json
import math

import pytest
import torch
from support import WINDOW, checkpoint_of, ours, ramp, stock, stock_scaled, tokens, with_gap
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import longctx
from longctx.export.hf import write_hf
from longctx.model import build, proof, stack
from longctx.model.decode import Decoder
from longctx.model.spec import geometry_of
from longctx.rope.baselines import covering_floors
from longctx.rope.geometry import window_of
from longctx.rope.portable import portable_start

HEADS = {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = HEADS | {"num_local_experts": 2, "num_experts_per_tok": 1}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": WINDOW // 2}
UNLIKE = {
    "mixtral": ("layers", EXPERTS | {"head_dim": None}),
    "qwen3_moe": ("layers", HEADS | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}),
    "olmo2": ("layers", {}),
    "olmo3": ("layers", SLIDING),
    "cohere": ("layers", {}),
    "granite": ("layers", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0}),
    "smollm3": ("layers", HEADS | {"no_rope_layers": [1, 0]}),
    "deepseek_v3": ("layers", LATENT | {"num_key_value_heads": 2, "rope_parameters": YARN | {"mscale_all_dim": 1.0}}),
    "qwen3_next": ("attention", {}),
    "gemma2": ("stock", HEADS | SLIDING),
    "gpt_oss": ("stock", EXPERTS | SLIDING | {"rope_parameters": YARN}),
    "falcon": ("stock", {}),
    "stablelm": ("stock", {"num_key_value_heads": 2}),
}
QUICK = ["--set=extend.search.generations=2", "--set=extend.search.gradient_steps=1", "--set=extend.search.windows=1"]


@pytest.mark.parametrize("family", UNLIKE)
@torch.no_grad()
def test_unlike_families_compute_and_decode_as_stock_does_beyond_the_old_window(family):
    path, changes = UNLIKE[family]
    base, batch = stock(family, **changes), tokens(3 * WINDOW)
    model, scaled = ours(base, prefill_chunk=40), stock_scaled(base, ramp(base))
    assert (model.spec.path, proof.without_effect(model), proof.unexportable(model, 128, False)) == (path, None, None)
    model.install(ramp(base))
    expected = scaled(batch.ids).logits
    assert_close(model.logits(batch), expected, atol=1e-3, rtol=1e-3)
    assert Decoder(model)(batch.ids[0], 1) == [int(expected[0, -1].argmax())]


def test_a_fast_path_that_differs_is_not_taken(monkeypatch):
    monkeypatch.setattr(stack.Stack, "embed", lambda self, ids: 1.5 * self.base.embed_tokens(ids))
    spec = ours(stock()).spec
    assert spec.path == "attention" and "come out otherwise" in spec.describe() and "chunked prefill" in spec.describe()


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("cohere2", SLIDING, "only its sliding layers use RoPE"),
        ("smollm3", HEADS | {"no_rope_layers": [0, 0]}, "do not depend on the RoPE"),
        ("falcon", {"alibi": True}, "has no RoPE"),
        ("gptj", {"rotary_dim": 8}, "fixed table"),
    ],
)
def test_where_factors_cannot_take_effect_the_true_reason_is_given(
    cli, tmp_path, tokenizer, books, family, changes, reason
):
    base = checkpoint_of(tmp_path / "base", stock(family, **changes), tokenizer)
    refused = cli("search", "--model", base, "--target", 128, "--data", books, "--out", tmp_path / "out")
    assert refused.code == 2 and reason in refused.err


def test_the_stock_path_says_what_it_costs_and_takes_plain_skips(cli, tmp_path, tokenizer, books):
    base = checkpoint_of(tmp_path / "base", stock("gemma2", **UNLIKE["gemma2"][1]), tokenizer)
    command = [
        "search",
        "--model",
        base,
        "--target",
        128,
        "--data",
        books,
        *QUICK,
        "--set=extend.search.skip_tokens=64",
    ]
    refused = cli(*command, "--out", tmp_path / "a", "--set=extend.search.window=weighted")
    assert refused.code == 2 and "cannot apply, since its attention takes softcap" in refused.err
    done = cli(*command, "--out", tmp_path / "a", "--json")
    assert done.json["windows"]["fit"] == "plain" and "That costs weighted skips" in done.err


def test_a_window_that_never_binds_leaves_weighted_skips_on():
    batch = with_gap(tokens(40), 10, 500, weighted=True)
    assert_close(ours(stock("mistral", sliding_window=9999)).logits(batch), ours(stock("mistral")).logits(batch))


def test_a_wrapped_text_model_is_extended_and_its_other_tower_exported(cli, tmp_path, tokenizer, books):
    text = stock("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 2.0}).config.to_dict()
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    model = build.new_model(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4), 0
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    assert (
        cli(
            "search", "--model", tmp_path / "base", "--target", 128, "--data", books, "--out", tmp_path / "a", *QUICK
        ).code
        == 0
    )
    assert cli("export", "--ckpt", tmp_path / "a", "--out", tmp_path / "hf").code == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert exported.config.text_config.max_position_embeddings == 128
    assert_close(exported.model.vision_tower.state_dict(), model.model.vision_tower.state_dict())
    assert portable_start(geometry_of(model.config), 128).portable == (8.0, 0)


def test_the_slow_pairs_are_those_of_the_bases_own_scaling():
    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    geometry = geometry_of(AutoConfig.for_model("llama", max_position_embeddings=131072, rope_parameters=scaling))
    assert covering_floors(geometry, 262144).index(2) == 39
    with pytest.raises(longctx.LongctxError, match="cannot be written as a yarn config"):
        portable_start(geometry, 262144)


def test_the_window_is_what_yarn_gives():
    scaling = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
    assert window_of(AutoConfig.for_model("qwen2", max_position_embeddings=32768, rope_parameters=scaling)) == 131072


def test_a_target_may_lie_below_the_stated_window(cli, tiny_base, books, tmp_path):
    flags = ["--base-window", 64, "--target", 256, "--data", books, "--out", tmp_path / "a", *QUICK]
    assert cli("search", "--model", tiny_base, *flags, "--json").json["baselines"]["PI"]["factors"][0] == 4


def test_a_model_is_extended_from_its_usable_window_to_its_stated_one(cli, recipe, tiny_base, books, tmp_path):
    command = [
        "run",
        "--recipe",
        recipe,
        "--model",
        tiny_base,
        "--target",
        512,
        "--data",
        books,
        "--run-dir",
        tmp_path / "run",
    ]
    assert (
        "--base-window" in cli(*command).err and "above the model's window" in cli(*command, "--base-window", "1k").err
    )
    done = cli(*command, "--base-window", 128, "--until", "extend-512")
    assert done.code == 0 and "The base's window is 128 tokens" in done.err
    result = longctx.Checkpoint.open(tmp_path / "run/extend-512/checkpoint")
    assert (result.manifest.base_window, geometry_of(result.config).window) == (128, 128)
    write_hf(result, tmp_path / "hf", torch.float32, two_sets=False)
    assert longctx.Checkpoint.open(tmp_path / "hf").manifest.window == 512


@pytest.mark.parametrize("changes", [{}, {"rope_parameters": YARN}], ids=["plain", "yarn"])
@torch.no_grad()
def test_a_portable_search_states_its_cost_and_exports_a_stock_yarn_config(cli, tmp_path, tokenizer, books, changes):
    base = checkpoint_of(tmp_path / "base", stock("qwen2", **changes), tokenizer)
    assert "needs a search or run with --portable" in cli("plan", "--model", base, "--target", 128).out
    assert "can be exported as GGUF" in cli("plan", "--model", base, "--target", 128, "--portable").out
    with torch.enable_grad():
        done = cli(
            "search", "--model", base, "--target", 128, "--data", books, "--out", tmp_path / "a", "--portable", *QUICK
        )
    assert done.code == 0 and "What --portable costs" in done.out and "free factors" in done.out
    result, batch = longctx.Checkpoint.open(tmp_path / "a"), tokens(128)
    write_hf(result, tmp_path / "hf", torch.float32, two_sets=False)
    scaling = json.loads((tmp_path / "hf/config.json").read_text())["rope_scaling"]
    assert scaling["rope_type"] == "yarn" and scaling["factor"] * scaling["original_max_position_embeddings"] >= 128
    assert scaling["attention_factor"] == pytest.approx(
        1 + 0.1 * math.log(scaling["factor"]), rel=1e-4
    )  # as engines derive it
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(batch.ids).logits,
        result.load().logits(batch),
        atol=1e-3,
        rtol=0,
    )
