"""Rows whose largest scores come late, so that the forward has to rescale all that it has summed."""

import pytest
import torch

from tests.support.oracle import relative_error
from tests.support.rig import only

DIM = 64
# What is added to every query's scores, by the key's place from 0 to 1.
PROFILES = {
    "peak": lambda place: 15.0 * (place == place[-9]),
    "peak_that_would_overflow": lambda place: 80.0 * (place == place[-9]),
    "peak_with_a_large_maximum": lambda place: 400.0 * (place == place[-9]),
    "ramp": lambda place: 120 * place - 80,
    "after_a_large_maximum": lambda place: -1e4 * (place < 0.5),
}


def _with_profile(rig, profile):
    q, k, v = rig.qkv(rig.sized(16, 600), rig.sized(200, 4000), heads=2, dim=DIM)
    q[..., 0] = DIM**0.5
    k[..., 0] = profile(torch.linspace(0, 1, k.shape[1], device=rig.device))[:, None]
    return q, k, v


@only("bfloat_inputs")
@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_results_keep_their_promise(rig, profile):
    rig.check(*_with_profile(rig, profile), hard=True)


@only("bfloat_inputs")
def test_rounding_the_weight_of_a_peak_does_not_reach_the_gradients(rig):
    """The other keys hold about 1% of a row, and dk is that small. The peak's rounding would be a tenth of it."""
    q, k, v = _with_profile(rig, lambda place: (4.6 + torch.tensor(len(place)).log()) * (place == place[-9]))
    grad_out = rig.randn(*q.shape)
    results = rig.run(q, k, v, grad_out)
    exact = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    torch.nn.functional.scaled_dot_product_attention(*exact).backward(grad_out.double().transpose(1, 2))
    assert relative_error(results["dk"], exact[1].grad.transpose(1, 2)) < 1e-2


@only("bfloat_inputs")
@pytest.mark.parametrize("factor", [5.0, 15.0, 1e4, torch.nan])
def test_no_bit_of_a_row_depends_on_other_queries(rig, factor):
    q, k, v = rig.qkv(rig.sized(16, 600), rig.sized(200, 4000), heads=2, dim=DIM)
    q *= 1 + 20 * rig.rand(*q.shape[:-1], 1) ** 2
    changed = q.clone()
    changed[:, 1::2] = rig.randn(*changed[:, 1::2].shape) * factor
    assert torch.equal(rig.attend(q, k, v)[:, ::2], rig.attend(changed, k, v)[:, ::2])
