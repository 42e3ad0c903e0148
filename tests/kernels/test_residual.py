"""The eight bits that are kept beside a half-precision output."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from fa_modules.kernels.parts.residual import residual_of, with_residual


@triton.jit
def round_and_restore(values, rounded, restored, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    x = tl.load(values + places)
    dtype: tl.constexpr = rounded.dtype.element_ty
    tl.store(rounded + places, x.to(dtype))
    tl.store(restored + places, with_residual(x.to(dtype), residual_of(x, dtype)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_residual_restores_ties_and_their_neighbours(device, dtype):
    last_place = torch.finfo(dtype).eps
    ties = 1 + last_place * (torch.arange(64, device=device) + 0.5)  # half of them round down
    near = torch.cat([ties + nudge * 2.0**-23 for nudge in (0, -1, 1, 255, -256, 1000)])
    values = torch.cat([near, -near, 1 + torch.rand(256, device=device)])
    rounded, restored = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    round_and_restore[(1,)](values, rounded, restored, len(values))
    assert torch.equal(rounded, values.to(dtype))
    assert (restored - values).abs().max() <= last_place / 256
