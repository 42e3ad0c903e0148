"""The qk norm and the rotary embedding on their fused kernel, against the layers in float64."""

import copy

import pytest
import torch

from fa_modules import CrossAttention, SelfAttention, swap_attention
from tests.blocks.cases import assert_close, autocast, randomized, results


def exact_results(block, inputs, call=None, **arguments):
    block = copy.deepcopy(block).double()
    swap_attention(block, backend="reference")
    return results(block, [x.double() for x in inputs], call=call and call(block), **arguments)


def self_attention(device, heads=1, **options):
    torch.manual_seed(0)
    return randomized(SelfAttention(16, heads, backend="flash", **options), device)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (19, {"qk_norm": "rms_norm", "rotary": True, "head_dim": 72, "heads": 3, "kv_heads": 1}),
        (5, {"qk_norm": "layer_norm", "rotary": True, "head_dim": 6, "rotary_base": 50, "qkv_bias": True}),
        (5, {"rotary": True}),
        pytest.param(601, {"qk_norm": "rms_norm", "rotary": True, "head_dim": 128, "heads": 24}, marks=pytest.mark.gpu),
        pytest.param(601, {"qk_norm": "layer_norm", "head_dim": 64, "heads": 5}, marks=pytest.mark.gpu),
    ],
)
def test_every_gradient_in_fp32(length, options, device, fused_stages):
    block, x = self_attention(device, precision="fp32", **options), torch.randn(2, length, 16, device=device)
    assert_close(results(block, [x]), exact_results(block, [x]), 1e-5 if length < 100 else 5e-5)
    assert fused_stages.forward == fused_stages.backward == ["qk"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_shared_positions(dtype, device, fused_stages):
    block, x = self_attention(device, qk_norm="rms_norm", rotary=True), torch.randn(2, 5, 16, device=device)
    positions = torch.tensor([[7, 0, 3000, 3001, -2]], device=device)
    actual = results(block, [x], call=autocast(block, dtype), positions=positions)
    assert_close(actual, exact_results(block, [x], positions=positions), 4 * torch.finfo(dtype).eps)
    assert fused_stages.backward == ["qk"]


def test_cross_attention(device, fused_stages):
    block = randomized(CrossAttention(16, 8, 2, qk_norm="layer_norm", backend="flash", precision="fp32"), device)
    inputs = [torch.randn(2, 3, 16, device=device), torch.randn(1, 70, 8, device=device)]
    assert_close(results(block, inputs), exact_results(block, inputs), 1e-5)
    assert fused_stages.backward == ["qk"]


@pytest.mark.parametrize("qk_norm", [None, "layer_norm"])
def test_second_derivatives(qk_norm, device, fused_stages):
    block = self_attention(device, qk_norm=qk_norm, rotary=True, precision="fp32")
    x = torch.randn(3, 16, device=device)

    def gradient_of(block):
        return lambda x: torch.autograd.grad(block(x).sin().sum(), x, create_graph=True)[0]

    assert_close(results(block, [x], call=gradient_of(block)), exact_results(block, [x], gradient_of), 2e-5)
    assert fused_stages.forward == ["qk"]


@pytest.mark.parametrize("qk_norm", [None, "rms_norm"])
def test_compiled_code_runs_the_same_kernels(qk_norm, device, fused_stages):
    block = self_attention(device, qk_norm=qk_norm, rotary=True, precision="fp32")
    block.norm_k, x = block.norm_q, torch.randn(3, 16, device=device)  # tied weights come to the stage twice
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(results(block, [x], call=compiled), exact_results(block, [x]), 1e-5)
    assert fused_stages.forward == fused_stages.backward == ["qk"]


def test_positions_may_advance_in_place_before_the_backward(device, fused_stages):
    block, x = self_attention(device, rotary=True, precision="fp32"), torch.randn(3, 16, device=device)
    positions = torch.arange(3, device=device)

    def call(x):
        out = block(x, positions=positions)
        positions.add_(3)
        return out

    assert_close(results(block, [x], call=call), exact_results(block, [x]), 1e-5)
    assert fused_stages.backward == ["qk"]


def test_vmap_over_a_backward(device, fused_stages):
    block, x = self_attention(device, rotary=True, precision="fp32"), torch.randn(3, 16, device=device)
    out, seeds = block(x.requires_grad_()), torch.randn(2, 3, 16, device=device)

    def pull_back(seed):
        return torch.autograd.grad(out, x, seed, retain_graph=True)[0]

    torch.testing.assert_close(torch.func.vmap(pull_back)(seeds), torch.stack([pull_back(seed) for seed in seeds]))
    assert fused_stages.backward == ["qk"] * 2


def test_it_stands_down_for_hooks_and_learned_positions(device, fused_stages):
    block, x = self_attention(device, qk_norm="rms_norm", rotary=True), torch.randn(3, 16, device=device)
    positions = torch.arange(3.0, device=device, requires_grad=True)
    assert torch.autograd.grad(block(x, positions=positions).sum(), positions)[0].any()
    seen = []
    block.norm_k.register_forward_hook(lambda *_: seen.append("norm_k"))
    block(x)
    assert seen == ["norm_k"] and not fused_stages.forward
