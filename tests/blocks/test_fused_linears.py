"""The q, k and v projections of a large input as one step of autograd, against the layers in float64."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fa_modules.blocks.fused import linears
from tests.blocks.cases import assert_close, autocast, results
from tests.blocks.test_fused_qk import exact_results, self_attention


@pytest.fixture
def joined(monkeypatch):
    """Makes any input large enough, and lists those whose projections were joined."""
    inputs, apply = [], linears._Linears.apply
    monkeypatch.setattr(linears, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(linears._Linears, "apply", lambda x, *parameters: inputs.append(x) or apply(x, *parameters))
    return inputs


@pytest.mark.parametrize("options", [{}, {"qkv_bias": True, "heads": 2, "kv_heads": 1}], ids=str)
def test_every_gradient_in_fp32(options, device, joined):
    block, x = self_attention(device, precision="fp32", **options), torch.randn(2, 5, 16, device=device)
    assert_close(results(block, [x]), exact_results(block, [x]), 1e-5)
    assert len(joined) == 1


def test_autocast_in_a_checkpoint(device, joined):
    block, x = self_attention(device, qkv_bias=True), torch.randn(5, 16, device=device)
    actual = results(block, [x], call=autocast(lambda x: checkpoint(block, x, use_reentrant=False)))
    assert_close(actual, exact_results(block, [x]), 4 * torch.finfo(torch.float16).eps)
    assert [y.dtype for y in joined] == [torch.float16] * 2


def test_second_derivatives_and_frozen_layers():
    x, *parameters = (torch.randn(shape, dtype=torch.float64) for shape in [(6, 4), (5, 4), (5,), (3, 4), (3,)])
    for trained in ([], parameters[1:3]):
        for leaf in (x, *trained):
            leaf.requires_grad_()
        assert torch.autograd.gradcheck(linears._Linears.apply, (x, *parameters))
        assert torch.autograd.gradgradcheck(linears._Linears.apply, (x, *parameters))


def test_a_norm_may_work_in_place(device, joined):
    block = self_attention(device, precision="fp32", qkv_bias=True, qk_norm="rms_norm")
    block.norm_q.register_forward_pre_hook(lambda norm, inputs: inputs[0].add_(1))
    x = torch.randn(2, 5, 16, device=device)
    assert_close(results(block, [x]), exact_results(block, [x]), 1e-5)
    assert joined


def test_a_layer_with_a_hook_is_called(device, joined):
    block, x = self_attention(device, precision="fp32"), torch.randn(5, 16, device=device)
    block.to_k.register_forward_hook(lambda layer, inputs, out: 2 * out)
    assert_close(results(block, [x]), exact_results(block, [x]), 1e-5)
    assert not joined
