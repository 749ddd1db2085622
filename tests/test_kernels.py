"""The CPU kernels against torch's own. An instruction set that this CPU lacks runs lowered to AVX2."""

import functools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ours, stock, tokens

from longctx import kernels
from longctx.config.sections.runtime import RuntimeSettings
from longctx.kernels import flash, jit, prefill, products, targets
from longctx.runtime import devices

pytestmark = pytest.mark.skipif(not targets.available(), reason="the kernel needs AVX2")

DOT_PRODUCT = """
define <16 x float> @dpbf16ps(<16 x float> %sum, <32 x bfloat> %a, <32 x bfloat> %b) {
  %a.words = bitcast <32 x bfloat> %a to <16 x i32>
  %b.words = bitcast <32 x bfloat> %b to <16 x i32>
  %a.low = shl <16 x i32> %a.words, splat (i32 16)
  %b.low = shl <16 x i32> %b.words, splat (i32 16)
  %a.high = and <16 x i32> %a.words, splat (i32 -65536)
  %b.high = and <16 x i32> %b.words, splat (i32 -65536)
  %a.0 = bitcast <16 x i32> %a.low to <16 x float>
  %b.0 = bitcast <16 x i32> %b.low to <16 x float>
  %a.1 = bitcast <16 x i32> %a.high to <16 x float>
  %b.1 = bitcast <16 x i32> %b.high to <16 x float>
  %half = call <16 x float> @llvm.fma.v16f32(<16 x float> %a.1, <16 x float> %b.1, <16 x float> %sum)
  %whole = call <16 x float> @llvm.fma.v16f32(<16 x float> %a.0, <16 x float> %b.0, <16 x float> %half)
  ret <16 x float> %whole
}
"""


def vnni_in_plain_ir(instruction, parts, first_extension):
    """Each word's `parts` products, added to its sum."""
    lines = [f"define <16 x i32> @{instruction}(<16 x i32> %sum0, <16 x i32> %a, <16 x i32> %b) {{"]
    bits = 32 // parts
    for n in range(parts):
        for name, extension in (("a", first_extension), ("b", "ashr")):
            lines.append(f"%{name}{n}.top = shl <16 x i32> %{name}, splat (i32 {bits * n})")
            lines.append(f"%{name}{n} = {extension} <16 x i32> %{name}{n}.top, splat (i32 {32 - bits})")
        lines += [f"%term{n} = mul <16 x i32> %a{n}, %b{n}", f"%sum{n + 1} = add <16 x i32> %sum{n}, %term{n}"]
    return "\n".join([*lines, f"ret <16 x i32> %sum{parts}", "}"])


EMULATED = {
    "dpbf16ps": DOT_PRODUCT,
    "vpdpwssd": vnni_in_plain_ir("vpdpwssd", 2, "ashr"),
    "vpdpbusd": vnni_in_plain_ir("vpdpbusd", 4, "lshr"),
}
CASES = [  # rows, heads, key heads, queries, keys, causal, window
    (2, 6, 2, 131, 131, True, None),
    (1, 3, 3, 1, 1, True, None),
    (1, 4, 1, 77, 401, True, None),
    (1, 7, 1, 300, 300, True, 50),
    (2, 2, 2, 150, 517, True, 130),
    (1, 2, 1, 40, 260, True, 1),
    (1, 2, 1, 129, 128, False, None),
    (1, 5, 5, 3, 259, False, None),
]
native = prefill.compiled


@functools.cache
def in_avx2(target, *layout):
    source = prefill.source(target, *layout)
    for instruction, definition in EMULATED.items():
        source = re.sub(rf"declare .*{instruction}.*", definition, source)
        source = re.sub(rf"llvm\.x86\.\w+\.{instruction}\.512", instruction, source)
    return jit.Compiled(source, flash.NAME, targets.AVX2.features)


def lowered(target, *layout):
    return (native if target in targets.available() else in_avx2)(target, *layout)


def use(monkeypatch, target):
    """On any input."""
    monkeypatch.setattr(targets, "fastest", lambda _bf16: target)
    monkeypatch.setattr(prefill, "compiled", lowered)


def inputs(rows, heads, key_heads, queries, keys, width=64, dtype=torch.float32):
    """Each lies in memory in its own way, among NaNs that a stray read would spread."""
    torch.manual_seed(0)
    q = torch.full((rows, queries + 1, heads, width), torch.nan, dtype=dtype)[:, :-1].transpose(1, 2)
    k = torch.full((rows, key_heads, keys + 9, width), torch.nan, dtype=dtype)[:, :, 1:-8]
    v = torch.full((rows, keys, key_heads, width + 3), torch.nan, dtype=dtype)[..., 3:].transpose(1, 2)
    return q.normal_(), k.normal_(), v.normal_()


def expected(q, k, v, causal, scale, window=None):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    visible = (distance >= 0) & (distance < (window or torch.inf)) | (not causal)
    totals = (q @ k.mT * scale).masked_fill(~visible, -torch.inf).logsumexp(-1)
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale), totals


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


@pytest.mark.parametrize(
    ("target", "width", "dtype", "tolerance"),
    [
        (targets.AVX2, 64, torch.float32, 3e-6),
        (targets.AVX2, 40, torch.bfloat16, 1e-2),
        (targets.AVX2_INT16, 64, torch.float32, 3e-3),
        (targets.AVX2_INT16, 8, torch.float32, 3e-3),
        (targets.AVX2_INT16, 40, torch.bfloat16, 1e-2),
        (targets.VNNI_INT16, 40, torch.float32, 3e-3),
        (targets.AVX512, 24, torch.float32, 3e-6),
        (targets.AVX512_BF16, 24, torch.float32, 2e-2),
    ],
)
def test_each_instruction_set_agrees_with_sdpa_on_odd_shapes_chunks_and_windows(
    monkeypatch, target, width, dtype, tolerance
):
    use(monkeypatch, target)
    monkeypatch.setattr(prefill, "_TASK_BYTES", 2**15)  # several tasks for a head, in several calls
    monkeypatch.setattr(prefill, "_OPERATIONS_PER_CALL", 2**22)
    for *shape, causal, window in CASES:
        call = (*inputs(*shape, width, dtype), causal, width**-0.5, window)
        found = kernels.attention(*call)
        assert (found[0].dtype, found[1].dtype) == (dtype, torch.float32)
        torch.testing.assert_close(found, expected(*call), atol=tolerance, rtol=0, check_dtype=False)


def test_sharp_scores_stay_exact_and_a_nan_is_not_hidden():
    q, k, v = inputs(1, 2, 1, 200, 200)
    call = (q, k, v, True, 20.0)
    torch.testing.assert_close(kernels.attention(*call), expected(*call), atol=1e-3, rtol=0, check_dtype=False)
    k[0, 0, 150, 5] = torch.nan
    assert kernels.attention(*call)[0][:, :, 150:].isnan().all()


def test_the_result_is_the_same_on_any_threads_and_from_two_callers_at_once(threads):
    call = (*inputs(1, 6, 2, 300, 500), True, 0.1)

    def on(count):
        threads(count)
        return kernels.attention(*call)[0]

    with ThreadPoolExecutor(2) as pool:
        assert all(output.equal(on(1)) for output in pool.map(on, (2, 3, 5, 2)))
    assert torch.tensor(1e-30) * 1e-10 > 0  # the kernel flushes denormals only while it runs


@pytest.fixture(params=[targets.AVX2_INT16, targets.VNNI_INT16], ids=["AVX2", "VNNI"])
def int16(monkeypatch, request):
    use(monkeypatch, request.param)
    return lambda *call: kernels.attention(*call)[0].double()


@pytest.mark.parametrize("width", [8, 256])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e12])
def test_no_integer_sum_overflows_where_every_number_is_its_largest(int16, width, size):
    q, k, v = (torch.ones(1, 1, 300, width) for _ in range(3))
    k[:, :, 200:] = -1
    call = (q, k, -size * v, False, 1 / width)
    torch.testing.assert_close(int16(*call), expected(*call)[0], atol=1e-20, rtol=1e-3)
    torch.testing.assert_close(kernels.attention(*call)[1].double(), expected(*call)[1], atol=1e-3, rtol=0)
    assert int16(0 * q, 0 * k, v, True, 1.0).allclose(v.double(), rtol=1e-3)


def test_integers_keep_faint_keys_behind_a_sink_and_beside_outlying_features(int16):
    """A sink takes nearly all of the weight and has no value, so the output is made of weights of about 1e-6."""
    q, k, v = inputs(1, 2, 1, 20, 3000)
    q[..., 0], k[..., 0], v[..., 1] = 10, -10, 1000 * v[..., 1]
    k[:, :, 0, 0], v[:, :, : flash.BLOCK] = 1, 0  # such weights are lost in the sink's own block
    found, exact = (x[..., 2:] for x in (int16(q, k, v, False, 0.125), expected(q, k, v, False, 0.125)[0]))
    assert (found - exact).norm() < 3e-3 * exact.norm()


@pytest.mark.parametrize("spoilt", range(3))
def test_integers_hide_no_nan_and_give_the_same_bits_on_any_threads(int16, threads, spoilt):
    tensors, found = inputs(1, 6, 2, 300, 500), []
    for count in (1, 3):
        threads(count)
        found.append(int16(*tensors, True, 0.1))
    assert found[0].equal(found[1])
    tensors[spoilt][0, 0, 150, 5] = torch.nan
    assert int16(*tensors, True, 0.1)[0, 0, 150, 5].isnan()


@torch.no_grad()
def test_only_long_attention_is_rounded_to_integers_and_only_if_asked(monkeypatch):
    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "fp32")
    monkeypatch.setattr(prefill, "_FEWEST_OPERATIONS", 0)
    for module in (kernels, targets):
        monkeypatch.setattr(module, "prefers_int16", lambda: True)
    model = stock(max_position_embeddings=2048)
    exact, rounding = (ours(model, precision=name) for name in ("fp32", "fastest"))
    assert rounding.logits(tokens(1000)).equal(exact.logits(tokens(1000)))
    assert 0 < (rounding.logits(tokens(1100)) - exact.logits(tokens(1100))).abs().max() < 0.02
    with rounding.at_own_precision():
        assert rounding.logits(tokens(1100)).equal(exact.logits(tokens(1100)))
    coarser = ours(model, precision="int8")
    assert coarser.logits(tokens(1000)).equal(exact.logits(tokens(1000)))
    assert 0 < (coarser.logits(tokens(1100)) - rounding.logits(tokens(1100))).abs().max() < 0.1
    names = ("auto", "fastest", "int16", "int8")
    chosen = [devices.chosen_precision(RuntimeSettings(precision=name)) for name in names]
    assert chosen == ["fp32", "int16", "int16", "int8"] and "int16 kernel" in devices.check(rounding.settings)
    assert "int8 kernel" in devices.check(coarser.settings)
    assert devices.chosen_precision(RuntimeSettings(precision="int16", attention="sdpa")) == "fp32"


@pytest.mark.parametrize(
    ("amd", "extra", "chosen", "kernel"),
    [
        (True, [], ["int16", "int16", "int8"], "AVX2 int8"),
        (False, [], ["fp32", "fp32", "fp32"], "AVX2"),
        (False, targets.AVX512.features, ["fp32", "fp32", "fp32"], "AVX-512"),
        (False, targets.VNNI_INT8.features, ["fp32", "int16", "int8"], "AVX512-VNNI int8"),
    ],
)
def test_integers_are_given_where_they_suit_and_chosen_only_where_known_to_be_fastest(
    monkeypatch, amd, extra, chosen, kernel
):
    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    monkeypatch.setattr(devices, "_fastest_on_cpu", lambda: "fp32")
    monkeypatch.setattr(targets, "is_amd", lambda: amd)
    monkeypatch.setattr(jit, "host_features", lambda: frozenset([*targets.AVX2.features, *extra]))
    asked = [RuntimeSettings(precision=name) for name in ("fastest", "int16", "int8")]
    assert list(map(devices.chosen_precision, asked)) == chosen
    assert f"longctx's {kernel} kernel" in devices.check(asked[-1])


@pytest.mark.skipif(targets.VNNI_INT8 not in targets.available(), reason="the CPU has no VNNI")
def test_the_emulation_of_vnni_gives_the_same_bits_as_the_instructions(monkeypatch):
    call = (*behind_a_sink(1, 2, 1, 40, 1000, width=16), True, 0.125)
    use(monkeypatch, targets.VNNI_INT8)
    real = kernels.attention(*call)[0]
    monkeypatch.setattr(prefill, "compiled", in_avx2)
    assert kernels.attention(*call)[0].equal(real)


def test_the_bf16_kernel_compiles_to_dot_products_with_its_sums_in_registers():
    target = targets.AVX512_BF16
    blocks = re.split(r"\n\.LBB.*|\n\tj\w+\t.*", jit.assembly(prefill.source(target, 64, False), target.features))
    loops = [block for block in blocks if len(re.findall(r"vdpbf16ps.*zmm", block)) >= target.vectors * target.rows]
    assert len(loops) == 2 and not any("%rsp" in loop for loop in loops)


def test_small_inputs_gradients_and_what_the_kernel_cannot_read_are_left_to_sdpa():
    q, k, v = inputs(1, 4, 2, 600, 600)
    assert kernels.covers(q, k, v)
    assert not kernels.covers(*inputs(1, 4, 2, 600, 600, width=16))
    unreadable = [
        (q.clone().requires_grad_(), k, v),
        (q.half(), k.half(), v.half()),
        (q, k.bfloat16(), v),
        (q, k, v[:, :, 1:]),
        (q[:, :3], k, v),
        (q, k.mT.contiguous().mT, v),
        (q[..., :60], k[..., :60], v[..., :60]),
        (q.to("meta"), k, v),
    ]
    for tensors in unreadable:
        assert not kernels.covers(*tensors)
        with pytest.raises(ValueError, match="does not take"):
            kernels.attention(*tensors, True, 1.0)
    with pytest.raises(ValueError, match="a key each"):
        kernels.attention(q, k[:, :, 1:], v[:, :, 1:], True, 1.0)


def test_frozen_layers_through_onednn_give_the_same_loss_and_gradients(monkeypatch):
    batch, found = tokens(48, rows=2), []
    monkeypatch.setattr(products, "_FEWEST_WEIGHTS", 1)
    for onednn in (False, True):
        monkeypatch.setattr(products, "prefers_onednn", functools.partial(bool, onednn))
        model = ours(stock(attention_bias=True).requires_grad_(False))
        attention = model.decoder.layers[0].self_attn
        trained = [attention.q_proj.weight.requires_grad_(), attention.v_proj.bias.requires_grad_()]
        loss = model(batch).loss
        found.append((loss, *torch.autograd.grad(loss, trained)))
        keys = attention.k_proj(torch.ones(2, 48, attention.k_proj.in_features, requires_grad=True))
        assert ("OneDnn" in keys.grad_fn.name()) == onednn
        keys.clamp_(max=1)  # as OLMo does
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 50])
@torch.no_grad()
def test_a_prefill_in_chunks_takes_the_kernel_unless_sdpa_is_set(monkeypatch, window):
    monkeypatch.setattr(prefill, "_FEWEST_OPERATIONS", 0)
    model, batch = stock("mistral", sliding_window=window, max_position_embeddings=256), tokens(200, rows=2)
    for attention in ("auto", "sdpa"):
        taken_over = ours(model, attention=attention, prefill_chunk=70)
        with mock.patch.object(kernels, "attention", wraps=kernels.attention) as kernel:
            torch.testing.assert_close(taken_over.logits(batch), model(batch.ids).logits, atol=1e-4, rtol=0)
        assert kernel.call_count == (3 * model.config.num_hidden_layers if attention == "auto" else 0)


def test_without_llvmlite_attention_falls_back_to_sdpa_and_says_what_that_costs(monkeypatch):
    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    assert "kernel in prefill" in devices.check(RuntimeSettings())
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(jit, "obstacle", jit.obstacle.__wrapped__)
    assert re.search(r"SDPA \(llvmlite does not import; .* times as fast", devices.check(RuntimeSettings()))
    assert not kernels.covers(*inputs(1, 4, 2, 600, 600))


@pytest.fixture(params=[targets.AVX2_INT8, targets.VNNI_INT8], ids=["AVX2", "VNNI"])
def int8(monkeypatch, request):
    use(monkeypatch, request.param)
    return kernels.attention


def behind_a_sink(*shape, **options):
    """The first key has a logit of 8 at a scale of 1/8, so that the blocks after its own are faint."""
    q, k, v = inputs(*shape, **options)
    q[..., 0], k[..., 0], k[:, :, 0] = 8, 0, 0
    k[:, :, 0, 0] = 8
    return q, k, v


@pytest.mark.parametrize(
    ("width", "dtype"), [(64, torch.float32), (8, torch.float32), (16, torch.float32), (40, torch.bfloat16)]
)
def test_bytes_agree_with_sdpa_on_odd_shapes_chunks_and_windows(int8, width, dtype):
    for *shape, causal, window in [*CASES, (1, 3, 1, 50, 3001, True, None), (1, 2, 2, 33, 2500, True, 2000)]:
        call = (*behind_a_sink(*shape, width=width, dtype=dtype), causal, 0.125, window)
        torch.testing.assert_close(int8(*call), expected(*call), atol=1e-2, rtol=0, check_dtype=False)


def test_faint_keys_are_rounded_to_bytes_without_bias_and_a_strong_one_is_not(int8):
    q, k, v = behind_a_sink(1, 2, 1, 40, 4000)
    v[:, :, : flash.BLOCK], v[..., 1] = 0, v[..., 1] + 2

    def error(features):
        found, exact = (attention(q, k, v, False, 0.125)[0][..., features] for attention in (int8, expected))
        return (found - exact).norm() / exact.norm()

    assert 5e-3 < error(slice(2, None)) < 7e-2 and error(1) < 4e-3
    k[:, :, 3000] = 1.5 * k[:, :, 0]
    assert error(slice(2, None)) < 1e-3


@pytest.mark.parametrize("size", [0, 1e-30, 1, -1, 1e12])
@pytest.mark.parametrize("alike", [1, 2, 4, 128])
def test_no_sum_of_bytes_overflows_where_weights_and_values_are_largest_together(int8, size, alike):
    q, k, v = behind_a_sink(1, 1, 1, 16, 4 * flash.BLOCK)
    chosen = torch.arange(k.shape[2]) % flash.BLOCK % (flash.BLOCK // alike) == 0
    q[..., 1:], k[:, :, 1:, 0], v[:] = 0, torch.where(chosen, 0, -30)[1:], size * chosen[:, None]
    v[:, :, : flash.BLOCK] = 0
    call = (q, k, v, False, 0.125)
    torch.testing.assert_close(int8(*call)[0].double(), expected(*call)[0], atol=1e-20, rtol=4e-2)


@pytest.mark.parametrize("width", [16, 64, 256])
@pytest.mark.parametrize("features", [1, 2, 7, 256])
def test_no_score_in_bytes_overflows_where_queries_and_keys_are_aligned(int8, width, features):
    q, k, v = behind_a_sink(1, 1, 1, 16, 4 * flash.BLOCK, width=width)
    signs, direction = (-1) ** torch.arange(k.shape[2])[:, None], torch.arange(width - 1) < features
    q[..., 1:] = signs[:16] * 8 * direction / direction.sum() ** 0.5
    k[:, :, 1:, 1:] = signs[1:] * direction / direction.sum() ** 0.5
    v[:], v[:, :, : flash.BLOCK] = signs, 0
    found, exact = (attention(q, k, v, False, 0.125)[0].double() for attention in (int8, expected))
    assert 1e-4 < (found / exact - 1).abs().max() < 0.08


def test_a_block_with_large_keys_or_rising_scores_is_not_spoilt_by_bytes(int8):
    q, k, v = behind_a_sink(1, 1, 1, 16, 2000)
    q[..., 1], k[:, :, 1500, 1], k[:, :, 1501, 0] = 0, 3000, 8  # in that block's bytes, a strong key would round to 0
    call = (q, k, v, False, 0.125)
    torch.testing.assert_close(int8(*call), expected(*call), atol=0.15, rtol=0, check_dtype=False)
    q, k, v = inputs(1, 1, 1, 16, 120_000, width=16)
    q[:], k[..., 0] = 8 * (torch.arange(16) == 0), torch.linspace(0, 120, k.shape[2])  # past what a float can hold
    call = (q, k * (torch.arange(16) == 0), v, False, 0.125)
    torch.testing.assert_close(int8(*call), expected(*call), atol=2e-2, rtol=0, check_dtype=False)


@pytest.mark.parametrize("spoilt", range(3))
def test_bytes_hide_no_nan_and_give_the_same_bits_on_any_threads(int8, threads, spoilt):
    tensors, found = behind_a_sink(1, 3, 1, 300, 900), []
    for count in (1, 3):
        threads(count)
        found.append(int8(*tensors, True, 0.125)[0])
    assert found[0].equal(found[1])
    tensors[spoilt][0, 0, 290, 5] = torch.nan
    assert int8(*tensors, True, 0.125)[0][0, 0, 290, 5].isnan()
