"""The CUDA paths against fp32. `make gpu-check` runs them; without a GPU, those that can run on a CPU do."""

import copy
import importlib.util
from dataclasses import replace

import pytest
import torch
from support import checkpoint_of, gradients, ramp, stock, tokens, with_gap
from torch.testing import assert_close

import longctx
from longctx.config.sections.runtime import RuntimeSettings
from longctx.model import attention, flex
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.runtime import devices

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_flash = pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="flash-attn is not installed")
PLAIN = {"scale": 0.125, "dropout_p": 0.0}
BATCH = tokens(256)
SKIPS = with_gap(BATCH, 100, 5000, weighted=True)
LONG_SKIPS = with_gap(tokens(2304), 900, 9000, weighted=True)


def base():
    return stock(
        hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05
    )


def on(device, **settings):
    return LanguageModel(copy.deepcopy(base()).to(device), RuntimeSettings(**settings))


def loss_and_gradient(model, batch):
    loss = model.train()(batch).loss
    loss.backward()
    return loss.item(), gradients(model).cpu()


@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        pytest.param(BATCH, {"precision": "bf16", "attention": "sdpa"}, id="bf16"),
        pytest.param(BATCH, {"precision": "fp16"}, id="fp16", marks=needs_cuda),
        pytest.param(
            BATCH, {"precision": "bf16", "attention": "flash"}, id="flash-attn", marks=[needs_cuda, needs_flash]
        ),
        pytest.param(
            BATCH, {"checkpointing": True, "mlp_tile": 64, "offload_activations": True}, id="offload", marks=needs_cuda
        ),
        pytest.param(replace(BATCH, documents=(BATCH.positions > 80).int()), {"precision": "bf16"}, id="isolation"),
        pytest.param(SKIPS, {"precision": "bf16"}, id="weighted skips"),
        pytest.param(LONG_SKIPS, {"precision": "bf16"}, id="compiled weighted skips", marks=needs_cuda),
    ],
)
def test_the_loss_and_its_gradient_match_fp32_on_a_cpu(batch, settings):
    expected, wanted = loss_and_gradient(on("cpu", precision="fp32"), batch)
    loss, gradient = loss_and_gradient(on(devices.device(), **settings), batch)
    assert loss == pytest.approx(expected, rel=0.005) and torch.cosine_similarity(gradient, wanted, 0) > 0.98


@needs_cuda
def test_compiled_flex_attention_matches_the_blocked_path_at_more_than_eight_lengths():
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for length in range(200, 1500, 128):
            q, k, v = (torch.randn(1, heads, length, 64, device="cuda") for heads in (4, 2, 2))
            call = attention.AttentionArgs(
                skip_bias=attention.SkipBias.of(with_gap(tokens(length), 90, 9999, True).to(q.device))
            )
            assert_close(
                attention._flex(q, k, v, call, 0.125), attention._blocked(q, k, v, call, scale=0.125), atol=5e-3, rtol=0
            )


def test_a_failed_compile_is_said_once_and_falls_back(monkeypatch, capsys):
    def without_a_compiler(_function):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", without_a_compiler)
    flex.compiles.cache_clear()
    assert not flex.compiles(devices.device()) and not flex.compiles(devices.device())
    if devices.on_gpu():
        assert on("cuda")(LONG_SKIPS).loss.item() == pytest.approx(on("cpu")(LONG_SKIPS).loss.item(), rel=0.005)
    flex.compiles.cache_clear()
    assert capsys.readouterr().err.count("Failed to find C compiler") == 1


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_a_prefill_chunk_does_not_copy_the_cache_for_each_query_head(dtype):
    q = torch.randn(1, 8, 100, 64, device="cuda", dtype=dtype)
    k, v = torch.randn(2, 1, 2, 50_000, 64, device="cuda", dtype=dtype) * 2
    torch.cuda.reset_peak_memory_stats()
    held, found = torch.cuda.memory_allocated(), attention.attend(q, k, v, attention.AttentionArgs(), **PLAIN)
    assert torch.cuda.max_memory_allocated() - held < k.nbytes
    exact = attention._blocked(q.float(), k.float(), v.float(), attention.AttentionArgs(), **PLAIN)
    assert (found - exact).norm() < 0.02 * exact.norm()


def test_a_chunked_prefill_with_an_offloaded_cache_decodes_the_same():
    chunked = on(devices.device(), precision="fp32", prefill_chunk=50, offload_cache=True)
    assert Decoder(chunked)(BATCH.ids[0], 4) == Decoder(on("cpu", precision="fp32"))(BATCH.ids[0], 4)


def test_four_bit_weights_take_less_room_and_give_nearly_the_same_loss(tmp_path, tokenizer):
    pytest.importorskip("bitsandbytes")
    checkpoint = longctx.Checkpoint.open(checkpoint_of(tmp_path / "ckpt", base(), tokenizer, ramp(base())))
    small, exact = (checkpoint.load(RuntimeSettings(frozen_weights=held)) for held in ("4bit", "fp32"))
    assert small.spec.layerwise and small(BATCH).loss.item() == pytest.approx(exact(BATCH).loss.item(), rel=0.01)
    assert sum(each.nbytes for each in small.parameters()) < 0.3 * sum(each.nbytes for each in exact.parameters())
