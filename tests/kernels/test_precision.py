"""The promise of each precision mode, over seeded shapes, masks, magnitudes, sharpness and offsets."""

import random

import pytest
import torch

import fa_modules
from tests.support.interpreter import truncating_products
from tests.support.oracle import exact_attention
from tests.support.promises import Truth
from tests.support.regimes import HARD, ORDINARY, draw_inputs
from tests.support.rig import only


def check_regime(rig, regime, seed):
    choice = random.Random(f"{regime} {rig.mode.name} {seed}")
    q_len, k_len = (rig.length(choice.randint(40, rig.sized(100, 1500))) for _ in range(2))
    heads = rig.sized(1, 2)
    inputs = draw_inputs(regime, seed, (1, q_len, heads, 64), (1, k_len, choice.choice([1, heads]), 64))
    key_mask = rig.pattern(k_len, choice.choice(["1110", "0111", "11011"]))
    options = choice.choice([{}, {"causal": "top_left"}, {"key_mask": key_mask}, {"window": (16, 0)}])
    print(f"seed {seed}, lengths {q_len} and {k_len}, {list(options)}")  # shown if it fails
    rig.check(*(x.to(rig.device, rig.mode.dtype) for x in inputs), hard=regime in HARD, **options)


@only("fp16", "bf16", "fp32", "auto")
@pytest.mark.parametrize("regime", ORDINARY)
def test_ordinary_data(rig, regime):
    for seed in range(rig.sized(2, 20)):
        check_regime(rig, regime, seed)


@only("half_inputs", "bfloat_inputs", "fp32", "auto")
@pytest.mark.parametrize("regime", HARD)
def test_hard_data(rig, regime):
    for seed in range(rig.sized(3 if rig.mode.name == "auto" else 1, 20)):
        check_regime(rig, regime, seed)


@pytest.mark.parametrize(
    ("rig", "regime", "seed"),
    [(("portable", "half_inputs"), "offset_all", 7), (("portable", "bfloat_inputs"), "outlier_tokens", 8)],
    indirect=["rig"],
    ids=str,
)
def test_the_backward_sees_more_of_the_output_than_its_half_precision_holds(rig, regime, seed):
    """With rowsum(dO * O) taken from the rounded output, these have 3 to 5 times plain PyTorch's error."""
    check_regime(rig, regime, seed)


@only("fp32", families=("portable",))
def test_a_long_query_that_picks_one_key_adds_no_noise_to_dk(rig):
    check_regime(rig, "outlier_tokens", 56)


@only("fp32", families=("portable",))
def test_a_long_key_that_has_all_the_weight_adds_no_noise_to_dq(rig):
    """A norm after the attention makes dO orthogonal to O, so that delta is nothing but rounding."""
    q, k, v = rig.qkv(64, 16, dim=32)
    k[:, 0], k[..., 0] = 0, 0
    k[:, 0, :, 0], q[..., 0] = 1e4, q[..., 0].sign()
    out, grad = exact_attention(q, k, v).float(), rig.randn(*q.shape)
    grad -= out * (grad * out).sum(-1, keepdim=True) / out.square().sum(-1, keepdim=True)
    rig.check(q, k, v, grad, hard=True)
    assert rig.errors["dq"] < 2e-6


@only("fp32", families=("portable",))
def test_hi_lo_keeps_its_running_sums_outside_the_tensor_cores(rig):
    """Inside, each step would cut a little off a sum of terms with one sign."""
    q, k, v = rig.qkv(16, 2048, dim=16)
    with truncating_products():
        rig.check(q, k, v + 4, rig.randn(*q.shape) + 4, hard=True)
    assert rig.errors["out"] < 1e-6


def _mixed_heads(rig):
    """Two samples of two heads: the first sample's second head is sharp, and the second's first has offset values."""
    q, k, v = rig.qkv(60, batch=(2,), heads=2)
    q[0, :, 1] *= 100
    v[1, :, 0] += 200
    return q, k, v


@only("auto")
@pytest.mark.parametrize("copies", [1, pytest.param(20, marks=pytest.mark.gpu)])  # many heads are cast by lone warps
def test_auto_decides_for_each_sample_and_head(rig, copies):
    with fa_modules.track_precision() as usage:
        rig.check(*(x.repeat(copies, 1, 1, 1) for x in _mixed_heads(rig)), hard=True)
    assert (usage.heads, usage.split_heads) == (4 * copies, 2 * copies)


@only("auto")
@pytest.mark.parametrize("regime", ["normal", "magnitudes"])
def test_auto_keeps_normal_data_on_fp16(rig, regime):
    shape = (1, rig.sized(200, 4096), 2, 64)
    with fa_modules.track_precision() as usage:
        rig.attend(*(x.to(rig.device) for x in draw_inputs(regime, 0, shape, shape)[:3]))
    assert usage.fp16_share == 1


@pytest.mark.gpu
@only("auto")
def test_auto_decides_anew_in_each_graph_replay(rig):
    inputs = [*rig.qkv(60, batch=(2,), heads=2), rig.qkv(60, batch=(2,), heads=2)[0]]
    rig.run(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = rig.run(*inputs)
    for static, new in zip(inputs, _mixed_heads(rig), strict=False):
        static.copy_(new)
    graph.replay()
    Truth(*inputs).assert_promise(results, rig.mode, hard=True)
