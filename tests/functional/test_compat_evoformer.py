"""cuEquivariance's and DeepSpeed's functions, against the formulas in their documentation."""

import pytest
import torch

from fa_modules.compat import DS4Sci_EvoformerAttention, triangle_attention
from tests.functional.helpers import assert_close, make_mask, on_routes, with_gradients


def draw(device):
    """Heads first. The last row has no key."""
    shapes = [(1, 3, 2, 5, 16), (1, 3, 2, 6, 16), (1, 3, 2, 6, 16), (1, 1, 2, 5, 6)]
    mask = make_mask(device, 1, 3, 1, 1, 6)
    mask[..., 0], mask[:, -1] = True, False
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes], mask


def scores(q, k, bias, scale=0.25):
    return scale * q.double() @ k.double().mT + bias


@on_routes("fallback", "kernels")
def test_triangle_attention_averages_an_empty_row(settings, device):
    def exact(q, k, v, bias):
        return torch.where(mask, scores(q, k, bias, 0.4), -1e9).softmax(-1) @ v.double()

    tensors, mask = draw(device)
    actual = with_gradients(lambda *tensors: triangle_attention(*tensors, mask, 0.4, **settings), *tensors)
    assert_close(actual, with_gradients(exact, *tensors))
    assert actual[0].is_contiguous()


def test_triangle_attention_without_a_batch_and_with_a_repeated_bias():
    (q, k, v, bias), mask = draw("cpu")
    out = triangle_attention(q[0], k[0], v[0], bias[0].repeat(3, 1, 1, 1), mask[0].float())
    assert_close(out, triangle_attention(q, k, v, bias, mask))


def test_lengths_in_place_of_a_mask():
    (q, k, v, bias), mask = draw("cpu")
    lengths = torch.tensor([2, 9, 0], dtype=torch.int32).view(1, 3, 1, 1, 1)
    out, lse, _ = triangle_attention(q, k, v, bias, return_aux=True, kv_lengths=lengths)
    exact, has_keys = torch.where(torch.arange(6) < lengths, scores(q, k, bias), -1e9), lengths > 0
    assert_close([out, lse], [exact.softmax(-1) @ v.double() * has_keys, exact.logsumexp(-1) * has_keys[..., 0]])
    with pytest.raises(ValueError, match="only one of mask and kv_lengths"):
        triangle_attention(q, k, v, bias, mask, kv_lengths=lengths)
    with pytest.raises(ValueError, match=r"mask must have the shape \[batch, rows, 1, 1, 6\], got \[1, 3, 1, 5, 6\]"):
        triangle_attention(q, k, v, bias, mask.expand(-1, -1, -1, 5, -1))


@on_routes("fallback", "kernels")
def test_deepspeeds_function(settings, device):
    def ours(q, k, v, bias):
        tensors = [x.transpose(2, 3) for x in (q, k, v)]
        return DS4Sci_EvoformerAttention(*tensors, [additive, bias], **settings).transpose(2, 3)

    def exact(q, k, v, bias):
        return (scores(q, k, bias) + additive).softmax(-1) @ v.double()

    tensors, mask = draw(device)
    additive = 1e9 * (mask.float() - 1)
    assert_close(with_gradients(ours, *tensors), with_gradients(exact, *tensors))


def test_either_of_deepspeeds_biases_may_be_absent():
    (q, k, v, bias), mask = draw("cpu")
    additive = 1e4 * (mask.float() - 1)
    for biases, total in [([], 0), ([additive], additive), ([None, bias], bias), ((additive, None), additive)]:
        out = DS4Sci_EvoformerAttention(*(x.transpose(2, 3) for x in (q, k, v)), biases)
        assert_close(out.transpose(2, 3), scores(q, k, total).softmax(-1) @ v.double())


def test_a_soft_mask_is_never_taken_for_a_hard_one(device):
    q, soft = torch.randn(1, 2, 6, 2, 16), torch.zeros(1, 2, 1, 1, 6)
    soft[0, 1, ..., 3] = -0.5
    with pytest.raises(ValueError, match=r"got the value -0\.5: add a soft or learned bias to biases\[1\]"):
        DS4Sci_EvoformerAttention(q, q, q, [soft])
    with pytest.raises(ValueError, match="requires a gradient"):
        DS4Sci_EvoformerAttention(q, q, q, [torch.zeros_like(soft, requires_grad=True)])
    if device.type == "cuda":
        out = DS4Sci_EvoformerAttention(*[q.to(device)] * 3, [soft.to(device)])
        assert out[0, 0].isfinite().all() and out[0, 1].isnan().all()
