from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    FAMILIES,
    LAYERWISE,
    MAMBA,
    LargestTensor,
    gradients,
    ours,
    ramp,
    stock,
    stock_scaled,
    tokens,
    with_gap,
)
from torch.testing import assert_close

from longctx import LongctxError, RopeFactors
from longctx.config.sections.model import ModelSettings
from longctx.model import attention, loss, surgery
from longctx.model.attention import AttentionArgs, SkipBias, _flex, attend
from longctx.model.decode import Decoder
from longctx.model.loss import Smoothing

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
PLAIN = {"scale": 0.3, "dropout_p": 0.0}


def dense(q, k, v, visible, bias=0.0):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return (q @ k.mT * 0.3 + bias).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def qkv(length):
    torch.manual_seed(0)
    return torch.randn(2, 4, length, 16), torch.randn(2, 2, length, 16), torch.randn(2, 2, length, 16)


@pytest.mark.parametrize("window", [None, 1, 7, 16, 60])
@pytest.mark.parametrize("queries", [50, 47, 20, 3, 1])
def test_attention_equals_the_dense_formula(window, queries, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 9)
    (q, k, v), distance = qkv(50), torch.arange(50)[:, None] - torch.arange(50)
    expected = dense(q, k, v, (distance >= 0) & (distance < (window or 50)))
    assert_close(
        attend(q[:, :, -queries:], k, v, AttentionArgs(window=window), **PLAIN), expected[:, :, -queries:], **CLOSE
    )
    picked = torch.tensor([0, 11, 30])
    assert_close(
        attend(q[:, :, picked], k, v, AttentionArgs(window=window, queries=picked), **PLAIN),
        expected[:, :, picked],
        **CLOSE,
    )


def test_weighted_skips_make_up_the_true_number_of_keys():
    batch = with_gap(tokens(24, rows=2), 12, 1000, weighted=True)
    batch.stands_in[:, 3] = False  # a needle
    skip_bias = SkipBias.of(batch)
    weights = skip_bias.bias(torch.tensor(0), torch.tensor(23), torch.arange(24)).exp()
    assert weights.sum() == pytest.approx(1024)
    assert weights[3] == 1 and weights[12:].eq(1).all() and weights[4] == pytest.approx(1 + 1000 / 11)


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_flex_attention_equals_the_blocked_path():
    batch = with_gap(tokens(24, rows=2), 12, 1000, weighted=True)
    call = AttentionArgs(skip_bias=SkipBias.of(batch), documents=(torch.arange(24) > 4).int().expand(2, -1))
    assert_close(_flex(*qkv(24), call, 0.3), attend(*qkv(24), call, **PLAIN), **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_gap_is_not_a_document_boundary(family, checkpointing):
    model, batch = ours(stock(family), checkpointing=checkpointing).train(), with_gap(tokens(24), 12, 88)
    edited = replace(batch, ids=batch.ids.index_fill(1, torch.tensor(2), 7))
    assert (model.logits(batch)[0, -1] - model.logits(edited)[0, -1]).abs().max() > 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("gap", [0, 50])
def test_isolated_documents_do_not_see_each_other(family, gap):
    model, batch = ours(stock(family)), with_gap(tokens(40), 30, gap, weighted=bool(gap))
    edited = replace(batch, ids=batch.ids.index_fill(1, torch.tensor(15), 7))
    assert not torch.equal(model.logits(batch)[0, 17:], model.logits(edited)[0, 17:])
    apart = [replace(each, documents=(torch.arange(40) >= 17).int()[None]) for each in (batch, edited)]
    assert torch.equal(model.logits(apart[0])[0, 17:], model.logits(apart[1])[0, 17:])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_nothing_is_length_by_length_or_length_by_vocabulary(family, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 1)
    length = 4096
    model, batch = ours(stock(family, vocab_size=2048), prefill_chunk=1024), tokens(length)
    with LargestTensor() as largest:
        Decoder(model)(batch.ids[0], 2)
        with torch.no_grad():
            model(batch), model(batch.sampled(16))
        model.train()(batch).loss.backward()
        model(replace(batch, documents=(torch.arange(length) // 1000).int()[None])).loss.backward()
    assert largest.elements <= 512 * length  # one block of queries


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("runtime", [{}, {"checkpointing": True}, {"checkpointing": True, "mlp_tile": 7}])
def test_memory_savers_give_the_plain_loss_and_gradients(family, runtime, monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda _: 11)
    base, batch = stock(family), tokens(30, rows=2)
    if family not in LAYERWISE and "mlp_tile" in runtime:
        with pytest.raises(LongctxError, match="mlp_tile"):
            ours(base, **runtime)
        return
    model = ours(base, **runtime).train()
    mean = model(batch).loss / 58
    expected = base(batch.ids, labels=batch.ids).loss
    mean.backward(), expected.backward()
    assert_close(mean, expected, **CLOSE)
    assert_close(gradients(model), gradients(base), **CLOSE)


def test_offloading_takes_the_layer_inputs_and_keeps_the_result(monkeypatch):
    """On a CPU the copies go nowhere, but the hooks and the cache moves run."""
    saved, base, batch = [], stock(), tokens(30)

    @contextmanager
    def record(_pin):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x.clone(), lambda x: x):
            yield

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", record)
    plain, offloaded = ours(base).train(), ours(base, offload_activations=True, offload_cache=True).train()
    plain(batch).loss.backward(), offloaded(batch).loss.backward()
    assert_close(gradients(offloaded), gradients(plain))
    assert saved.count((1, 30, 32)) == 2
    assert Decoder(offloaded.eval())(batch.ids[0], 4) == Decoder(plain.eval())(batch.ids[0], 4)


def test_smoothing_and_entropy_change_the_loss_but_not_the_likelihood():
    base, batch = stock("gemma3_text", final_logit_softcapping=2.0), tokens(20)
    model, logits, labels = ours(base), base(batch.ids).logits[0, :-1], batch.ids[0, 1:]
    model.smoothing = Smoothing(label_smoothing=0.1, entropy_weight=0.2)
    scores, entropy = model(batch), torch.distributions.Categorical(logits=logits).entropy().sum()
    assert_close(scores.loss, F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="sum") - 0.2 * entropy)
    assert_close(scores.nll[0, 1:], F.cross_entropy(logits, labels, reduction="none"))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_sampled_positions_and_cached_lower_layers_change_no_score(family):
    model, batch = ours(stock(family), prefill_chunk=17), tokens(90, rows=2)
    few, below = batch.sampled(5), model.below_rescaled(batch)
    model.install(ramp(model))
    assert (below is not None) == (family == "gemma3_text")
    assert few.weights.sum() == 10
    for _ in range(2):  # the cached layers' output must survive its use
        assert_close(model(few, below).nll, model(batch).nll * few.weights, **CLOSE)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gradient_by_the_factors_matches_finite_differences(checkpointing):
    model, batch = ours(stock(), checkpointing=checkpointing).requires_grad_(False), tokens(60).sampled(8)
    factors = RopeFactors((1.2, 2, 3, 4, 5, 6, 7, 8), 1.1)
    genes = model.rotary.install_genes(factors)
    (gradient,) = torch.autograd.grad(model(batch).loss, genes)
    for index in (1, 3, 8):
        losses = []
        for step in (1e-3, -1e-3):
            moved = (genes.detach() + step * F.one_hot(torch.tensor(index), 9)).exp().tolist()
            model.install(RopeFactors(moved[:-1], moved[-1]))
            losses.append(model(batch).loss.item())
        assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-3, rel=0.03, abs=0.02)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("mistral", {"sliding_window": 9}),
        ("gemma3_text", {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ],
)
def test_decoding_after_a_chunked_prefill_equals_stock(family, changes):
    base, prompt = stock(family, **changes), tokens(70).ids
    model = ours(base, prefill_chunk=16)
    model.install(ramp(base))
    decode = Decoder(model)
    for edited in (0, 25, 60, 69):  # each prompt shares its start with the one before
        prompt = prompt.index_fill(1, torch.tensor(edited), 7)
        generated = decode(prompt[0], 6)
        reference = stock_scaled(base, ramp(base))  # before transformers 5.21, a stock Gemma 3 makes only one long pass
        logits = reference(torch.cat([prompt, torch.tensor([generated])], 1)).logits
        assert generated == logits[0, 69:-1].argmax(-1).tolist()
        (fresh := Decoder(model))(prompt[0], 6)
        for kept, new in zip(decode._caches, fresh._caches, strict=True):
            assert_close(kept.contents(), new.contents(), **CLOSE)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("mamba2", MAMBA), ("cohere", {"logit_scale": 0.5}), ("gemma2", {"num_key_value_heads": 1})],
)
def test_any_other_causal_model_gets_its_own_loss(family, changes):
    base, batch = stock(family, **changes), tokens(20)
    assert_close(ours(base)(batch).loss / 19, base(batch.ids, labels=batch.ids).loss, **CLOSE)


@pytest.mark.parametrize(("family", "changes"), [("mamba2", MAMBA), ("qwen3_next", {})])
def test_a_carried_state_gives_the_loss_of_one_long_window_and_cuts_the_gradient(family, changes):
    base, batch = stock(family, **changes), tokens(48, rows=2)
    whole, carried = ours(base).train(), ours(base).train()
    carried.carry_window = 16
    losses = [model(batch).loss for model in (whole, carried)]
    assert_close(*losses, **CLOSE)
    sum(losses).backward()
    assert not torch.allclose(gradients(whole), gradients(carried), **CLOSE)


def test_dropping_layers_keeps_an_even_spread():
    model = stock(num_hidden_layers=5)
    smaller = surgery.reshaped(model, ModelSettings(drop_layers=0.4))
    for new, old in zip(smaller.model.layers, (0, 2, 4), strict=True):
        assert torch.equal(new.mlp.up_proj.weight, model.model.layers[old].mlp.up_proj.weight)


def test_merging_key_value_heads_averages_neighbours():
    model = stock(num_attention_heads=4, num_key_value_heads=4)
    merged = surgery.reshaped(model, ModelSettings(kv_heads=2)).model.layers[0].self_attn.v_proj.weight
    heads = model.model.layers[0].self_attn.v_proj.weight.split(8)
    assert_close(merged, torch.cat([heads[0] + heads[1], heads[2] + heads[3]]) / 2)
    fused = stock("phi3", num_key_value_heads=2)
    before, after = (
        m.model.layers[0].self_attn.qkv_proj.weight for m in (fused, surgery.reshaped(fused, ModelSettings(kv_heads=1)))
    )
    assert_close(after, torch.cat([before[:32], *(before[at : at + 32].view(2, 16, -1).mean(0) for at in (32, 64))]))
    with pytest.raises(LongctxError, match="does not divide"):
        surgery.reshaped(model, ModelSettings(kv_heads=3))
