import json
import shutil
import signal
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file
from second_device import second_device
from support import (
    FAMILIES,
    KILLER,
    MAMBA,
    SIZES,
    TEMPLATE,
    checkpoint_of,
    outcome,
    prose,
    rows,
    states,
    stock,
    two_processes,
)

import longctx
from longctx.data.chat import ChatEncoder
from longctx.data.layouts import Conversation
from longctx.store.locks import lock


def test_a_finished_run_is_not_redone_and_ends_with_the_next_command(cli, copied):
    before = {path: path.stat().st_mtime_ns for path in copied.glob("*/**/*") if path.is_file()}
    again = cli("run", "--run-dir", copied)
    assert again.code == 0 and f"Next: longctx export --ckpt {copied}" in again.out
    assert "extend-384 passed" in cli("run-stage", "extend", "--target", 384, "--run-dir", copied).err
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert states(cli, copied) == dict.fromkeys(["pretrain", "extend-384", "recover"], "passed")


def test_the_verdict_records_what_was_run(finished):
    _, extended, recovered = (stage.verdict for stage in longctx.run_status(finished))
    assert extended.windows == {"search": "weighted", "train": "weighted", "gate": "full"}
    assert extended.checkpoint_digest == longctx.Checkpoint.open(finished / "extend-384" / "checkpoint").digest
    assert any("weaker" in note for note in extended.notes) and any(
        "retrieval examples" in note for note in extended.notes
    )
    assert set(recovered.perplexity) == {"base", "before_long", "before_short", "after_long", "after_short"}
    assert "passkey_accuracy" in rows(finished, "extend-384")[-1]
    assert all(
        json.loads(path.read_text())["format_version"] == 1
        for path in [*finished.glob("*.json"), *finished.glob("*/*.json")]
    )


@second_device()
def test_a_signal_in_any_phase_is_resumed_to_the_same_result(cli, start, finished, tmp_path, interrupt):
    stops = [
        ("pretrain", "train", 3),
        ("pretrain", "gate", 4),
        ("extend-384", "search", 15),
        ("extend-384", "train", 1),
    ]
    stops += [("recover", "search", 3), ("recover", "gate", 2)]
    for index, (stage, phase, step) in enumerate(stops):
        number = (signal.SIGINT, signal.SIGTERM)[index % 2]
        interrupt(stage, phase, step, number)
        assert cli("run", *start).code == 128 + number
        assert states(cli, tmp_path / "run")[stage] == "interrupted"
        assert (tmp_path / "run" / stage / "state" / f"{phase}-{step:08d}").is_dir()
    assert cli("run", "--run-dir", tmp_path / "run").code == 0
    assert outcome(tmp_path / "run") == outcome(finished)
    for ours, theirs in zip(longctx.run_status(tmp_path / "run"), longctx.run_status(finished), strict=True):
        assert ours.verdict.trials == theirs.verdict.trials


def test_sigkill_in_search_training_and_a_save_changes_nothing(cli, start, finished, tmp_path):
    for when in ("extend-384 search 15", "extend-384 train 5", "saving"):
        killed = subprocess.run(
            [sys.executable, "-c", KILLER, when, "run", *map(str, start)], capture_output=True, text=True
        )
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "Resuming from" in cli("run", *start).err
    assert outcome(tmp_path / "run") == outcome(finished)
    assert [row["step"] for row in rows(tmp_path / "run", "extend-384")] == [1, 2, 3, 4, 5, 6]


def test_two_processes_follow_one_and_resume_on_either(cli, recipe, books, tmp_path):
    command = ["run", "--recipe", recipe, "--data", books, "--set=model.config.attention_dropout=0.0", "--run-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    assert two_processes(tmp_path, "extend-384 train 3", *command, tmp_path / "two").returncode != 0
    shutil.copytree(tmp_path / "two", tmp_path / "two-then-one")
    resumed = two_processes(tmp_path, "never", *command, tmp_path / "two", "--json")
    assert resumed.returncode == 0 and json.loads(resumed.stdout)["stages"][-1]["state"] == "passed", resumed.stderr
    assert cli(*command, tmp_path / "two-then-one").code == 0
    for other in (tmp_path / "two", tmp_path / "two-then-one"):
        for stage in ("pretrain", "extend-384", "recover"):
            for key, tolerance in (("loss", 1e-4), ("grad_norm", 1e-3), ("lr", 0), ("tokens", 0)):
                expected = [row[key] for row in rows(tmp_path / "one", stage)]
                assert [row[key] for row in rows(other, stage)] == pytest.approx(expected, rel=tolerance, abs=0)
        assert outcome(other)[1]["factors"] == pytest.approx(outcome(tmp_path / "one")[1]["factors"], rel=1e-3)
        assert [len(s.verdict.trials) for s in longctx.run_status(other)] == [6, 6, 5]


def test_changed_text_is_refused_in_mid_stage(cli, recipe, books, tmp_path, interrupt):
    own = shutil.copytree(books, tmp_path / "books")
    interrupt("extend-384", "train", 2)
    cli("run", "--recipe", recipe, "--data", own, "--run-dir", tmp_path / "run")
    (own / "train" / "0.txt").write_text(prose(99, 900))
    assert "The text has changed" in cli("run", "--run-dir", tmp_path / "run").err


def test_resume_from_goes_back_and_keeps_what_it_outdates(cli, copied, finished):
    again = cli("run", "--run-dir", copied, "--resume-from", copied / "recover" / "state" / "train-00000002")
    assert again.code == 0 and "state/train-00000002" in again.err
    assert outcome(copied) == outcome(finished) == outcome(copied / "superseded" / "1")
    assert (
        "recover was built on"
        in cli("run", "--run-dir", copied, "--resume-from", "extend-384/state/train-00000004").err
    )
    assert "no snapshot" in cli("run", "--run-dir", copied, "--resume-from", "train-00000099").err


def test_a_second_process_is_refused(cli, start, tmp_path, interrupt):
    interrupt("pretrain", "train", 1)
    cli("run", *start)
    held = lock(tmp_path / "run")
    assert states(cli, tmp_path / "run")["pretrain"] == "running"
    refused = cli("run", *start)
    held.release()
    assert refused.code == 2 and "Another longctx process" in refused.err


def test_a_failed_gate_blocks_until_accepted_and_the_base_is_blamed(cli, start, tmp_path):
    real = ["--set=pretrain.gate.min_accuracy=0.9", "--set=extend.gate.min_accuracy=0.9"]
    for _ in range(2):
        assert cli("run", *start, *real).code == 3
    assert states(cli, tmp_path / "run") == {"pretrain": "failed", "extend-384": "pending", "recover": "pending"}
    assert "No stage of" in cli("eval", "passkey", "--ckpt", tmp_path / "run").err
    accepted = cli("run", *start, "--accept-failed-gate", "pretrain")
    assert accepted.code == 3 and "The base itself fails in its own window" in accepted.err
    (step,) = longctx.Checkpoint.open(tmp_path / "run" / "extend-384" / "checkpoint").manifest.lineage
    assert step["accepted_failed_gate"]


def test_recovery_fails_its_gate_on_short_input_perplexity(cli, copied):
    failed = cli("run", "--run-dir", copied, "--set", "recover.max_perplexity_ratio=0.1")
    assert failed.code == 3 and "short-input perplexity is" in failed.err


def test_extend_runs_earlier_stages_first_and_a_longer_one_outdates_recovery(cli, start, tmp_path):
    run = tmp_path / "run"
    first = cli("run-stage", "extend", "--target", "0.5Ki", "--no-finetune", *start)
    assert first.code == 0 and "512 tokens" in first.err and "comes after pretrain, extend-384" in first.err
    assert outcome(run, "extend-512")[0] == outcome(run, "extend-384")[0]
    assert cli("run-stage", "recover", "--run-dir", run).code == 0
    assert cli("run-stage", "extend", "--target", 20_000, "--no-finetune", "--run-dir", run).code == 0
    assert (
        json.loads((run / "extend-20000" / "search.json").read_text())["windows"]["report"] == "weighted"
    )  # too little text
    assert (
        cli("eval", "passkey", "--ckpt", run, "--lengths", 99, "--trials", 1, "--json")
        .json["checkpoint"]
        .endswith("20000/checkpoint")
    )
    assert cli("run", "--run-dir", run).code == 0
    assert longctx.run_status(run)[-1].verdict.window == 20_000


def test_any_suite_can_be_a_gate(cli, copied):
    settings = ["gate.suite=multikey", "gate.min_accuracy=0.9", "finetune=false"]
    options = [f"--set=extend.at.600.{each}" for each in settings]
    failed = cli("run-stage", "extend", "--target", 600, "--run-dir", copied, *options)
    assert failed.code == 3 and "multikey 0/3 at 600" in failed.out


def test_an_interrupted_extension_keeps_its_parent(cli, copied, interrupt):
    command = ["run-stage", "extend", "--no-finetune", "--run-dir", copied, "--target"]
    interrupt("extend-600", "search", 2)
    assert [cli(*command, target).code for target in (600, 500, 600)] == [130, 0, 0]
    assert "extend-384" in longctx.Checkpoint.open(copied / "extend-600" / "checkpoint").manifest.parent


def test_the_paper_recipe_runs_shrunk_on_pg19_shaped_parquet_and_resumes(cli, tmp_path, tokenizer, interrupt):
    for offset, split in enumerate(["train", "validation", "test"]):
        books = [
            {"short_book_title": "A", "publication_date": 1900, "url": "", "text": prose(offset * 9 + i, 300)}
            for i in range(4)
        ]
        (tmp_path / "pg19" / "data").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(books), tmp_path / "pg19" / "data" / f"{split}-00000-of-00001.parquet")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    shrunk = {
        "model.tokenizer": tmp_path / "tokenizer",
        "model.window": 96,
        "extend.targets": "[192,256]",
        "recover.max_perplexity_ratio": 2,
    }
    shrunk |= {
        f"model.config.{key}": SIZES[key]
        for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    }
    for stage in ("pretrain", "extend", "recover"):
        shrunk |= {
            f"{stage}.train.steps": 3,
            f"{stage}.train.batch_rows": 2,
            f"{stage}.gate.trials": 1,
            f"{stage}.gate.min_accuracy": 0,
        }
    for stage in ("extend", "recover"):
        shrunk |= {
            f"{stage}.search.{key}": 2
            for key in ("generations", "windows", "mutations", "crossovers", "select_windows", "report_windows")
        }
        shrunk |= {f"{stage}.search.population": 5}
    command = [
        "run",
        "--recipe",
        "paper",
        "--data",
        tmp_path / "pg19",
        *(f"--set={k}={v}" for k, v in shrunk.items()),
        "--run-dir",
    ]
    assert cli(*command, tmp_path / "whole").code == 0
    for stop in (("extend-192", "search", 13), ("extend-256", "train", 2)):
        interrupt(*stop)
        assert cli(*command, tmp_path / "broken").code == 130
    assert cli(*command, tmp_path / "broken").code == 0
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert longctx.run_status(tmp_path / "whole")[1].verdict.windows == dict.fromkeys(
        ["search", "train", "gate"], "full"
    )


def test_an_adopted_model_is_measured_not_gated(cli, start, tmp_path, tokenizer):
    model = stock("gpt_neox", max_position_embeddings=96).half()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    options = ["--model", tmp_path / "base", "--set=pretrain.gate.min_accuracy=0.9", "--set=extend.targets=[3x]"]
    done = cli("run", *start, *options, "--set=extend.train.lora_rank=2", "--until", "extend-288")
    assert done.code == 0 and "base measured: passkey 0/" in done.err
    assert outcome(tmp_path / "run", "pretrain")[0] == {
        k: v.tolist() for k, v in load_file(tmp_path / "base" / "model.safetensors").items()
    }
    tuned = load_file(tmp_path / "run" / "extend-288" / "checkpoint" / "model.safetensors")
    assert {str(tensor.dtype) for tensor in tuned.values()} == {"torch.float32"} and not any(
        "lora" in name for name in tuned
    )


def test_pretraining_goes_on_from_reshaped_weights_and_embeddings_grow(cli, start, tmp_path, tokenizer):
    base = checkpoint_of(
        tmp_path / "base", stock(max_position_embeddings=96, num_key_value_heads=2, vocab_size=200), tokenizer
    )
    changes = ["model.continue_pretraining=true", "model.drop_layers=0.5", "model.kv_heads=1"]
    done = cli("run-stage", "pretrain", *start, "--model", base, *(f"--set={change}" for change in changes))
    config = longctx.Checkpoint.open(tmp_path / "run" / "pretrain" / "checkpoint").config
    assert (config.num_hidden_layers, config.num_key_value_heads, config.vocab_size) == (1, 1, len(tokenizer))
    assert f"{7776 + 64 * len(tokenizer):,} parameters (7,776 without embeddings)" in done.err


def new_model(tmp_path, recipe, books, family, config):
    """The tiny recipe with another model, given as a config file."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **config}))
    lines = [line for line in recipe.read_text().splitlines() if not line.startswith("config =")]
    (tmp_path / "recipe.toml").write_text("\n".join(lines))
    return [
        "--recipe",
        tmp_path / "recipe.toml",
        "--data",
        books,
        "--run-dir",
        tmp_path / "run",
        f"--set=model.config_file={tmp_path}/config.json",
    ]


@pytest.mark.parametrize(
    ("family", "config", "carry"), [("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 2}, 1), ("mamba2", MAMBA, 2)]
)
def test_a_model_without_rope_is_a_measured_baseline_and_is_not_extended(
    cli, tmp_path, recipe, books, family, config, carry
):
    options = [*new_model(tmp_path, recipe, books, family, config), "--set=pretrain.gate.min_accuracy=0.9"]
    assert cli("run-stage", "pretrain", *options, f"--set=pretrain.train.carry_windows={carry}").code == 0
    logged = rows(tmp_path / "run", "pretrain")
    assert logged[-1]["loss"] < logged[0]["loss"] and logged[0]["tokens"] == 4 * 96 * carry
    assert longctx.run_status(tmp_path / "run")[0].verdict.outcome == "measured"
    assert cli("eval", "perplexity", "--ckpt", tmp_path / "run", "--data", books, "--max-windows", 1).code == 0
    refused = cli("run-stage", "extend", "--target", 384, *options)
    assert refused.code == 2 and "has no RoPE" in refused.err


def test_a_hybrid_with_rope_in_its_attention_layers_is_extended(cli, tmp_path, recipe, books):
    options = new_model(tmp_path, recipe, books, "qwen3_next", SIZES | FAMILIES["qwen3_next"])
    assert cli("run-stage", "extend", "--target", 384, *options).code == 0
    assert len(outcome(tmp_path / "run", "extend-384")[1]["factors"]) == 4
    assert cli("export", "--ckpt", tmp_path / "run", "--out", tmp_path / "hf").code == 0


PLUGIN = """
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
class Config(LlamaConfig):
    model_type = "plugged_in"
class Model(LlamaForCausalLM):
    config_class = Config
AutoConfig.register("plugged_in", Config)
AutoModelForCausalLM.register(Config, Model)
"""


def test_an_imported_package_registers_a_model_type(cli, start, tmp_path, monkeypatch):
    (tmp_path / "more_models.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    command = ["run-stage", "pretrain", *start, "--set=model.type=plugged_in"]
    assert "model.imports" in cli(*command).err
    assert cli(*command, "--set=model.imports=[more_models]").code == 0


def test_chat_tuning_scores_the_assistant_alone_and_is_gated_at_the_long_window(cli, copied, tmp_path):
    chats = [[{"role": "user", "content": prose(i, 9)}, {"role": "assistant", "content": "a"}] * 2 for i in range(60)]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    settings = {"data": tmp_path / "chat.jsonl", "train.steps": 2, "train.needle_share": 0.25, "gate.trials": 2}
    command = ["run-stage", "finetune", "--run-dir", copied, *(f"--set=finetune.{k}={v}" for k, v in settings.items())]
    assert "needs a chat template" in cli(*command).err
    failed = cli(*command, f"--set=finetune.chat_template={tmp_path}/template.jinja")
    assert failed.code == 3 and "accuracy at 384 tokens" in failed.err
    tokenizer = longctx.Checkpoint.open(copied / "finetune" / "checkpoint").tokenizer
    ids, mask = ChatEncoder(tokenizer)(Conversation(chats[0]), "a chat")
    assert tokenizer.decode(ids[mask]) == "a<|endoftext|>" * 2


def test_trackers_mirror_the_metrics_under_one_id_without_a_login(cli, start, tmp_path, interrupt, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from longctx import metrics

    with monkeypatch.context() as patch:
        patch.delenv("WANDB_MODE")
        assert metrics._wandb_mode() == "offline"
    logging = {
        "trackers": "[wandb,tensorboard]",
        "project": "proj-x",
        "entity": "team-y",
        "run_name": "name-z",
        "upload_checkpoint": "true",
    }
    command = ["run-stage", "pretrain", *start, *(f"--set=logging.{key}={value}" for key, value in logging.items())]
    interrupt("pretrain", "train", 3)
    assert cli(*command).code == 130
    stage = tmp_path / "run" / "pretrain"
    shutil.rmtree(stage / "state" / "train-00000003")  # as after a kill: step 3 is logged twice
    time.sleep(1)  # wandb names its folders by the second
    assert cli(*command).code == 0
    wandb.teardown()
    assert [row["step"] for row in rows(tmp_path / "run", "pretrain")] == [1, 2, 3, 4, 5, 6]
    first, second = sorted(stage.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    assert all(
        word in second.read_bytes()
        for word in (b"proj-x", b"team-y", b"name-z/pretrain", b"train/loss", b"model.safetensors")
    )
    assert b"model.safetensors" not in first.read_bytes()
    events = EventAccumulator(str(stage / "tensorboard" / "proj-x")).Reload().Scalars("train/loss")
    assert {event.step for event in events} == {1, 2, 3, 4, 5, 6}
