import copy
import json
import os
import re
import resource
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import LAYERWISE, WINDOW, checkpoint_of, ours, ramp, stock, tokens
from test_families import UNLIKE
from test_large import loaded_adapter
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import longctx
from longctx.export import adapter, hf, verify
from longctx.export.hf import write_hf

CLOSE = {"atol": 3e-4, "rtol": 1e-3}


@pytest.fixture
def extended(tmp_path, tokenizer):
    def make(family="llama", **changes):
        base = stock(family, **changes)
        return base, checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base), ramp(base, 1.3))

    return make


@pytest.mark.parametrize("family", LAYERWISE)
@torch.no_grad()
def test_stock_transformers_computes_the_same_cached_or_not(extended, tmp_path, family):
    base, folder = extended(family, **({"rotary_emb_base": 500.0} if family == "gpt_neox" else {"rope_theta": 500.0}))
    in_keys = write_hf(longctx.Checkpoint.open(folder), tmp_path / "hf", torch.float32, two_sets=False)
    model, reference, batch = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), ours(base), tokens(WINDOW + 6)
    reference.install(ramp(base))
    expected = reference.logits(batch)
    assert_close(model(batch.ids).logits, expected, **CLOSE)
    assert_close(AutoModelForCausalLM.from_pretrained(folder)(batch.ids).logits, expected, **CLOSE)  # never unscaled
    options = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cached = model.generate(batch.ids[:, : WINDOW - 6], **options)
    assert_close(torch.stack(cached.logits, 1), model(cached.sequences).logits[:, WINDOW - 7 : -1], **CLOSE)

    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    scaling = config["rope_scaling"]
    assert config["rope_theta"] == 500 and "rope_parameters" not in config
    assert scaling["short_factor"] == scaling["long_factor"]
    # No engine meets a switch between sets, and one that reads no key for the scale derives 1.
    assert config["original_max_position_embeddings"] == config["max_position_embeddings"] == 128
    scales = {scaling.get(key, 1) for key in ("attention_factor", "short_mscale", "long_mscale")}
    assert (scales, in_keys) == (({1.2}, True) if family == "gpt_neox" else ({1}, False))
    assert family != "phi3" or len(scaling) == 3


def test_the_card_has_the_lineage_and_the_serving_command(cli, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "subprocess", subprocess)  # checked in a fresh process, as a user's export is
    done = cli("export", "--ckpt", finished, "--format", "hf", "--out", tmp_path / "my model", "--two-sets")
    assert done.code == 0 and "agrees at 48, 96, 97, 384 tokens" in done.out and "vLLM uses the long set" in done.out
    card = (tmp_path / "my model" / "README.md").read_text()
    assert "vllm serve 'my model' --max-model-len 384" in card
    assert re.findall(r"^\| (\S+) \| \d+ \| passed", card, re.M) == ["pretrain", "extend-384", "recover"]
    assert not list((tmp_path / "my model").glob("*.py"))
    assert "already exists" in cli("export", "--ckpt", finished, "--out", tmp_path / "my model").err


def test_an_engines_fault_with_the_family_is_told_and_on_the_card(cli, extended, tmp_path):
    done = cli("export", "--ckpt", extended("phi3")[1], "--out", tmp_path / "hf", "--two-sets")
    assert done.code == 0 and "transformers 5.20 or later" in done.out
    assert "transformers 5.20 or later" in (tmp_path / "hf" / "README.md").read_text()


def test_an_export_that_computes_something_else_is_not_kept(cli, extended, tmp_path, monkeypatch):
    real = hf._portable_rope
    monkeypatch.setattr(hf, "_portable_rope", lambda config: real(config) | {"rope_scaling": None})
    done = cli("export", "--ckpt", extended()[1], "--out", tmp_path / "hf")
    assert done.code == 2 and "was not kept" in done.err and [path.name for path in tmp_path.iterdir()] == ["ckpt"]


def test_the_default_precision_is_the_checkpoints_own_and_its_check_copies_no_model(tmp_path, tokenizer, monkeypatch):
    base = stock().to(torch.bfloat16)
    folder = checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base))
    reference = verify._reference(longctx.Checkpoint.open(folder), torch.bfloat16, False)
    assert {(p.dtype, p.device.type) for p in reference.parameters() if p.ndim > 1} == {(torch.bfloat16, "cpu")}
    monkeypatch.setattr("longctx.runtime.devices.device", lambda: torch.device("meta"))  # a device that holds nothing
    assert max(longctx.export_checkpoint(folder, tmp_path / "hf")["differences"].values()) < 0.02
    assert {tensor.dtype for tensor in load_file(tmp_path / "hf/model.safetensors").values()} == {torch.bfloat16}
    assert AutoConfig.from_pretrained(tmp_path / "hf").dtype == torch.bfloat16
    for dtype, stored in (("auto", "BF16"), ("float32", "F32")):
        longctx.export_checkpoint(folder, tmp_path / dtype, "gguf", dtype=dtype)
        assert {each.tensor_type.name for each in gguf.GGUFReader(tmp_path / dtype).tensors} == {stored, "F32"}


@pytest.mark.parametrize("format", ["hf", "adapter", "gguf", "ollama"])
def test_a_full_disk_or_a_name_that_is_not_utf8_gets_one_message(distilled, tmp_path, format):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(longctx.LongctxError, match="is not UTF-8"):
        longctx.export_checkpoint(distilled, tmp_path / os.fsdecode(b"caf\xe9"), format)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # writes fail as they do on a full disk
    try:
        with pytest.raises(longctx.LongctxError, match=r"Cannot write .*out: "):
            longctx.export_checkpoint(distilled, tmp_path / "out", format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "changes"), [("glm4", {"head_dim": 16}), ("deepseek_v3", UNLIKE["deepseek_v3"][1])])
def test_where_vllm_takes_no_free_factors_the_plan_and_the_export_ask_for_portable(
    cli, extended, tmp_path, family, changes
):
    base, folder = extended(family, **{"num_key_value_heads": 2} | changes)
    base.config.save_pretrained(tmp_path / "base")
    plan, advice = ["plan", "--model", tmp_path / "base", "--target", 128, "--recipe=adopt"], "run with --portable"
    assert advice in cli(*plan).out and advice not in cli(*plan, "--portable").out
    said = cli("export", "--ckpt", folder, "--out", tmp_path / "hf").out
    for text in (said, (tmp_path / "hf/README.md").read_text()):
        assert advice in text and "vllm serve" not in text and "MLX-LM ignores it" in text


@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "llama"])
@torch.no_grad()
def test_an_adapter_holds_changed_biases_and_opens_as_a_model(tmp_path, tokenizer, family):
    base, batch = stock(family), tokens(100)
    source, trained = checkpoint_of(tmp_path / "base", base, tokenizer), copy.deepcopy(base)
    for name, parameter in trained.named_parameters():
        parameter += (
            0.1 * torch.randn_like(parameter) * bool(re.search(r"\.0\..*\.([qko]_proj|query_key_value)\.", name))
        )
    result = longctx.Checkpoint.open(checkpoint_of(tmp_path / "ckpt", trained, tokenizer, ramp(base)))
    adapter.write_adapter(result, longctx.Checkpoint.open(source), tmp_path / "out", torch.float32)
    expected = result.load().logits(batch)
    assert_close(loaded_adapter(source, tmp_path / "out")(batch.ids).logits, expected, atol=2e-3, rtol=0)
    assert_close(longctx.Checkpoint.open(tmp_path / "out").load().logits(batch), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("change", ["none", "deleted", "retrained"])
def test_an_adapter_names_the_original_base_only_while_that_has_the_same_weights(tmp_path, tokenizer, change):
    own, model = longctx.Checkpoint.open(checkpoint_of(tmp_path / "own", stock(), tokenizer)), stock()
    model.model.norm.weight.data += change == "retrained"
    if change != "deleted":
        checkpoint_of(tmp_path / "base", model, tokenizer)
    found = adapter.public_base(own, str(tmp_path / "base"))
    assert (found and found.source) == (str(tmp_path / "base") if change == "none" else None)


def test_a_start_token_threshold_is_refused_or_dropped_at_a_measured_cost(cli, tmp_path, tokenizer, books):
    base = stock()
    folder = checkpoint_of(tmp_path / "ckpt", base, tokenizer, replace(ramp(base), start_tokens=16))
    command = ["export", "--ckpt", folder, "--format", "csv", "--out", tmp_path / "f.csv"]
    assert "--drop-start-tokens" in cli(*command).err
    before, after = re.search(
        r"from (\S+) to (\S+)", cli(*command, "--drop-start-tokens", "--data", books).out
    ).groups()
    assert before != after
    np.testing.assert_allclose(np.loadtxt(tmp_path / "f.csv"), ramp(base).factors)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_gguf_carries_the_factors_and_the_scale(extended, tmp_path, dtype):
    base, folder = extended()
    longctx.export_checkpoint(folder, tmp_path / "m.gguf", "gguf", dtype=dtype)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    np.testing.assert_allclose(stored["rope_freqs.weight"], ramp(base).factors, rtol=1e-6)
    queries = base.model.layers[0].self_attn.q_proj.weight.detach().numpy()
    np.testing.assert_allclose(stored["blk.0.attn_q.weight"][:4], 1.44 * queries[[0, 8, 1, 9]], rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(("family", "advice"), [("qwen2", "--portable"), ("gpt_neox", "--format hf export")])
def test_a_gguf_that_cannot_hold_the_model_says_what_does(cli, extended, tmp_path, family, advice):
    done = cli("export", "--ckpt", extended(family)[1], "--format", "gguf", "--out", tmp_path / "m.gguf")
    assert done.code == 2 and family in done.err and advice in done.err


def test_what_the_base_had_reaches_the_export_after_surgery(cli, recipe, books, tokenizer, tmp_path):
    model, base = stock(max_position_embeddings=96, num_key_value_heads=2), tmp_path / "base"
    model.generation_config.update(do_sample=True, temperature=0.6, max_length=96, eos_token_id=[0, 7])
    for part in (model, tokenizer):
        part.save_pretrained(base)
    for name in ("LICENSE", "preprocessor_config.json", "merges.txt"):
        (base / name).write_text("{}")
    changes = ["--set=model.kv_heads=1", "--until=extend-384"]
    assert (
        cli("run", "--recipe", recipe, "--model", base, "--data", books, "--run-dir", tmp_path / "run", *changes).code
        == 0
    )
    write_hf(longctx.Checkpoint.open(tmp_path / "run/extend-384/checkpoint"), tmp_path / "hf", torch.float32, False)
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (settings.temperature, settings.max_length, settings.eos_token_id) == (0.6, 384, [0, 7])
    assert {"LICENSE", "preprocessor_config.json", "merges.txt"} < {path.name for path in (tmp_path / "hf").iterdir()}
