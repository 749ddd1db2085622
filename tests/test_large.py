"""What a large model needs, tried on small ones and on configs."""

import json
import shutil
import weakref
from types import SimpleNamespace

import httpx
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file
from support import checkpoint_of, ours, ramp, rows, stock, tokens, two_processes, with_gap
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import longctx
from longctx.config.sections.runtime import RuntimeSettings
from longctx.export import shards
from longctx.export.hf import write_hf
from longctx.model import attention, build
from longctx.phases import training
from longctx.runtime import devices

SEVEN_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
SEVEN_B |= {"intermediate_size": 14336, "dtype": "bfloat16"}
SHAPES = {
    "llama": {"vocab_size": 128256, "max_position_embeddings": 131072},
    "qwen3": {
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 36,
        "intermediate_size": 12288,
    },
    "mistral": {"vocab_size": 32000, "max_position_embeddings": 32768, "sliding_window": 4096},
}
FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
}


def planned(tmp_path, family, target, memory):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | SEVEN_B | SHAPES[family]))
    return longctx.plan_run("distil", model=tmp_path / "config.json", target=target, gpu_memory=memory).to_dict()


@pytest.mark.parametrize(
    ("family", "target", "memory"), [("llama", "256k", 80), ("qwen3", "128k", 48), ("mistral", "32k", 24)]
)
def test_distil_plans_every_stage_of_a_7b_model_on_one_card(tmp_path, family, target, memory):
    plan = planned(tmp_path, family, target, memory)
    assert plan["fits"] and 40 < plan["disk_gib"] < 80 and 13 < plan["host_gib"] < 32 and plan["minutes"] > 1
    assert {row["stage"].partition("-")[0] for row in plan["stages"]} == {"pretrain", "extend", "recover"}
    assert "runtime.frozen_weights" not in plan["chosen"]
    assert ("--portable" in plan["notes"][-1]) == (family == "qwen3")


def test_distil_takes_four_bits_only_where_nothing_else_fits(tmp_path):
    plan = planned(tmp_path, "mistral", "32k", 14)
    assert plan["fits"] and plan["chosen"]["runtime.frozen_weights"] == "4bit" and "held in 4bit" in plan["notes"][1]


@pytest.mark.parametrize("short_of", ["disk", "memory"])
def test_a_run_that_cannot_fit_does_not_start_without_an_override(cli, start, tmp_path, monkeypatch, short_of):
    if short_of == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(devices, "total_memory", lambda: 0.3 * devices.GIB)
    refused = cli("run", *start)
    assert refused.code == 2 and f"GiB of {short_of}" in refused.err and not (tmp_path / "run").exists()
    assert cli("run", *start, "--until", "pretrain", "--set", "runtime.ignore_plan=true").code == 0


@pytest.mark.parametrize("held", ["fp32", "bf16"])
def test_one_model_is_alive_at_a_time(cli, distil_flags, tmp_path, monkeypatch, held):
    alive, counts, real = weakref.WeakSet(), [], build.auto_class

    def counted(config):
        def from_pretrained(*arguments, **options):
            counts.append(len(alive))
            model, found = real(config).from_pretrained(*arguments, **options)
            alive.update([model.model.layers[0].mlp.up_proj, model.lm_head])
            return model, found

        return SimpleNamespace(from_pretrained=from_pretrained, from_config=real(config).from_config)

    monkeypatch.setattr(build, "auto_class", counted)
    monkeypatch.setattr(build, "COLLECTED_FROM", 0)
    assert cli("run", *distil_flags, f"--set=runtime.frozen_weights={held}", "--run-dir", tmp_path / "run").code == 0
    assert len(counts) > 10 and not any(counts)


def loaded_adapter(base, folder):
    import peft

    model = AutoModelForCausalLM.from_pretrained(base, config=AutoConfig.from_pretrained(folder))
    return peft.PeftModel.from_pretrained(model, folder).eval()


@torch.no_grad()
def assert_adapter_gives_the_result(run, base, folder):
    longctx.export_checkpoint(run, folder, "adapter")
    result, batch = longctx.Checkpoint.open(longctx.run_status(run)[-1].checkpoint), tokens(600)
    assert_close(loaded_adapter(base, folder)(batch.ids).logits, result.load().logits(batch), atol=2e-3, rtol=0)
    return json.loads((folder / "adapter_config.json").read_text())


def test_a_lora_snapshot_holds_the_adapter_alone_and_it_exports_as_one(
    cli, recipe, tiny_base, books, tmp_path, interrupt
):
    changes = ["extend.train.lora_rank=2", "extend.targets=[1024]", "recover.enabled=false", "extend.gate.trials=1"]
    command = ["run", "--recipe", recipe, "--model", tiny_base, "--data", books, "--run-dir", tmp_path / "run"]
    interrupt("extend-1024", "train", 3)
    assert [cli(*command, *(f"--set={each}" for each in changes)).code for _ in range(2)] == [130, 0]
    snapshot = torch.load(next(tmp_path.glob("run/extend-1024/state/train-*/pytorch_model.bin")))
    assert snapshot and all("lora_" in name for name in snapshot)
    assert assert_adapter_gives_the_result(tmp_path / "run", tiny_base, tmp_path / "adapter")["r"] == 2


def test_distil_exports_as_an_adapter_and_full_training_does_not(cli, distilled, tiny_base, finished, tmp_path):
    config = assert_adapter_gives_the_result(distilled, tiny_base, tmp_path / "adapter")
    assert config["base_model_name_or_path"] == str(tiny_base)
    refused = cli("export", "--ckpt", finished, "--format", "adapter", "--out", tmp_path / "other")
    assert refused.code == 2 and "trained all weights" in refused.err


def test_distil_runs_on_four_bit_weights_and_merges_into_the_exact_ones(cli, distil_flags, tiny_base, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = [*distil_flags, "--set=runtime.frozen_weights=4bit", "--set=runtime.precision=fp32"]
    done = cli("run", *flags, "--run-dir", tmp_path / "run", "--until", "extend-1536")
    assert done.code == 0 and "held in 4bit" in done.err and "4-bit" in done.out
    before, after = (
        load_file(each / "model.safetensors") for each in (tiny_base, tmp_path / "run/extend-1536/checkpoint")
    )
    assert {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])} == {
        "q_proj",
        "k_proj",
    }


def test_bf16_weights_held_narrow_compute_as_in_fp32_and_export_in_shards(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("longctx.model.narrow._SLICE", 700)  # several slices of each matrix, the last a short one
    model, batch = stock().to(torch.bfloat16), tokens(100)
    checkpoint = longctx.Checkpoint.open(checkpoint_of(tmp_path / "ckpt", model, tokenizer, ramp(model)))
    narrow, wide = (checkpoint.load(RuntimeSettings(frozen_weights=held)) for held in ("bf16", "fp32"))
    assert narrow.decoder.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    genes = [each.rotary.install_genes(ramp(model)) for each in (narrow, wide)]
    slopes = [torch.autograd.grad(each(batch).loss, own)[0] for each, own in zip((narrow, wide), genes, strict=True)]
    assert_close(*(slope / slopes[1].norm() for slope in slopes), atol=1e-4, rtol=0)  # bf16 products would give 1e-2
    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    write_hf(checkpoint, tmp_path / "hf", torch.float32, two_sets=False)
    assert len(list(tmp_path.glob("hf/*.safetensors"))) > 2
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(batch.ids).logits, narrow.logits(batch), atol=1e-3, rtol=0
    )


def test_weighted_skips_keep_no_masks_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(attention, "_SHARED_MASK_KEYS", 64)
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 32)

    def kept(length):
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.update({x.data_ptr(): x.numel()}) or x, lambda x: x
        ):
            loss = ours(stock(), checkpointing=False)(with_gap(tokens(length), 10, 999, weighted=True)).loss
        loss.backward()
        return sum(sizes.values())

    assert kept(1024) < 2.05 * kept(512)


def test_a_gated_models_reason_is_shown(cli, monkeypatch):
    def refuse(*_, **__):
        response = httpx.Response(403, request=httpx.Request("GET", "http://hub.invalid"))
        raise OSError("gated") from GatedRepoError("403 Client Error.\n\nAccept the licence first.", response=response)

    monkeypatch.setattr(AutoConfig, "from_pretrained", refuse)
    assert "Accept the licence first." in cli("plan", "--model", "some/model").err


def test_fsdp2_on_two_processes_follows_one_through_a_kill_to_the_export(cli, recipe, books, tmp_path):
    command = ["run", "--recipe", recipe, "--data", books, "--set=model.config.attention_dropout=0.0", "--run-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    killed = two_processes(tmp_path, "extend-384 train 3", *command, tmp_path / "two", **FSDP2)
    assert list(tmp_path.glob("two/extend-384/state/train-*/pytorch_model_fsdp_0")), killed.stderr[-3000:]
    resumed = two_processes(tmp_path, "never", *command, tmp_path / "two", **FSDP2)
    assert resumed.returncode == 0 and "Resuming from" in resumed.stderr, resumed.stderr[-3000:]
    for stage in ("pretrain", "extend-384", "recover"):
        one, two = ([row["loss"] for row in rows(tmp_path / name, stage)] for name in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
    for name in ("one", "two"):
        longctx.export_checkpoint(tmp_path / name, tmp_path / f"{name}-hf")
    one, two = (load_file(tmp_path / f"{name}-hf/model.safetensors") for name in ("one", "two"))
    assert max(float((one[name] - two[name]).norm() / one[name].norm()) for name in one) < 1e-3


def test_a_process_that_receives_its_shards_loads_no_wide_copy(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("longctx.runtime.processes.is_main", lambda: False)
    for name, value in FSDP2.items():
        monkeypatch.setenv(name, value)
    parent = longctx.Checkpoint.open(checkpoint_of(tmp_path / "ckpt", stock().to(torch.bfloat16), tokenizer))
    assert training.start_from(None, parent).dtype == torch.bfloat16


def test_lora_trains_on_a_frozen_base_in_bf16(cli, recipe, tokenizer, books, tmp_path):
    base = checkpoint_of(tmp_path / "base", stock(max_position_embeddings=96).to(torch.bfloat16), tokenizer)
    changes = ["--set=extend.train.lora_rank=2", "--set=runtime.frozen_weights=bf16", "--set=extend.train.lr=0.02"]
    command = ["run", "--recipe", recipe, "--model", base, "--data", books, "--run-dir", tmp_path / "run", *changes]
    assert cli(*command, "--until=extend-384").code == 0
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (
        load_file(each / "model.safetensors")[name] for each in (base, tmp_path / "run/extend-384/checkpoint")
    )
    assert after.dtype == torch.bfloat16 and not torch.equal(before, after)
