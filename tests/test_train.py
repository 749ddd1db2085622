import math
from dataclasses import replace

import pytest
import torch
from support import gradients, ours, stock, tokens
from torch.testing import assert_close

from longctx import LongctxError
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.metrics import Metrics, read_rows
from longctx.runtime import devices
from longctx.store.snapshots import damage, snapshots_in
from longctx.train.next_token import train
from longctx.train.parameters import choose_trainable, merged, new_optimizer
from longctx.train.schedule import learning_rate
from longctx.train.step import accumulate, own_share, padded

STEPS = [[tokens(16, seed=2 * step), tokens(12, seed=2 * step + 1)] for step in range(6)]


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def trained(steps=STEPS, runtime=None, folder=None, validate=None, metrics=None, **settings):
    model = ours(stock(), **(runtime or {}))
    train(model, steps, TrainSettings(**{"lr": 1e-2, "warmup_steps": 0} | settings), validate, folder, metrics)
    return model


def test_uneven_micro_batches_give_the_gradient_of_one_batch():
    base, rows = stock(), [tokens(4), tokens(30, seed=1)]
    model = ours(base).train()
    accumulate(devices.new_accelerator(RuntimeSettings()), model, rows, 32)
    (sum(base(row.ids, labels=row.ids).loss * (row.length - 1) for row in rows) / 32).backward()
    assert_close(gradients(model), gradients(base), atol=1e-5, rtol=1e-4)


def test_replicas_share_every_row_and_make_equally_many_passes():
    rows = [tokens(length, seed=length) for length in (16, 16, 12, 16, 9)]
    shares = [own_share(rows, rank, 2, 64) for rank in range(2)]
    assert len(shares[0]) == len(shares[1]) == 3
    assert sum(batch.weights.sum() for share in shares for batch in share) == sum(row.weights.sum() for row in rows)


def test_padding_for_context_parallelism_changes_no_score():
    model, batch = ours(stock()), tokens(13)
    assert padded(batch, 8).length == 16
    assert_close(model(padded(batch, 8)).loss, model(batch).loss)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [1, 0.8828, 0.6, 0.3172, 0.2]),
        ("cosine_restarts", [1, 0.6, 1, 0.6, 0.2]),
        ("wsd", [1, 1, 1, 0.6, 0.2]),
    ],
)
def test_each_schedule_warms_up_and_has_its_shape(schedule, expected):
    settings = TrainSettings(lr=1, schedule=schedule, warmup_steps=2, min_lr_share=0.2, cycles=2, decay_share=0.5)
    assert [learning_rate(settings, step, 7) for step in range(7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)


def test_norms_and_biases_do_not_decay():
    model = stock("qwen2")
    before = {name: p.detach().fill_(1).clone() for name, p in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    new_optimizer(model, TrainSettings(lr=0.1, weight_decay=0.5)).step()
    for name, parameter in model.named_parameters():
        assert_close(parameter, before[name] * (1 if "norm" in name or "bias" in name else 0.95))


@pytest.mark.parametrize(
    "setting", [{"betas": (0.5, 0.5)}, {"clip": 1e-9}, {"label_smoothing": 0.3}, {"entropy_weight": 0.5}]
)
def test_an_optimizer_or_loss_setting_changes_the_weights_and_not_the_first_perplexity(setting, tmp_path):
    logs = [Metrics(tmp_path / name) for name in "ab"]
    assert not torch.allclose(
        weights(trained(metrics=logs[0])), weights(trained(metrics=logs[1], **setting)), atol=1e-3
    )
    plain, changed = (read_rows(log.path)[0] for log in logs)
    assert changed["perplexity"] == plain["perplexity"] == pytest.approx(math.exp(plain["loss"]))
    assert {"token_accuracy", "grad_norm", "lr", "tokens_per_second", "peak_memory_gib"} <= set(plain)


@pytest.mark.parametrize("runtime", [{"workers": 1}, {"micro_batch_tokens": 1}, {"checkpointing": True, "mlp_tile": 5}])
def test_a_runtime_setting_leaves_the_result_alone(runtime):
    assert_close(weights(trained(runtime=runtime)), weights(trained()), atol=2e-3, rtol=0)


def test_compile_sends_every_layer_through_the_compiler(monkeypatch):
    compiled, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compiled.append(f) or real(f, backend="eager"))  # needs no C++
    assert_close(weights(trained(STEPS[:1], {"compile": True})), weights(trained(STEPS[:1])))
    assert len(compiled) == 2


def test_bf16_keeps_fp32_master_weights():
    model = trained(STEPS[:1], {"precision": "bf16"}, lr=2e-5)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert (model.model.model.norm.weight - 1).abs().min() > 1e-5  # bf16 cannot hold 1 + 2e-5
    assert not torch.equal(weights(model), weights(trained(STEPS[:1], lr=2e-5)))


def test_a_non_finite_loss_stops_with_the_last_snapshot_intact(tmp_path):
    poisoned = replace(STEPS[3][0], weights=STEPS[3][0].weights * math.inf)
    with pytest.raises(LongctxError, match="not finite at step 4"):
        trained([*STEPS[:3], [poisoned], *STEPS[4:]], {"save_every_steps": 1}, tmp_path)
    assert damage(tmp_path / "train-00000003") is None
    assert torch.equal(weights(trained(folder=tmp_path)), weights(trained()))


@pytest.mark.parametrize(("kept", "step"), [("best", 2), ("final", 5)])
def test_patience_stops_early_and_the_best_snapshot_outlives_pruning(tmp_path, kept, step):
    losses = iter([3, 1, 2, 2, 2, 0])
    settings = {"validate_every": 1, "patience": 3, "weights": kept, "schedule": "constant"}
    model = trained(STEPS, {"save_every_steps": 1}, tmp_path, lambda _: {"validation_loss": next(losses)}, **settings)
    assert [path.name[-1] for path in snapshots_in(tmp_path, "train")] == ["2", "4", "5"]
    expected = weights(trained(STEPS[:step], schedule="constant"))
    assert torch.equal(weights(model), expected)
    assert torch.equal(weights(trained(STEPS, None, tmp_path, **settings)), expected)  # a resume does not train on


def test_frozen_parts_do_not_move():
    model, start = ours(stock()), stock().state_dict()
    settings = TrainSettings(freeze_layers=1, freeze_embeddings=True, lr=1e-2)
    choose_trainable(model.model, settings, 0)
    train(model, STEPS, settings)
    for name, parameter in model.model.named_parameters():
        assert torch.equal(parameter, start[name]) != ("layers.1" in name or name == "model.norm.weight")


def test_lora_merges_into_a_plain_model_with_the_same_logits():
    model, batch, settings = (
        ours(stock(), checkpointing=True, mlp_tile=5),
        tokens(20),
        TrainSettings(lora_rank=2, lr=0.1),
    )
    adapters = choose_trainable(model.model, settings, 0)
    train(model, STEPS, settings)
    expected, plain = model.logits(batch), stock()
    plain.load_state_dict(merged(model.model, adapters).state_dict())
    assert_close(plain(batch.ids).logits, expected, atol=1e-3, rtol=1e-3)
    change = plain.model.layers[0].mlp.up_proj.weight - stock().model.layers[0].mlp.up_proj.weight
    assert torch.linalg.matrix_rank(change, atol=1e-4) == 2


def test_a_failed_save_leaves_the_previous_snapshot_and_the_next_one_succeeds(tmp_path, monkeypatch):
    real, runtime = torch.save, {"save_every_steps": 2}

    def full_disk(content, path, *args, **kwargs):
        if (tmp_path / "train-00000002").exists() and "optimizer" in str(path):
            raise OSError(28, "No space left on device")
        real(content, path, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(LongctxError, match="No space left"):
        patch.setattr(torch, "save", full_disk)
        trained(STEPS, runtime, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["train-00000002"]
    assert torch.equal(weights(trained(STEPS, runtime, tmp_path)), weights(trained()))


@pytest.mark.parametrize(
    "name", ["random_states_0.pkl", "optimizer.bin", "pytorch_model.bin", "custom_checkpoint_0.pkl", "manifest.json"]
)
def test_a_damaged_snapshot_is_named_and_the_one_before_it_used(tmp_path, name, capsys):
    expected = weights(trained(STEPS, {"save_every_steps": 2}, tmp_path))
    damaged = tmp_path / "train-00000006" / name
    damaged.write_bytes(damaged.read_bytes()[:50])
    assert torch.equal(weights(trained(folder=tmp_path)), expected)
    said = capsys.readouterr().err
    assert f"train-00000006 is damaged ({name})" in said and "train-00000004" in said


@pytest.mark.parametrize(("runtime", "kept"), [({"save_every_seconds": 0, "keep_snapshots": 3}, "456"), ({}, "6")])
def test_snapshots_follow_the_clock_and_the_limit(tmp_path, runtime, kept):
    trained(STEPS, runtime, tmp_path)
    assert "".join(path.name[-1] for path in snapshots_in(tmp_path, "train")) == kept


def test_lora_alpha_scales_the_update():
    changes = []
    for alpha in (2, 8):
        model, settings = ours(stock()), TrainSettings(lora_rank=2, lora_alpha=alpha, lr=0.1, clip=None)
        adapters = choose_trainable(model.model, settings, 0)
        train(model, STEPS[:1], settings)
        changes.append((weights(merged(model.model, adapters)) - weights(stock())).norm().item())
    assert changes[1] == pytest.approx(4 * changes[0], rel=0.01)


def test_the_model_gives_the_same_gradient_when_sharded_as_fsdp2_shards_it(tmp_path):
    """Accelerate shards only on CUDA, so this calls torch's `fully_shard` on the same units, in one CPU process."""
    from torch.distributed.fsdp import fully_shard

    plain, sharded = (ours(stock(tie_word_embeddings=True), checkpointing=True, mlp_tile=5).train() for _ in range(2))
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for unit in (*sharded.model.model.layers, sharded):
            fully_shard(unit, mesh=mesh)
        for model in (plain, sharded):
            model(tokens(20)).loss.backward()
        assert_close(torch.cat([p.grad.full_tensor().flatten() for p in sharded.parameters()]), gradients(plain))
    finally:
        torch.distributed.destroy_process_group()
