"""Tensor subclasses other than DTensor."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import fa_modules
from tests.functional.helpers import assert_close, make_mask, make_qkv, with_gradients
from tests.support.oracle import exact_attention


class Doubling(torch.Tensor):
    """Gives attention a meaning of its own, as a library's sharded tensor does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is F.scaled_dot_product_attention else result


class Tagged(torch.Tensor):
    """Has no code of its own."""


@pytest.mark.parametrize("position", range(3))
def test_a_subclass_runs_its_own_attention(position, device, kernel_calls):
    qkv = make_qkv(device)
    mixed = [x.as_subclass(Doubling) if index == position else x for index, x in enumerate(qkv)]
    with pytest.warns(fa_modules.FallbackWarning, match="the tensor subclass Doubling has code of its own"):
        out = fa_modules.scaled_dot_product_attention(*(x.transpose(1, 2) for x in mixed), is_causal=True)
    assert_close(out.transpose(1, 2), 2 * exact_attention(*qkv, causal="top_left"))
    assert "Doubling" in fa_modules.explain(*mixed).reason and not kernel_calls


def test_options_keep_their_meaning_there(device):
    q, k, v = make_qkv(device, heads=4, kv_heads=2)
    key_mask = make_mask(device, 2, 9)
    key_mask[0] = False
    k = k.detach().masked_fill(~key_mask[..., None, None], torch.nan).requires_grad_()
    masks = {"key_mask": key_mask, "query_mask": make_mask(device, 2, 7), "mask": make_mask(device, 1, 4, 7, 9)}
    for options, factor in [
        (masks | {"bias": torch.randn(2, 1, 7, 9, device=device), "causal": "bottom_right", "scale": 0.4}, 2),
        (masks | {"softcap": 2.0}, 1),  # which PyTorch's function lacks
    ]:
        actual = with_gradients(lambda q, *kv: fa_modules.attention(q.as_subclass(Doubling), *kv, **options), q, k, v)  # noqa: B023
        assert_close(actual, [factor * x for x in with_gradients(partial(exact_attention, **options), q, k, v)])


def test_a_subclass_without_code_counts_as_a_tensor(device):
    qkv = make_qkv(device)
    assert fa_modules.explain(*(x.as_subclass(Tagged) for x in qkv)) == fa_modules.explain(*qkv)


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, lambda x: TwoTensor(x, x.clone())], ids=["gathered", "two"])
def test_the_kernels_never_read_a_wrapper_as_memory(wrap, device, kernel_calls):
    q, k, v = make_qkv(device, (1,), heads=1)
    out = fa_modules.attention(q, wrap(k.detach()), wrap(v.detach()), backend="flash", precision="fp32")
    (grad,) = torch.autograd.grad(out, q, torch.ones(out.shape, device=device))
    exact = exact_attention(q, k, v)
    assert_close([getattr(x, "b", x) for x in (out, grad)], [exact, *torch.autograd.grad(exact.sum(), q)])
    assert kernel_calls.backward
