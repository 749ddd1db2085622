import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import SIZES

import longctx
from longctx.config import recipes
from longctx.config.lengths import parse_count
from longctx.config.sections.runtime import RuntimeSettings
from longctx.runtime import devices


def test_help_and_status_do_not_import_torch(finished):
    for arguments in (["--help"], ["status", "--run-dir", finished], ["recipes", "list"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "longctx", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0 and " torch" not in done.stderr


def test_every_name_of_the_api_exists():
    assert all(callable(getattr(longctx, name)) for name in dir(longctx))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("256k", 256_000),
        ("256Ki", 262_144),
        ("2048K", 2_048_000),
        ("1.5M", 1_500_000),
        ("128,000", 128_000),
        ("4_096", 4096),
    ],
)
def test_lengths_are_exact(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["", "-5", "0", "1.5", "128.000", "1,5k", "1e9", "long", True])
def test_what_is_not_a_length_is_refused(text):
    with pytest.raises(ValueError, match="not a token count"):
        parse_count(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set extend.train.stpes=1", "unknown key extend.train.stpes. The nearest is extend.train.steps"),
        ("--set extned.train.lr=1", "The nearest is extend.train.lr"),
        ("--set extend.at.1k.trian.lr=1", "The nearest is extend.at.1000.train.lr"),
        ("--set extend.train.lr=nan", "extend.train.lr"),
        ("--set seed", "key=value"),
        ("--set model.config.hiden_size=8", "hiden_size is not a setting"),
        ("--set extend.targets=[96]", "not above the model's window of 96"),
        ("--set extend.targets=[999M]", "from 2 to 16,777,216"),
        ("--set extend.gate.trials=1000000", "10000"),
        ("--set extend.gate.suite=nothing", "No suite 'nothing'"),
        ("--set extend.train.window=full --set extend.targets=[100k]", "Too little text"),
        ("--set recover.train.overlap=400", "must be shorter than the window"),
        ("--set extend.train.skip_tokens=20", "too short"),
        ("--set pretrain.train.carry_windows=2", "needs a recurrent model"),
        ("--set data.encoding=klingon", "not an encoding"),
        ("--set logging.trackers=[nothing]", "no tracker 'nothing'"),
        ("--set finetune.data=./nowhere", "No data at"),
        ("--data ./nowhere", "No data at"),
        ("--model ./nowhere", "No checkpoint at"),
        ("--recipe nothing", "No recipe 'nothing'"),
        ("--recipe adopt", "--model"),
        ("--until extend-5k", "The stages are pretrain, extend-384, recover"),
    ],
)
def test_bad_settings_get_one_message_before_any_training(cli, recipe, books, tmp_path, arguments, message):
    done = cli("run", "--recipe", recipe, "--data", books, "--run-dir", tmp_path / "run", *arguments.split())
    assert done.code == 2 and message in done.err and done.err.count("Error:") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("passkey --lengths 10", "too few for passkey"),
        ("passkey --lengths 128,000", "commas separate lengths"),
        ("passkey --lengths 99M", "16,777,216"),
        ("passkey --lengths 16M", "GiB, and there are"),
        ("passkey --trials 0", "trials"),
        ("passkey --min-accuracy 90", "min_accuracy"),
        ("passkey --stride 4", "--stride does not apply"),
        ("passkey --set extend.train.lr=1", "no effect"),
        ("perplexity", "--data"),
        ("perplexity --data builtin --stride 0", "--stride"),
    ],
)
def test_a_bad_evaluation_is_refused(cli, finished, arguments, message, monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda: 4 * devices.GIB)
    done = cli("eval", *arguments.split(), "--ckpt", finished)
    assert done.code == 2 and message in done.err


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "longctx.json"])
def test_a_damaged_checkpoint_is_named(cli, finished, tmp_path, name):
    folder = shutil.copytree(finished / "recover" / "checkpoint", tmp_path / "ckpt")
    (folder / name).write_bytes((folder / name).read_bytes()[:99])
    done = cli("eval", "passkey", "--ckpt", folder)
    assert done.code == 2 and "damaged" in done.err and name in done.err
    (folder / "longctx.json").unlink()  # the same damage in a plain transformers folder
    assert cli("eval", "passkey", "--ckpt", folder, "--trials", 1).code == (3 if name == "longctx.json" else 2)


def test_a_newer_format_is_refused(cli, tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert "newer longctx" in cli("status", "--run-dir", tmp_path).err


def test_eval_prints_one_object_saves_the_answers_and_exits_3_below_the_threshold(cli, finished, books, tmp_path):
    suite = tmp_path / "mine.toml"
    suite.write_text((Path(__file__).parents[1] / "eval" / "multikey.toml").read_text().replace("keys = 4", "keys = 2"))
    done = cli(
        "eval",
        suite,
        "--ckpt",
        finished,
        "--lengths",
        "300,0.4k",
        "--trials",
        2,
        "--data",
        books,
        "--out",
        tmp_path / "r.json",
        "--json",
    )
    assert done.code == 3
    assert [(row["length"], row["trials"], row["correct"], row["accuracy"]) for row in done.json["results"]] == [
        (300, 2, 0, 0),
        (400, 2, 0, 0),
    ]
    assert all("answer" in trial for trial in json.loads((tmp_path / "r.json").read_text())["trials"])


def test_recipes_are_listed_copied_and_checked(cli, tmp_path):
    assert [row["name"] for row in cli("recipes", "list", "--json").json["recipes"]] == [
        "adopt",
        "cpu",
        "distil",
        "paper",
        "smoke",
    ]
    mine = tmp_path / "mine.toml"
    assert cli("recipes", "copy", "cpu", mine).code == 0 and cli("recipes", "copy", "cpu", mine).code == 2
    assert cli("recipes", "show", "cpu").out == mine.read_text()
    mine.write_bytes(mine.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert longctx.load_recipe(str(mine)) == longctx.load_recipe("cpu")
    mine.write_text("seed = \n")
    assert "line 1" in cli("recipes", "check", mine).err


def test_a_target_has_its_own_keys_and_a_new_budget_replaces_the_old():
    recipe = longctx.load_recipe("cpu", ["extend.at.256k.train.tokens=1M", "extend.train.lr=0.5"])
    first, second = (recipes.extension_at(recipe, target).train for target in (128_000, 256_000))
    assert (first.steps, first.lr, second.steps, second.tokens, second.lr) == (400, 0.5, None, 1_000_000, 0.5)


no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")


@no_gpu
@pytest.mark.parametrize(
    "asked",
    [
        "runtime.precision=fp16", "runtime.attention=flash", "runtime.offload_activations=true",
        "runtime.offload_cache=true", "runtime.pin_memory=true",
        "PARALLELISM_CONFIG_CP_SIZE=2",
    ],
)  # fmt: skip
def test_what_the_hardware_cannot_honour_is_refused(cli, recipe, tmp_path, monkeypatch, asked):
    if asked[0].isupper():
        monkeypatch.setenv(*asked.split("="))
    done = cli(
        "run", "--recipe", recipe, "--run-dir", tmp_path / "run", *(["--set", asked] if asked[0].islower() else [])
    )
    assert done.code == 2 and "needs a CUDA device" in done.err


@pytest.mark.parametrize(
    ("settings", "message"), [([], "weighted skips"), (["window=full", "isolate_documents=true"], "isolate_documents")]
)
def test_context_parallelism_refuses_what_needs_a_mask(cli, finished, tmp_path, monkeypatch, settings, message):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("extend-*", "recover"))
    monkeypatch.setattr(devices, "check", lambda _: "")
    monkeypatch.setenv("PARALLELISM_CONFIG_CP_SIZE", "2")
    done = cli("run", "--run-dir", run, *(f"--set=extend.train.{each}" for each in settings))
    assert done.code == 2 and f"cannot run {message}" in done.err


def test_a_broken_flash_attn_falls_back_to_sdpa_and_says_so(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(devices, "on_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(devices, "_import_flash", devices._import_flash.__wrapped__)
    assert "SDPA (flash-attn does not import: undefined symbol)" in devices.check(RuntimeSettings(precision="bf16"))


EIGHT_B = SIZES | {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip


def test_plan_counts_the_optimizer_and_its_advice_makes_the_run_fit(cli, tmp_path):
    (tmp_path / "8b.json").write_text(json.dumps(EIGHT_B))
    command = [
        "plan",
        "--model",
        tmp_path / "8b.json",
        "--target",
        "256k",
        "--set=extend.train.window=full",
        "--json",
        "--gpu-memory",
    ]
    small, large = (cli(*command, memory).json for memory in (24, 80))
    assert not small["fits"] and not large["fits"] and "No settings" in small["advice"][0]
    assert small["parts"]["optimizer"] == pytest.approx(8 * 8.03e9 / 2**30, rel=0.001)
    assert small["peak_gib"] == pytest.approx(sum(small["parts"].values()), abs=0.01)
    assert (
        "estimate" in large["advice"][0]
        and cli(*command, 80, *large["advice"][0].split("with: ")[1].split()).json["fits"]
    )
    assert cli(*command, 80, "--gpus", 8).json["parts"]["optimizer"] == pytest.approx(
        small["parts"]["optimizer"] / 8, rel=0.001
    )


def test_plan_knows_the_paper_models_cache():
    gate = longctx.plan_run("paper", target=2_048_000, gpu_memory=80).to_dict()["stages"][-1]
    assert gate["parts"]["cache"] == 187.5


def test_running_out_of_memory_ends_with_advice(cli, recipe, books, tmp_path, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("longctx.train.next_token.accumulate", overflow)
    done = cli("run", "--recipe", recipe, "--data", books, "--run-dir", tmp_path / "run")
    assert done.code == 2 and "Out of memory" in done.err and "--set runtime.checkpointing=true" in done.err


@pytest.mark.parametrize(
    "change", [f"steps={10**20}", f"tokens={10**20}", "epochs=1e20", f"distil.sample_rows={10**9}"]
)
def test_a_count_that_no_run_could_reach_is_refused_at_once(cli, start, change):
    refused = cli("run", *start, "--set", f"extend.train.{change}")
    assert refused.code == 2 and change.partition("=")[0] in refused.err and refused.err.count("\n") == 1


def test_a_folder_that_cannot_hold_a_model_is_refused_before_any_work(cli, start, tiny_base, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    for command in (["export", "--ckpt", tiny_base, "--out"], ["run", *start[:-1]]):
        sys.stderr.reconfigure(errors="backslashreplace")  # as Python's own is
        refused = cli(*command, odd)
        assert refused.code == 2 and "is not UTF-8" in refused.err and not list(odd.glob("*/*"))
