"""Our `scaled_dot_product_attention` against PyTorch's."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from fa_modules import scaled_dot_product_attention
from tests.functional.helpers import assert_close, make_qkv, on_routes, with_gradients
from tests.support.oracle import exact_attention

stock = torch.nn.functional.scaled_dot_product_attention


def exact_stock(*tensors, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return stock(*(x.double() for x in tensors), attn_mask=attn_mask, **options)


@pytest.fixture(scope="module")
def opinfo_samples(device):
    pytest.importorskip("expecttest")
    with mock.patch.object(torch.backends, "disable_global_flags"):  # the import would lock them for later tests
        from torch.testing._internal.common_methods_invocations import op_db

    (opinfo,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    return list(opinfo.sample_inputs(device, torch.float32, requires_grad=True))


@on_routes("reference", "fallback", "kernels")
def test_pytorchs_own_samples(opinfo_samples, settings, device):
    assert len(opinfo_samples) > 10
    interpreted = settings["backend"] == "flash" and device.type == "cpu"
    for sample in opinfo_samples[:: 4 if interpreted else 1]:  # every fourth still has each shape and mask
        tensors, options = (sample.input, *sample.args), sample.kwargs
        if options["dropout_p"]:  # no two implementations drop the same weights
            out = scaled_dot_product_attention(*tensors, **options, **settings)
            assert out.shape == stock(*tensors, **options).shape and out.isfinite().all()
            continue
        actual = with_gradients(partial(scaled_dot_product_attention, **options, **settings), *tensors)
        # The samples are uniform in [-9, 9], so the scores are sharp, and fp32 itself is this far from float64.
        torch.testing.assert_close(
            [x.double() for x in actual],
            [x.double() for x in with_gradients(partial(exact_stock, **options), *tensors)],
            rtol=1e-4,
            atol=1e-3,
        )


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "options"),
    [
        ((5, 8), (6, 8), (6, 4), (5, 6), {}),
        ((5, 8), (3, 6, 8), (6, 8), (3, 1, 6), {}),
        ((2, 1, 5, 8), (1, 3, 6, 8), (2, 3, 6, 8), (5, 1), {}),
        ((2, 3, 5, 8), (2, 1, 6, 8), (2, 3, 6, 8), None, {"is_causal": True}),
        ((2, 2, 3, 5, 8), (2, 1, 3, 6, 8), (3, 6, 8), (2, 1, 5, 6), {"scale": 0.1}),
        ((2, 6, 5, 8), (2, 2, 6, 8), (2, 3, 6, 8), None, {"enable_gqa": True}),
        ((2, 4, 5, 8), (1, 2, 6, 8), (1, 2, 6, 8), (4, 5, 6), {"enable_gqa": True}),
    ],
)
def test_broadcasting(query, key, value, mask, options):
    tensors = [torch.randn(shape, requires_grad=True) for shape in (query, key, value)]
    for attn_mask in [None] if mask is None else [torch.randn(mask), torch.rand(mask) > 0.3]:
        actual = with_gradients(partial(scaled_dot_product_attention, attn_mask=attn_mask, **options), *tensors)
        assert_close(actual, with_gradients(partial(exact_stock, attn_mask=attn_mask, **options), *tensors))


def test_causal_bias_objects():
    tensors = make_qkv("cpu")
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), causal_lower_right(7, 9))
    assert_close(out.transpose(1, 2), exact_attention(*tensors, causal="bottom_right"))


@pytest.mark.parametrize(
    "change",
    [
        {"query": torch.ones(8)},
        {"query": torch.ones(2, 4, 5, 8, dtype=torch.int64)},
        {"key": torch.ones(2, 4, 6, 7)},
        {"key": torch.ones(3, 4, 6, 8)},
        {"key": torch.ones(2, 4, 6, 8, device="meta")},
        {"value": torch.ones(2, 4, 7, 4)},
        {"key": torch.ones(2, 2, 6, 8), "value": torch.ones(2, 2, 6, 8)},
        {"key": torch.ones(2, 3, 6, 8), "value": torch.ones(2, 3, 6, 8), "enable_gqa": True},
        {"attn_mask": torch.ones(5, 7)},
        {"attn_mask": torch.ones(3, 2, 4, 5, 6)},
        {"attn_mask": torch.ones(5, 6, dtype=torch.int64)},
        {"attn_mask": torch.ones(5, 6, dtype=torch.float16)},
        {"attn_mask": causal_lower_right(5, 6), "is_causal": True},
        {"is_causal": 1},
        {"dropout_p": 1.5},
    ],
    ids=lambda change: ",".join(change),
)
def test_raises_where_pytorch_raises(change):
    arguments = {"query": torch.ones(2, 4, 5, 8), "key": torch.ones(2, 4, 6, 8), "value": torch.ones(2, 4, 6, 8)}
    with pytest.raises((RuntimeError, TypeError, ValueError)), sdpa_kernel(SDPBackend.MATH):
        stock(**arguments | change)
    with pytest.raises((TypeError, ValueError), match="got"):
        scaled_dot_product_attention(**arguments | change)


@pytest.mark.parametrize("heads_first", [True, False])
def test_the_result_is_laid_out_as_pytorchs_is(heads_first):
    x = torch.randn(2, 3, 5, 8) if heads_first else torch.randn(2, 5, 3, 8).transpose(1, 2)
    assert scaled_dot_product_attention(x, x, x).stride() == stock(x, x, x).stride() == x.stride()


PADDING_FORMS = {
    "bool": lambda keep: keep[:, None, None],
    "expanded": lambda keep: keep[:, None, None].expand(-1, 2, 7, -1),
    "one for all samples": lambda keep: keep[0],
    "additive": lambda keep: torch.where(keep, 0.0, -torch.inf)[:, None, None],
}


@on_routes("fallback", "kernels")
@pytest.mark.parametrize("form", PADDING_FORMS)
def test_padding_may_hold_nan(form, settings, device):
    keep = (torch.arange(9, device=device) % 4 != 1)[None]
    q, k, v = make_qkv(device, (1,))
    k, v = (x.detach().masked_fill(~keep[..., None, None], torch.nan).requires_grad_() for x in (k, v))

    def attend(*qkv):
        tensors = [x.transpose(1, 2) for x in qkv]
        return scaled_dot_product_attention(*tensors, PADDING_FORMS[form](keep), **settings).transpose(1, 2)

    assert_close(with_gradients(attend, q, k, v), with_gradients(partial(exact_attention, key_mask=keep), q, k, v))


def test_padded_queries_may_hold_nan():
    (q, k, v), keep = make_qkv("cpu"), torch.arange(14).view(2, 7) % 4 != 1
    q = q.masked_fill(~keep[..., None, None], torch.nan)
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), keep[:, None, :, None])
    assert_close(out.transpose(1, 2), exact_attention(q, k, v, query_mask=keep))
