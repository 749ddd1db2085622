import copy
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FAMILIES, LAYERWISE, WINDOW, ours, ramp, stock, stock_scaled, tokens
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longctx import LongctxError, RopeFactors
from longctx.config.sections.model import ModelSettings
from longctx.model.spec import geometry_of
from longctx.model.surgery import reshaped
from longctx.phases.base import check_extension
from longctx.rope.baselines import closed_forms, smooth_ramp
from longctx.rope.exchange import read_factors, to_csv
from longctx.rope.rotary import Rotary

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
SCALINGS = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 2.0, "original_max_position_embeddings": 16},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
    "longrope": {
        "factor": 2.0,
        "long_factor": [1, 1, 2, 2, 3, 3, 4, 4],
        "short_factor": [1.1] * 8,
        "original_max_position_embeddings": 16,
    },
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_each_candidate_equals_a_fresh_stock_longrope_model(family):
    base, batch = stock(family), tokens(100)
    model, a, b = ours(base), ramp(base), ramp(base, 9.0, 1.05)
    for factors in (a, b, a):
        model.install(factors)
        assert_close(model.logits(batch), stock_scaled(base, factors)(batch.ids).logits, **CLOSE)
    assert (model.logits(batch) - base(batch.ids).logits).abs().max() > 0.01


@pytest.mark.parametrize("kind", SCALINGS)
def test_existing_scaling_is_composed_in(kind):
    base = stock(rope_parameters={"rope_type": kind, "rope_theta": 500.0, **SCALINGS[kind]})
    model = ours(base)
    for batch in (tokens(12), tokens(30)):
        expected = base(batch.ids).logits
        assert_close(model.logits(batch), expected, **CLOSE)
        assert_close(stock_scaled(base, RopeFactors.identity(8))(batch.ids).logits, expected, **CLOSE)
    halved = stock_scaled(base, RopeFactors((2.0,) * 8))
    halved(batch.ids)
    assert_close(halved.model.rotary_emb.inv_freq, base.model.rotary_emb.inv_freq / 2)


@pytest.mark.parametrize(("ratio", "unscaled"), [(4, 15), (16, 13), (128, 13)])
def test_the_ramp_starts_earlier_for_a_longer_target_up_to_a_limit(ratio, unscaled):
    geometry = geometry_of(AutoConfig.for_model("llama", head_dim=64, max_position_embeddings=2048))
    assert smooth_ramp(geometry, ratio * 2048).factors.count(1) == unscaled


def test_there_is_one_factor_for_each_rotary_pair():
    assert geometry_of(AutoConfig.for_model("phi3", num_attention_heads=24, partial_rotary_factor=0.75)).pairs == 48
    assert (
        geometry_of(AutoConfig.for_model("gpt_neox", hidden_size=512, num_attention_heads=8, rotary_pct=0.25)).pairs
        == 8
    )
    with pytest.raises(LongctxError, match="8 factors, but the model has 4"):
        ours(stock("gpt_neox")).install(RopeFactors.identity(8))


@pytest.mark.parametrize("factors", [(), (0, 1), (-1, 1), (1, math.nan), (1, math.inf), (0.9, 1), (2, 1)])
def test_invalid_factors_are_refused(factors):
    with pytest.raises(LongctxError):
        RopeFactors(factors)


def test_a_window_in_every_layer_is_widened_only_on_request():
    model = stock("mistral", sliding_window=16)
    with pytest.raises(LongctxError, match="sliding window of 16 tokens"):
        check_extension(model.config, WINDOW, 128)
    wide, batch = reshaped(model, ModelSettings(widen_window=True)).eval(), tokens(40)
    check_extension(wide.config, 16, 128)
    assert wide.config.max_position_embeddings == 16
    assert_close(ours(wide).logits(batch), stock("mistral")(batch.ids).logits, **CLOSE)
    check_extension(stock("qwen2", sliding_window=16, use_sliding_window=False).config, WINDOW, 128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_does_not_round_the_frequencies(dtype):
    base = stock()
    model, factors = ours(base), ramp(base, scale=1.0)
    model.install(factors)
    cos, sin = model.to(dtype).rotary(torch.zeros(1, dtype=dtype), torch.tensor([[131_071]]))
    angles = 131_071 * 10_000.0 ** -(np.arange(8) / 8) / np.array(factors.factors)
    assert np.abs(cos[0, 0, :8].double().numpy() - np.cos(angles)).max() < 0.01
    assert np.abs(sin[0, 0, :8].double().numpy() - np.sin(angles)).max() < 0.01


@pytest.mark.parametrize("family", LAYERWISE)
def test_one_set_is_chosen_for_the_whole_sequence(family):
    base, short, long = stock(family), tokens(WINDOW), tokens(101)
    sets = ramp(base), ramp(base, 1.3)
    model = ours(base, prefill_chunk=13)
    model.install(*sets)
    for batch in (short, long, short):
        assert_close(model.logits(batch), stock_scaled(base, *sets)(batch.ids).logits, **CLOSE)


def test_start_tokens_keep_the_base_frequencies():
    rotary, positions, x = Rotary(geometry_of(stock().config)), torch.arange(8)[None], torch.zeros(1)
    plain = rotary(x, positions)[1]
    rotary.install(RopeFactors((2.0,) * 8, 1.0, start_tokens=4))
    assert_close(rotary(x, positions)[1][0, [3, 4, 6]], plain[0, [3, 2, 3]])


@pytest.mark.parametrize(("theta", "window", "share"), [(1e4, 2048, 1.0), (1e4, 2048, 0.25), (1e6, 32768, 1.0)])
def test_yarn_is_transformers_own(theta, window, share):
    config = AutoConfig.for_model("gpt_neox", hidden_size=512, num_attention_heads=8, max_position_embeddings=window)
    config.rope_parameters |= {"rope_theta": theta, "partial_rotary_factor": share}
    geometry, theirs = geometry_of(config), copy.deepcopy(config)
    theirs.rope_parameters |= {"rope_type": "yarn", "factor": 4.0}
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    yarn = closed_forms(geometry, 4 * window)["YaRN"]
    np.testing.assert_allclose(geometry.plain_frequencies() / yarn.factors, frequencies, rtol=1e-5)
    assert yarn.attention_scale == pytest.approx(scale)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-3, 9), min_size=1, max_size=20))
def test_projection_gives_valid_factors_and_leaves_those_alone(logs):
    once = RopeFactors.nearest(logs, 1.0, highest=100)
    assert RopeFactors.nearest(np.log(once.factors), 1.0, highest=100) == once


def test_projection_averages_a_dip_and_does_not_lift_it():
    assert RopeFactors.nearest(np.log([8, 2]), 1.0).factors == (4, 4)


@pytest.mark.parametrize(
    "text",
    ["1\n1.5\n2\n4\n", "\ufeff1\r\n1.5\r\n2\r\n4\r\n\r\n", 'factor\n"1"\n 1.5,\n2.0e+00\n4', "# ours\n1\n1.5\n2\n4"],
)
def test_a_csv_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "f.csv").write_bytes(text.encode())
    assert read_factors(tmp_path / "f.csv", geometry_of(stock("gpt_neox").config), 1.1) == RopeFactors(
        (1, 1.5, 2, 4), 1.1
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n1,5\n2\n4", "line 2"),
        ("1\n2", "has 2 factors"),
        ("1\n0\n2\n4", "factor 1 is 0"),
        ("1\nnan\n2\n4", "nan"),
        ("", "0 factors"),
    ],
)
def test_a_bad_csv_is_named(tmp_path, text, message):
    (tmp_path / "f.csv").write_text(text)
    with pytest.raises(LongctxError, match=message):
        read_factors(tmp_path / "f.csv", geometry_of(stock("gpt_neox").config), 1.0)


def test_exchanged_factors_are_relative_to_plain_rope(tmp_path):
    base = stock(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    geometry, factors = geometry_of(base.config), RopeFactors((1, 1, 2, 2, 3, 3, 4, 4), 1.25)
    (tmp_path / "f.csv").write_text(to_csv(factors, geometry))
    np.testing.assert_allclose(np.loadtxt(tmp_path / "f.csv"), [2, 2, 4, 4, 6, 6, 8, 8], rtol=1e-5)
    config = {"rope_scaling": {"type": "longrope", "long_factor": [2, 2, 4, 4, 6, 6, 8, 8]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_factors(tmp_path / "f.csv", geometry, 1.25) == read_factors(tmp_path, geometry, 1.25) == factors
