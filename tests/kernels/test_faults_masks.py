"""Faults that users of fused attention report: masks and packed sequences."""

import pytest
import torch

import fa_modules
from tests.support.promises import differentiate
from tests.support.rig import only


@pytest.mark.xdist_group("padded")
def test_an_msa_mask_with_an_empty_row(rig):
    rows, heads = rig.sized((2, 1), (5, 4))
    q, k, v = rig.qkv(37, batch=(2, rows), heads=heads)
    key_mask = (rig.rand(*k.shape[:3]) < 0.8).float()
    key_mask[1, 0] = 0
    for name, result in rig.check(q, k, v, key_mask=key_mask).items():
        assert not result[1, 0].any(), name


@pytest.mark.xdist_group("padded")
def test_left_padding_and_holes_hide_even_poison(rig):
    q, k, v = rig.qkv(20, 200, batch=(3,))
    key_mask = rig.pattern(k.shape[1], "001111", "110011", "100000")
    hidden, grad_out = ~key_mask[..., None, None], rig.randn(*q.shape)
    clean = rig.check(q, k.masked_fill(hidden, 0), v.masked_fill(hidden, 0), grad_out, key_mask=key_mask)
    assert not clean["dk"][~key_mask].any() and not clean["dv"][~key_mask].any()
    for poison in (torch.nan, min(1e30, torch.finfo(k.dtype).max)):
        poisoned = rig.check(
            q, k.masked_fill(hidden, poison), v.masked_fill(hidden, poison), grad_out, key_mask=key_mask
        )
        assert torch.equal(poisoned["out"], clean["out"])


@only("half_inputs", "auto")
@pytest.mark.xdist_group("padded")
def test_poison_under_a_query_mask(rig):
    q, k, v = rig.qkv(70, 20, batch=(2,))
    query_mask = rig.pattern(q.shape[1], "0101", "0000")
    hidden = ~query_mask[..., None, None]
    q, grad_out = (x.masked_fill(hidden, torch.nan) for x in (q, rig.randn(*q.shape)))
    results = rig.run(q, k, v, grad_out, query_mask=query_mask)
    rig.check(q.nan_to_num(0), k, v, grad_out.nan_to_num(0), query_mask=query_mask)
    rig.truth.assert_promise(results, rig.mode)
    assert not results["out"][~query_mask].any() and not results["dq"][~query_mask].any()


@pytest.mark.xdist_group("padded")
def test_a_key_mask_hides_no_query(rig):
    q, k, v = rig.qkv(77)
    results = rig.check(q, k, v, key_mask=torch.arange(k.shape[1], device=rig.device)[None] < 10)
    assert results["out"].any(-1).all()


@pytest.mark.parametrize("corner", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("q_len", "k_len"), [(2, 5), (5, 2)])
def test_causal_corners(rig, corner, q_len, k_len):
    out = rig.check(*rig.qkv(q_len, k_len), causal=corner)["out"]
    blind = max(0, q_len - k_len) if corner == "bottom_right" else 0
    assert not out[:, :blind].any() and out[:, blind:].any(-1).all()


@pytest.mark.xdist_group("packed")
def test_empty_segments(rig):
    q, k, v = rig.qkv(8, 12, batch=())
    cu_seqlens = rig.offsets(0, 0, len(q), len(q)), rig.offsets(0, 5, len(k) - 3, len(k))
    results = rig.check(q, k, v, cu_seqlens=cu_seqlens)
    for name in ("dk", "dv"):
        assert not results[name][:5].any() and not results[name][-3:].any()

    cu_seqlens = rig.offsets(0, 3, len(q), len(q)), rig.offsets(0, 0, len(k), len(k))
    assert not rig.check(q, k, v, cu_seqlens=cu_seqlens)["out"][:3].any()


@only(families=("portable",))
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_in_empty_out(rig, batch, q_len, k_len):
    q, k = rig.randn(batch, q_len, 2, 16), rig.randn(batch, k_len, 2, 16)
    results = differentiate(lambda q, k, v, _: fa_modules.attention(q, k, v, **rig.settings), q, k, k, None, q)
    assert [x.shape for x in results.values()] == [q.shape, q.shape, k.shape, k.shape]
    assert not any(x.any() for x in results.values())


@pytest.mark.xdist_group("packed")
def test_offsets_that_end_early_with_a_wrong_hint(rig):
    q, k, v = rig.qkv(rig.sized(90, 1500), batch=())
    offsets = rig.offsets(0, 10, len(q) - 7, dtype=torch.int64)
    for x in (q, k, v):
        x[-7:] = torch.nan
    results = rig.check(q, k, v, cu_seqlens=(offsets, offsets), max_seqlen_q=4, max_seqlen_k=4)
    assert not any(x[-7:].any() for x in results.values())


@pytest.mark.parametrize("offsets", [(0, 15, 9, 20), (0, 9, 15, 2**31 - 1), (-5, 9, 15, 20)], ids=str)
@pytest.mark.xdist_group("packed")
def test_wrong_offsets_give_nan_and_stay_in_bounds(rig, offsets):
    """Through the kernels' own entry points, since on a CPU the public function raises before it reaches them."""
    from fa_modules.core.problem import Inputs, Options
    from fa_modules.kernels import api

    q, k, v = rig.qkv(20, batch=())
    arithmetic = rig.mode.precision if rig.mode.dtype == torch.float32 else "native"
    options = Options(0.125, arithmetic, q.dtype, portable=rig.family == "portable")
    inputs = Inputs(q, k, v, cu_seqlens_q=rig.offsets(0, 5, 10, 20), cu_seqlens_k=rig.offsets(*offsets))
    out, _, saved = api.forward(inputs, options)
    gradients = api.backward(inputs, options, out, saved, torch.ones_like(out), None, False)[:3]
    assert all(x.isnan().all() for x in (out, *gradients))


@only("half_inputs", "auto", families=("portable",))
@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_keys_behind_a_dense_mask_do_not_become_the_centre(rig, hidden_by):
    q, k, v = rig.qkv(64)
    keep = rig.pattern(64, "1000").view(1, 1, 1, 64)
    options = {"mask": keep} if hidden_by == "mask" else {"bias": torch.where(keep, 0, -torch.inf).to(q.dtype)}
    grad_out = rig.randn(*q.shape)
    rig.check(q, k, v, grad_out, **options)
    k[:, 16:] = 1e3
    rig.truth.assert_promise(rig.run(q, k, v, grad_out, **options), rig.mode)


@only("fp16", families=("portable",))
@pytest.mark.parametrize("dim", [64, 272])
@pytest.mark.parametrize("poison", [1e30, -torch.inf])
def test_the_lse_gradient_of_a_hidden_query_affects_nothing(rig, dim, poison):
    q, k, v = rig.qkv(24, dim=dim)
    options = {"query_mask": rig.pattern(24, "110"), "return_lse": True}
    grad_out, grad_lse = rig.randn(*q.shape), rig.randn(1, 1, 24)
    clean = rig.check(q, k, v, grad_out, grad_lse=grad_lse, **options)
    grad_lse[..., 16:] = poison
    poisoned = rig.run(q, k, v, grad_out, grad_lse=grad_lse, **options)
    assert all(torch.equal(poisoned[name], clean[name]) for name in ("dq", "dk", "dv"))


@only("fp16", families=("portable",))
def test_each_segment_scales_its_own_lse_gradient(rig):
    q, k, v = rig.qkv(45, batch=(), heads=2)
    options = {"cu_seqlens": (rig.offsets(0, 21, 45),) * 2, "return_lse": True}
    grad_out, grad_lse = rig.randn(*q.shape), rig.randn(2, 45)
    alike = rig.check(q, k, v, grad_out, grad_lse=grad_lse, **options)
    grad_out[21:] *= 2.0**-50
    grad_lse[:, 21:] *= 2.0**-50
    apart = rig.run(q, k, v, grad_out, grad_lse=grad_lse, **options)
    torch.testing.assert_close(apart["dq"][21:] * 2.0**50, alike["dq"][21:])


@only("half_inputs")
def test_an_infinite_key_stays_in_its_segment(rig):
    q, k, v = rig.qkv(100, batch=())
    k[3] = torch.inf
    results = rig.run(q, k, v, cu_seqlens=(rig.offsets(0, 21, len(q)),) * 2)
    assert all(results[name][21:].isfinite().all() for name in ("out", "dq", "dk", "dv"))
