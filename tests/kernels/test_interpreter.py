"""The repaired interpreter must do what a GPU does. With a GPU, the same expectations are checked on it."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl


class Buffers(NamedTuple):
    source: torch.Tensor
    rest: tuple


@triton.jit
def _bfloat16_kernel(x, out, repeats):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    rounded = tl.load(x + offsets).to(tl.bfloat16)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(repeats):
        total = tl.dot(-rounded, tl.where(rounded > 0, rounded * rounded, rounded), total)
    tl.store(out + offsets, total)


@triton.jit
def _wide_products_kernel(x, words, factor):
    value = tl.load(x)
    tl.store(x, tl.fma(value, value, -factor))
    word = tl.load(words)
    tl.store(words, tl.umulhi(word, word))


@triton.jit
def _access_kernel(buffers, count, ACTION: tl.constexpr):
    offsets = tl.arange(0, 16)
    pointers = buffers.rest[0] + offsets
    if ACTION == "load":
        tl.store(buffers.source + offsets, tl.load(pointers, offsets < count, 0.0))
    elif ACTION == "store":
        tl.store(pointers, tl.load(buffers.source + offsets), offsets < count)
    else:
        tl.atomic_add(pointers, tl.load(buffers.source + offsets), offsets < count)


@triton.jit
def _promotions_kernel(words, wide, x, large):
    offsets = tl.arange(0, 2)
    tl.store(words + offsets, (offsets + large) * 2 - 1)
    tl.store(wide + offsets, 3 - (offsets.to(tl.int64) + large) * 2)
    tl.store(x + offsets, (tl.load(x + offsets) + 1e-9 - 1) / 2 + offsets)


def test_operands_keep_their_width(device):
    words, wide = (torch.zeros(2, dtype=torch.int64, device=device) for _ in range(2))
    x = torch.ones(2, device=device)
    _promotions_kernel[(1,)](words, wide, x, 2**30 + 1)
    assert words.tolist() == [1 - 2**31, 3 - 2**31]
    assert wide.tolist() == [1 - 2**31, -1 - 2**31]
    assert x.tolist() == [0, 1]


def test_bfloat16_in_a_loop_with_a_run_time_bound(device):
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(device)
    out = torch.empty_like(x)
    _bfloat16_kernel[(1,)](x, out, 3)
    rounded = x.bfloat16()
    expected = -3 * rounded.double() @ torch.where(rounded > 0, rounded * rounded, rounded).double()
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-4)


def test_fma_rounds_once_and_umulhi_is_unsigned(device):
    x = torch.tensor([1 + 2**-12], device=device)
    words = torch.tensor([-1], dtype=torch.int32, device=device)
    _wide_products_kernel[(1,)](x, words, 1.0)
    assert x.item() == 2**-11 + 2**-24
    assert words.item() == -2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not check bounds")
@pytest.mark.parametrize("action", ["load", "store", "atomic"])
def test_an_access_past_the_end_is_caught(action):
    buffers = Buffers(torch.ones(16), (torch.zeros(10),))
    _access_kernel[(1,)](buffers, 10, action)
    with pytest.raises(Exception, match="out of bounds"):
        _access_kernel[(1,)](buffers, 11, action)
