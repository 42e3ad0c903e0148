"""AlphaFold 3's attention block, against algorithms 24 and 26 written out in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fa_modules import AttentionPairBias, Padding
from fa_modules.functional import observers
from tests.blocks.cases import assert_close, autocast, results

SAMPLES, TOKENS, C_A, C_Z, C_S, HEADS = 2, 7, 12, 6, 10, 2


def build(device, c_s, **options):
    torch.manual_seed(0)
    block = AttentionPairBias(C_A, C_Z, 8, HEADS, c_s=c_s, **options)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    shapes = [(SAMPLES, TOKENS, C_A), (TOKENS, TOKENS, C_Z)] + ([(SAMPLES, TOKENS, c_s)] if c_s else [])
    mask = torch.tensor([1, 1, 0, 1, 1, 1, 0], device=device)
    return block.to(device), [torch.randn(shape).to(device) for shape in shapes], mask


def ours(block, a, z, s=None, *, mask):
    return block(a, z, mask, s=s)


def algorithm_24(block, a, z, s=None, *, mask):
    weights = dict(block.named_parameters())

    def linear(name, x):
        return F.linear(x, weights[f"linear_{name}.weight"], weights.get(f"linear_{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], *(weights.get(f"layer_norm_{name}.{key}") for key in ("weight", "bias")))

    a = norm("a", a)
    if s is not None:
        a = linear("scale", norm("s", s)).sigmoid() * a + linear("shift", norm("s", s))
    q, k, v, g = (linear(name, a).unflatten(-1, (HEADS, -1)) for name in "qkvg")
    scores = torch.einsum("sihc,sjhc->sijh", q, k) / q.shape[-1] ** 0.5 + linear("z", norm("z", z))
    attention = (scores + 1e9 * (mask[..., None, :, None] - 1)).softmax(2)
    out = linear("o", (g.sigmoid() * torch.einsum("sijh,sjhc->sihc", attention, v)).flatten(-2))
    return out if s is None else linear("output_gate", s).sigmoid() * out


@pytest.mark.parametrize("c_s", [None, C_S])
def test_every_gradient(c_s, backend, tolerance, device):
    block, inputs, mask = build(device, c_s, backend=backend)
    double = copy.deepcopy(block).double()
    exact = results(double, [x.double() for x in inputs], call=partial(algorithm_24, double), mask=mask.double())
    assert_close(results(block, inputs, call=partial(ours, block), mask=mask), exact, tolerance)


@pytest.mark.parametrize("shared_s", [False, True])
def test_samples_share_one_bias_even_under_masks_of_their_own(shared_s):
    block, (a, z, s), mask = build("cpu", C_S)
    s, masks = s[0] if shared_s else s, torch.stack([mask, mask.flip(0)])
    calls = []
    with observers.observe(calls.append):
        out = block(a[None], z[None], Padding.from_mask(masks[None]), s=s[None])
    assert calls[0].inputs.bias.shape == (1, 1, HEADS, TOKENS, TOKENS)
    torch.testing.assert_close(out[0], algorithm_24(block, a, z, s, mask=masks))


def test_nan_in_padding_reaches_nothing(device):
    block, inputs, mask = build(device, C_S, precision="fp32")
    keep = mask.bool()[:, None]
    spoilt = [x.masked_fill(~keep, torch.nan) for x in inputs]
    spoilt[1] = spoilt[1].masked_fill(~keep[..., None], torch.nan)
    actual, expected = (results(block, x, keep, partial(ours, block), mask=mask) for x in (spoilt, inputs))
    assert_close(actual, expected, 1e-5)


def test_padding_that_overflows_fp16_reaches_nothing(device):
    block, (a, z, s), mask = build(device, C_S, backend="reference")
    keep, call = mask.bool()[:, None], autocast(partial(ours, block))
    actual, expected = (results(block, [a, z, s.where(keep, fill)], keep, call, mask=mask) for fill in (1e6, 0))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("c_s", [None, C_S])
def test_a_fresh_block_gives_zeros_and_compiles_whole(c_s):
    _, inputs, mask = build("cpu", c_s)
    block = torch.compile(AttentionPairBias(C_A, C_Z, 8, HEADS, c_s=c_s), backend="eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(block, *inputs, mask=mask)
    assert out.dtype == torch.bfloat16 and torch.equal(out, torch.zeros_like(inputs[0]))


def test_bad_input_is_named():
    block, (a, z, s), mask = build("cpu", C_S)
    with pytest.raises(TypeError, match="s must be given if and only if c_s was, got c_s=10 and NoneType"):
        block(a, z, mask)
    with pytest.raises(ValueError, match=r"z must have the shape \[2, 7, 7, 6\] .*, got \[3, 7, 7, 6\]"):
        block(a, z.expand(3, -1, -1, -1), mask, s=s)
    with pytest.raises(ValueError, match=r"mask must have the shape \[7\] .*, got \[6\]"):
        block(a, z, mask[1:], s=s)
