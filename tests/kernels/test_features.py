"""Each option of the kernels, forward and backward, against float64."""

import pytest
import torch

from tests.support.oracle import exact_attention, relative_error
from tests.support.rig import in_turns, only

PORTABLE = ("portable",)


def test_several_tiles_with_grouped_heads(rig):
    rig.check(*rig.qkv(150, 140, heads=2, kv_heads=1))


@only("bfloat_inputs", "auto")
@pytest.mark.parametrize("batch", [(), (2, 2), (2, 1, 2)], ids=str)
def test_any_number_of_batch_dimensions(rig, batch):
    q, k, v = rig.qkv(20, 30, batch=batch)
    rig.check(q, k, v, key_mask=rig.rand(*batch, k.shape[-3]) < 0.7, scale=0.1)


@only("bfloat_inputs", families=PORTABLE)
@pytest.mark.parametrize(("q_len", "k_len"), [(16, 13), (24, 31)])
def test_many_short_sequences_take_a_tile_of_their_own_size(rig, q_len, k_len):
    batch = rig.sized(4, 512)
    q, k, v = rig.qkv(q_len, k_len, batch=(batch,), heads=4, kv_heads=2, dim=40)
    rig.check(q, k, v, key_mask=rig.rand(batch, k_len) < 0.8, causal="bottom_right")


@only("half_inputs", "fp32")
@pytest.mark.parametrize(
    ("window", "causal"),
    [((0, 0), False), ((40, 3), False), ((None, 5), False), ((5, None), False), ((70, None), "bottom_right")],
    ids=str,
)
def test_windows(rig, window, causal):
    rig.check(*rig.qkv(140, 170), window=window, causal=causal)


def _bias(*shape, dtype=None):
    return lambda rig: {"bias": rig.randn(*shape, dtype=dtype).requires_grad_()}


def _mask(*shape):
    return lambda rig: {"mask": rig.rand(*shape) < 0.6}


def _lse(rig):
    return {"return_lse": True, "grad_lse": rig.randn(2, 2, rig.length(70), dtype=torch.float32)}


def _query_mask(rig):
    return {"query_mask": rig.pattern(rig.length(70), "0110", "1011")}


def _everything(rig):
    options = {"softcap": 5.0, "alibi_slopes": rig.rand(2, 2) / 8, "window": (30, None), "causal": "bottom_right"}
    options |= {"dropout_p": 0.2, "key_mask": rig.pattern(45, "011", "101")}
    return options | _bias(1, 2, 70, 45)(rig) | _mask(2, 1, 70, 45)(rig) | _lse(rig) | _query_mask(rig)


@in_turns(
    "options",
    {
        "softcap": lambda rig: {"softcap": 2.0},
        "bias_of_each_sample": _bias(2, 2, 70, 45),
        "bias_of_all_heads": _bias(2, 1, 70, 45, dtype=torch.bfloat16),
        "bias_of_keys": _bias(2, 1, 1, 45),
        "alibi": lambda rig: {"alibi_slopes": rig.rand(2) / 8},
        "everything": _everything,
        "bias_of_queries": _bias(1, 2, 70, 1, dtype=torch.float32),
        "dense_mask": _mask(1, 2, 70, 45),
        "mask_of_keys": _mask(2, 2, 1, 45),
        "mask_of_queries": _mask(2, 1, 70, 1),
        "everything_again": _everything,
    },
    PORTABLE,
)
def test_terms_of_the_scores(rig, options):
    rig.check(*rig.qkv(70, 45, batch=(2,), heads=2, kv_heads=1, dim=32), **options(rig))


@in_turns("options", {"lse": _lse, "query_mask": _query_mask})
def test_results_by_query(rig, options):
    rig.check(*rig.qkv(70, 45, batch=(2,), heads=2), **options(rig))


@only("bfloat_inputs", "fp16", families=PORTABLE)
@pytest.mark.parametrize("bias_batch", [(1, 1), (2, 1), (1, 3)], ids=str)
@pytest.mark.xdist_group("bias")
def test_a_pair_bias_sums_its_gradient_over_the_rows_that_share_it(rig, bias_batch):
    q, k, v = rig.qkv(21, batch=(2, 3), dim=32)
    rig.check(q, k, v, bias=rig.randn(*bias_batch, 1, 21, 21).requires_grad_(), key_mask=rig.rand(2, 3, 21) < 0.8)


@in_turns("causal", {"top_left": "top_left", "bottom_right": "bottom_right"})
def test_packed_sequences_with_a_window_and_dropout(rig, causal):
    q, k, v = rig.qkv(rig.sized(150, 2000), rig.sized(160, 2100), batch=(), heads=2, kv_heads=1)
    cu_seqlens = rig.offsets(0, 3, len(q) * 2 // 3, len(q)), rig.offsets(0, 20, len(k) // 2, len(k))
    rig.check(q, k, v, cu_seqlens=cu_seqlens, causal=causal, window=(50, None), dropout_p=0.1)


TANGENT_LIMITS = {
    "half_inputs": 2e-3,
    "bfloat_inputs": 1.6e-2,
    "fp16": 1.5e-3,
    "bf16": 8e-3,
    "fp32": 2e-6,
    "auto": 5e-3,
}


@only(families=PORTABLE)
@pytest.mark.xdist_group("bias")
def test_forward_mode_derivative_and_a_backward_through_its_primal(rig):
    primals = (*rig.qkv(70, 45, batch=(2,), dim=32), rig.randn(1, 1, 70, 45))
    tangents = tuple(rig.randn(*x.shape) for x in primals)
    key_mask, grad_out = rig.pattern(45, "011", "101"), rig.randn(*primals[0].shape)

    def derivatives(attend, primals, tangents):
        q = primals[0].detach().requires_grad_()
        out, out_dot = torch.func.jvp(
            lambda q, k, v, bias: attend(q, k, v, bias=bias, key_mask=key_mask), (q, *primals[1:]), tangents
        )
        return out, out_dot, torch.autograd.grad(out, q, grad_out.to(out.dtype))[0]

    ours = derivatives(rig.attend, primals, tangents)
    assert rig.calls.tangent == rig.calls.backward == 1
    exact = derivatives(exact_attention, *(tuple(x.double() for x in group) for group in (primals, tangents)))
    assert max(map(relative_error, ours, exact)) <= TANGENT_LIMITS[rig.mode.name]
