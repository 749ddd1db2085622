"""The models that people bring: quantized, adapted, in another format, or with more than transformers loads."""

import copy
import io
import json

import peft
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from support import prose, stock, tokens
from test_families import QUICK
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import longctx
from longctx.config.sections.runtime import RuntimeSettings
from longctx.export.hf import write_hf
from longctx.phases.base import Base
from longctx.runner.sources import model_fingerprint
from longctx.store.checkpoint import save_checkpoint

IDS = tokens(20).ids


def saved(folder, *parts, **keys):
    for part in parts:
        part.save_pretrained(folder)
    if keys:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def adopted(source, folder):
    """The first checkpoint of a run."""
    base = Base.adopt(longctx.load_recipe("adopt", {"model.source": str(source)}), str(source))
    save_checkpoint(folder, base.weights("auto"), base.tokenizer, base.manifest)
    return folder


@torch.no_grad()
def assert_runs_and_exports_as(source, expected, tmp_path, **close):
    """Directly, and through a run's copy."""
    for index, each in enumerate((source, adopted(source, tmp_path / "copy"))):
        write_hf(longctx.Checkpoint.open(each), out := tmp_path / f"hf{index}", torch.float32, two_sets=False)
        assert "quantization_config" not in (out / "config.json").read_text() and not list(out.glob("adapter*"))
        assert_close(
            AutoModelForCausalLM.from_pretrained(out)(IDS).logits, expected, **close or {"atol": 1e-4, "rtol": 0}
        )


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_weights_are_dequantized(tmp_path, tokenizer, bits):
    exact = stock(hidden_size=64, intermediate_size=64, initializer_range=0.05)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    small = AutoModelForCausalLM.from_pretrained(
        saved(tmp_path / "exact", exact), quantization_config=settings, device_map="cpu"
    )
    source = saved(tmp_path / "small", small, tokenizer)
    assert_runs_and_exports_as(source, small(IDS).logits.float(), tmp_path, atol=0.05, rtol=0)
    assert longctx.Checkpoint.open(source).load(RuntimeSettings(frozen_weights="4bit")).model.is_quantized


def test_fp8_weights_are_dequantized_and_the_config_says_so(tmp_path, tokenizer):
    model, settings = stock(), {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    source, weights = saved(tmp_path / "fp8", model, tokenizer, quantization_config=settings), model.state_dict()
    for name, weight in [each for each in weights.items() if "_proj" in each[0]]:
        weights[name] = (8 * weight).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 8)
        weight.copy_(weights[name].float() / 8)
    save_file(weights, source / "model.safetensors")
    assert_runs_and_exports_as(source, model(IDS).logits, tmp_path)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized by gptq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantized by compressed-tensors"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "quantized by MLX"),
    ],
)
def test_other_quantizations_are_refused_by_name_before_any_work(cli, tmp_path, keys, named):
    done = cli("run", "--model", saved(tmp_path / "m", stock().config, **keys), "--run-dir", tmp_path / "run")
    assert done.code == 2 and named in done.err


@pytest.mark.parametrize(
    ("name", "said"), [("m.gguf", "GGUF format"), ("", "GGUF format"), ("model.bin", "Name the folder")]
)
def test_a_gguf_or_a_lone_file_is_named_as_such(cli, tmp_path, name, said):
    (tmp_path / (name or "m.gguf")).write_bytes(b"GGUF\xff")
    assert said in cli("plan", "--model", tmp_path / name).err


def lora(base, **options):
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows := options.pop("rows", None):
        model.resize_token_embeddings(rows, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | options)).eval()


@pytest.mark.parametrize("layout", ["alone", "beside merged weights", "beside its base", "new tokens", "tied head"])
def test_an_adapter_is_merged_into_its_base_once(tmp_path, tokenizer, layout):
    base = saved(tmp_path / "base", stock(tie_word_embeddings=True), tokenizer)
    model = lora(base, **{"new tokens": {"rows": 408}, "tied head": {"target_modules": ["lm_head"]}}.get(layout, {}))
    expected, source = model(IDS).logits, saved(base if layout == "beside its base" else tmp_path / "adapter", model)
    if layout == "beside merged weights":
        saved(source, model.merge_and_unload(), tokenizer)
    assert_runs_and_exports_as(source, expected, tmp_path)


def test_an_adapter_changes_with_its_base_and_names_one_that_is_gone(cli, tmp_path, tokenizer):
    source = saved(tmp_path / "adapter", lora(base := saved(tmp_path / "base", stock(), tokenizer)))
    before = model_fingerprint(str(source))
    saved(base, stock(initializer_range=0.1))
    assert model_fingerprint(str(source))["content"] != before["content"]
    base.rename(tmp_path / "moved")
    assert f"its base does not open. No checkpoint at {base}" in cli("plan", "--model", source).err


def test_an_adapter_of_another_model_is_refused(tmp_path, tokenizer):
    source = saved(tmp_path / "adapter", lora(base := saved(tmp_path / "base", stock(), tokenizer)))
    saved(base, stock(num_hidden_layers=3))
    with pytest.raises(longctx.LongctxError, match="missing adapter keys"):
        longctx.Checkpoint.open(source).weights()


def test_a_sentencepiece_model_serves_as_the_tokenizer(tmp_path):
    options = {"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    lines, proto = iter(prose(0, 500).splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=proto, **options)
    (saved(tmp_path, stock().config) / "tokenizer.model").write_bytes(proto.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    ours = longctx.Checkpoint.open(tmp_path).tokenizer.encode("the ship sailed", add_special_tokens=False)
    assert ours == sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode("the ship sailed")


def test_a_token_without_an_embedding_matters_only_where_it_is_used(cli, tmp_path, tokenizer, books):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    source = saved(tmp_path / "base", stock(vocab_size=len(tokenizer) - 1), tokenizer)
    checkpoint = longctx.Checkpoint.open(adopted(source, tmp_path / "copy"))
    assert checkpoint.config.vocab_size == len(tokenizer) - 1
    assert cli("export", "--ckpt", source, "--format", "gguf", "--out", tmp_path / "m.gguf").code == 0
    model, batch = checkpoint.load(), tokens(9)
    batch.ids.clamp_(max=len(tokenizer) - 2)
    assert model.logits(batch).isfinite().all()
    batch.ids[0, 3] = len(tokenizer) - 1
    with pytest.raises(longctx.LongctxError, match="uses the token <image>"):
        model.logits(batch)
    tokenizer.add_tokens(["naïve sea"])
    done = cli(
        "search", "--model", saved(source, tokenizer), "--target", 128, "--data", books, "--out", tmp_path / "a", *QUICK
    )
    assert "uses the token naïve sea" in done.err and not (tmp_path / "a.work").exists()
    assert longctx.Checkpoint.open(adopted(source, tmp_path / "grown")).config.vocab_size == len(tokenizer)


@pytest.mark.parametrize(
    ("family", "extra"), [("llama", "model.layers.2.eh_proj.weight"), ("qwen3_next", "mtp.fc.weight")]
)
def test_an_export_names_the_tensors_that_it_leaves_out(tmp_path, tokenizer, family, extra):
    source = saved(tmp_path / "base", stock(family), tokenizer, num_nextn_predict_layers=1)
    save_file(load_file(source / "model.safetensors") | {extra: torch.ones(2)}, source / "model.safetensors")
    for index, each in enumerate((source, adopted(source, tmp_path / "copy"))):
        note = longctx.export_checkpoint(each, out := tmp_path / str(index))["notes"][0]
        assert note.endswith(f"does not load: {extra.replace('eh_proj.weight', '*')}.")
        assert note in (out / "README.md").read_text()
        assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0
