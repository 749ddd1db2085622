import json
import re
import shutil
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from support import LAYERWISE, WINDOW, checkpoint_of, ours, prose, ramp, stock, tokens
from test_chat import templated
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import longctx
from longctx.export import hf
from longctx.export.hf import write_hf
from longctx.model.spec import geometry_of
from longctx.rope.portable import portable_factors

CLOSE = {"atol": 3e-4, "rtol": 1e-3}
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on PATH; conda-forge has a build of it"
)


@pytest.fixture
def extended(tmp_path, tokenizer):
    def make(family="llama", **changes):
        base = stock(family, **changes)
        return base, checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base), ramp(base, 1.3))

    return make


def known_fault(family):
    """Strict, so that the versions in the export's warning are checked from both sides."""
    fixed_in = Version({"phi3": "5.20", "gemma3_text": "5.21"}.get(family, "0"))
    faulty = Version(transformers.__version__) < fixed_in
    return pytest.param(
        family, marks=pytest.mark.xfail(faulty, reason=f"fixed in transformers {fixed_in}", strict=True)
    )


@pytest.mark.parametrize("family", [known_fault(family) for family in LAYERWISE])
@torch.no_grad()
def test_stock_transformers_computes_the_same_cached_or_not(extended, tmp_path, family):
    base, folder = extended(family, **({"rotary_emb_base": 500.0} if family == "gpt_neox" else {"rope_theta": 500.0}))
    write_hf(longctx.Checkpoint.open(folder), tmp_path / "hf", torch.float32, two_sets=False)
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
    assert (config["rope_theta"], config["original_max_position_embeddings"], config["max_position_embeddings"]) == (
        500,
        32,
        128,
    )
    assert scaling["short_factor"] == scaling["long_factor"] and "rope_parameters" not in config
    if family == "phi3":
        assert len(scaling) == 3
    else:
        assert scaling["attention_factor"] == scaling["short_mscale"] == scaling["long_mscale"] == 1.2


def test_the_card_has_the_lineage_and_the_serving_command(cli, finished, tmp_path):
    done = cli("export", "--ckpt", finished, "--format", "hf", "--out", tmp_path / "my model", "--two-sets")
    assert done.code == 0 and "agrees at 48, 96, 97, 384 tokens" in done.out and "vLLM uses the long set" in done.out
    card = (tmp_path / "my model" / "README.md").read_text()
    assert "vllm serve 'my model' --max-model-len 384" in card
    assert re.findall(r"^\| (\S+) \| \d+ \| passed", card, re.M) == ["pretrain", "extend-384", "recover"]
    assert not list((tmp_path / "my model").glob("*.py"))
    assert "already exists" in cli("export", "--ckpt", finished, "--out", tmp_path / "my model").err


def test_an_engines_fault_with_the_family_is_told_and_on_the_card(cli, extended, tmp_path):
    done = cli("export", "--ckpt", extended("phi3")[1], "--out", tmp_path / "hf")
    assert done.code == 0 and "transformers 5.20 or later" in done.out
    assert "transformers 5.20 or later" in (tmp_path / "hf" / "README.md").read_text()


def test_an_export_that_computes_something_else_is_not_kept(cli, extended, tmp_path, monkeypatch):
    real = hf._portable_rope
    monkeypatch.setattr(hf, "_portable_rope", lambda config: real(config) | {"rope_scaling": None})
    done = cli("export", "--ckpt", extended()[1], "--out", tmp_path / "hf")
    assert done.code == 2 and "was not kept" in done.err and [path.name for path in tmp_path.iterdir()] == ["ckpt"]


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
    keys = base.model.layers[0].self_attn.k_proj.weight.detach().numpy()
    np.testing.assert_allclose(stored["blk.0.attn_k.weight"][:4], 1.2 * keys[[0, 8, 1, 9]], rtol=0.01, atol=1e-4)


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


def test_the_token_that_ends_a_turn_stops_every_format(tmp_path, tokenizer):
    tokenizer, base = templated(tokenizer), stock(vocab_size=403)
    folder, shut = (
        checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base)),
        tokenizer.convert_tokens_to_ids("<|shut|>"),
    )
    (folder / "longctx.json").unlink()
    (folder / "generation_config.json").unlink()
    write_hf(longctx.Checkpoint.open(folder), tmp_path / "hf", torch.float32, two_sets=False)
    assert shut in transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id
    longctx.export_checkpoint(folder, tmp_path / "ollama", "ollama")
    assert gguf.GGUFReader(tmp_path / "ollama/model.gguf").fields["tokenizer.ggml.eot_token_id"].contents() == shut
    lines = (tmp_path / "ollama/Modelfile").read_text().splitlines()
    assert lines[:3] == ["FROM ./model.gguf", "PARAMETER num_ctx 128", 'PARAMETER stop "<|shut|>"']
    assert r'{{ if $last }}{{ "<|shut|>\n<|open|>assistant\n" }}' in lines[-1]


def trained_tokenizer(style):
    """Each way of splitting text that the GGUF export accepts."""
    bpe, special = Tokenizer(models.BPE(byte_fallback=style == "sentencepiece")), ["</s>", "<s>", "<unk>"]
    alphabet, byte_level = (
        pre_tokenizers.ByteLevel.alphabet(),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "llama3"),
    )
    if style == "sentencepiece":
        bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        alphabet, special = [], special + [f"<0x{byte:02X}>" for byte in range(256)]
    elif style == "llama3":
        pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])
    else:
        bpe.pre_tokenizer = byte_level
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(prose(0, 3000).splitlines(), trainer)
    rules = json.loads(bpe.to_str())
    rules["added_tokens"] = rules["added_tokens"][:3]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)), eos_token="</s>", bos_token="<s>", unk_token="<unk>"
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "style"),
    [
        *(("llama", style) for style in ("digits", "gpt2", "llama3", "sentencepiece")),
        *((family, "gpt2") for family in ("mistral", "phi3", "qwen2", "qwen3", "gemma3_text")),
    ],
)
@torch.no_grad()
def test_llama_cpp_gives_the_same_perplexity_beyond_the_original_window(tmp_path, tokenizer, family, style):
    sizes = {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 64, "initializer_range": 0.1}
    sizes |= {"original_max_position_embeddings": 64} if family == "phi3" else {}
    base = stock(
        family, **sizes | ({"query_pre_attn_scalar": 32, "initializer_range": 0.2} if "gemma" in family else {})
    )
    free = family in ("llama", "mistral", "phi3")
    factors = ramp(base) if free else portable_factors(geometry_of(base.config), 6.0, 48, 1.3)
    folder = checkpoint_of(
        tmp_path / "ckpt", base, tokenizer if style == "digits" else trained_tokenizer(style), factors
    )
    tokenizer, text = longctx.Checkpoint.open(folder).tokenizer, "In 18510, " + prose(5, 900).strip()
    longctx.export_checkpoint(folder, tmp_path / "m.gguf", "gguf")
    (tmp_path / "text.txt").write_text(text)
    command = [
        "llama-perplexity",
        "-m",
        tmp_path / "m.gguf",
        "-f",
        tmp_path / "text.txt",
        "-c",
        "256",
        "-b",
        "256",
        "--chunks",
        "2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    theirs, ids = (
        float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1]),
        torch.tensor(tokenizer.encode(text)[:512]).view(2, 256),
    )

    def second_half(model):
        return torch.nn.functional.cross_entropy(model(ids).logits[:, 128:-1].mT, ids[:, 129:]).exp().item()

    assert theirs == pytest.approx(second_half(AutoModelForCausalLM.from_pretrained(folder)), rel=0.005)
    assert theirs != pytest.approx(second_half(base), rel=0.005)
