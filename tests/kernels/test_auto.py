"""What "auto" finds out from its own results: inputs whose statistics look harmless, and on which fp16 fails."""

import functools
import math

import pytest
import torch

import fa_modules
from tests.support import search
from tests.support.oracle import exact_attention, relative_error
from tests.support.promises import Truth
from tests.support.rig import only
from tests.support.traits import Case

pytestmark = only("auto")


def gaussian(rig, **sizes):
    q, k, v = rig.qkv(64, **sizes)
    return q, k, v, rig.randn(*q.shape)


def clusters(rig, noise, **sizes):
    q, k, v, grad = gaussian(rig, **sizes)
    keys, values = rig.randn(2, 1, 3, 1, q.shape[-1])[:, :, torch.arange(q.shape[1]) % 3]
    return (1.5 * keys + noise * q, 1.5 * keys + noise * k, values + noise * v, grad), {}


def flat_region(rig, **sizes):
    q, k, v, grad = gaussian(rig, **sizes)
    half = q.shape[1] // 2
    for x in (k, v):
        x[:, half:] = x[:, half, None] + 0.02 * x[:, half:]
    grad[:, : half + 8] = 0
    return (q, k, v, grad), {"window": (4, 4)}


def cancelling(rig, index):
    tensors = list(gaussian(rig))
    tensors[0] *= 0.01
    tensors[index] -= tensors[index].mean(1, keepdim=True)
    return tensors, {}


HARMLESS_LOOKING = {
    "clusters": lambda rig: clusters(rig, 0.1),
    "tight_clusters": lambda rig: clusters(rig, 0.03),
    "flat_region": flat_region,
    "centred_values": lambda rig: cancelling(rig, 2),
    "centred_gradient": lambda rig: cancelling(rig, 3),
}


@pytest.mark.parametrize("name", HARMLESS_LOOKING)
def test_a_result_that_cancels_rises(rig, name):
    tensors, options = HARMLESS_LOOKING[name](rig)
    with fa_modules.track_precision() as usage:
        rig.check(*tensors, hard=True, **options)
    assert (usage.heads, usage.split_heads, usage.late_heads) == (1, 1, name != "centred_values")
    assert max(rig.errors.values()) < 5e-3


# Each is a setting, a seed and traits. On fp16 alone it is over the limit.
FOUND_BY_SEARCH = {
    # Half of the values are equal, so their rounding errors add up in dq, where they would otherwise average out.
    "equal values": (
        search.Setting(128, 128),
        416547,
        "grad.few_tokens 0.05, grad.flat 0.97, v.centred 0.97, v.flat 0.98, v.kinds 0.28, k.flat 0.62, k.kinds 0.92, "
        "k.offset 0.95, k.size 0.29, runs 0.68",
    ),
    # One token has both the longest key and the longest value, and dk, which comes from other rows, doesn't show it.
    "long key and value": (
        search.Setting(128, 128, window=(4, 4)),
        81112,
        "grad.drift 0.78, grad.like_keys 0.46, grad.quiet 0.83, q.few_tokens 0.85, q.size 0.51, k.drift 0.04, "
        "k.outlier_token 0.41, k.quiet 0.91, k.size 0.48, v.outlier_token 0.56, v.quiet 0.3, v.size 0.65",
    ),
    "equal queries": (
        search.Setting(48, 48, bias=True),
        784294,
        "bias.noise 0.40, grad.centred 0.21, grad.drift 0.61, grad.flat 0.41, k.flat 0.79, q.centred 0.30, "
        "q.kinds 0.83, q.outlier_channels 0.07, q.quiet 0.76, v.size 0.98",
    ),
    "equal weights, and values that cancel": (
        search.Setting(512, 512),
        449581,
        "k.centred 0.58, k.drift 0.23, k.few_tokens 0.00, k.flat 0.50, k.size 0.11, q.centred 0.92, q.few_tokens 0.88, "
        "q.kinds 0.26, q.size 0.23, sink 0.76, v.centred 0.39, v.drift 0.39, v.quiet 0.57",
    ),
    "equal weights, and an offset in the values": (
        search.Setting(512, 512),
        67117,
        "grad.few_tokens 0.70, grad.flat 0.91, grad.kinds 0.45, k.flat 0.14, k.quiet 0.29, kind_count 0.11, "
        "q.centred 0.38, q.drift 0.13, q.like_keys 0.06, q.offset 0.94, q.quiet 0.61, q.size 0.10, v.like_keys 0.09, "
        "v.offset 0.57",
    ),
    "gradients that cancel on one key": (
        search.Setting(512, 512, window=(None, 0)),
        185884,
        "grad.centred 0.27, grad.few_tokens 0.14, grad.flat 0.42, grad.kinds 0.57, grad.quiet 0.63, k.flat 0.63, "
        "runs 0.29, sink 0.69, v.like_keys 0.93, v.quiet 0.90",
    ),
    "a few long keys": (
        search.Setting(512, 512),
        303159,
        "grad.kinds 1.00, grad.outlier_token 0.29, k.few_tokens 0.60, k.flat 0.95, "
        "k.outlier_channels 0.82566169, k.outlier_token 0.11, q.flat 0.45, q.size 0.62, runs 0.68, v.quiet 0.26",
    ),
}


@pytest.mark.parametrize("name", FOUND_BY_SEARCH)
def test_errors_that_go_together(rig, name):
    setting, seed, traits = FOUND_BY_SEARCH[name]
    tensors = search.build([Case.parse(seed, traits)], setting, rig.device)
    with fa_modules.track_precision() as usage:
        operands = (tensors[x] for x in ("q", "k", "v", "grad"))
        rig.check(*operands, hard=True, bias=tensors["bias"], window=setting.window)
    assert usage.split_heads == 1
    assert rig.errors["dq"] < 5e-3


def leaning_on_one_key(rig):
    """All other keys together get about 1e-6 of each query's weight."""
    q, k, v, grad = gaussian(rig)
    q[..., 0], k[..., 0], k[:, 0] = 8, 0, 0
    k[:, 0, :, 0] = 14.3 + math.log(k.shape[1])
    return q, k, v, grad


def test_gradients_where_one_key_has_nearly_all_the_weight(rig):
    """dP - delta cancels beyond fp32."""
    q, k, v, grad = leaning_on_one_key(rig)
    results, exact = rig.run(q, k, v, grad), Truth(q, k, v, grad).exact
    assert max(relative_error(results[name], exact[name]) for name in ("dq", "dk")) < 1e-3


@pytest.mark.xdist_group("tangent")
def test_a_tangent_where_one_key_has_nearly_all_the_weight(rig):
    primals = leaning_on_one_key(rig)[:3]
    tangents = *rig.qkv(64)[:2], torch.zeros_like(primals[2])
    _, actual = torch.func.jvp(functools.partial(fa_modules.attention, **rig.settings), primals, tangents)
    _, exact = torch.func.jvp(exact_attention, *(tuple(x.double() for x in xs) for xs in (primals, tangents)))
    assert rig.calls.tangent == 1
    assert relative_error(actual, exact) < 1e-3


def test_a_mean_loss_stays_on_fp16(rig):
    """All queries get the same gradient, but many keys share the weight, so no single error can be unlucky."""
    q, k, v = rig.qkv(1024, 256)
    with fa_modules.track_precision() as usage:
        rig.check(q, k, v, torch.full_like(q, 1 / 3000))
    assert usage.split_heads == 0


def _one_flat_head(rig, **sizes):
    """Only the second sample's first key head is flat."""
    sizes |= {"batch": (2,)}
    tensors, (flat, options) = gaussian(rig, **sizes), flat_region(rig, **sizes)
    for x, new in zip(tensors, flat, strict=True):
        heads = x.shape[2] // tensors[1].shape[2]
        x[1, :, :heads] = new[1, :, :heads]
    return tensors, options


def test_a_late_rise_leaves_the_other_heads_and_the_saved_state_alone(rig):
    (q, k, v, grad), options = _one_flat_head(rig, heads=4, kv_heads=2)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    with fa_modules.track_precision() as usage:
        out = rig.attend(*leaves, **options)
        first = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    assert (usage.heads, usage.split_heads, usage.late_heads) == (8, 2, 2)
    exact = Truth(q, k, v, grad, **options).exact
    for name, actual in zip(("dq", "dk", "dv"), first, strict=True):
        errors = (actual - exact[name]).norm(dim=(1, 3)) / exact[name].norm(dim=(1, 3))
        assert errors.max() < 5e-3, name
    # A window of nine keys lies in two tiles at most, so the order of dq's sum can't matter.
    torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["wide", "packed", "sparse", "lse"])
@pytest.mark.extra_variant
def test_a_late_rise_under_other_options(rig, kind):
    q, k, v, grad = gaussian(rig, dim=320 if kind == "wide" else 64)
    tensors, length = (q, k, v + 100, grad), q.shape[1]
    if kind == "packed":
        tensors, options = [x[0] for x in tensors], {"cu_seqlens": [rig.offsets(0, 30, length)] * 2}
    elif kind == "lse":
        options = {"return_lse": True, "grad_lse": rig.randn(1, 1, length)}
    else:
        options = {"mask": rig.rand(1, 1, length, length) < 0.5} if kind == "sparse" else {}
    given = options | ({"mask": fa_modules.SparseMask.from_dense(options["mask"])} if kind == "sparse" else {})
    with fa_modules.track_precision() as usage:
        results = rig.run(*tensors, **given)
    assert usage.late_heads == usage.heads
    assert Truth(*tensors, **options).assert_promise(results, rig.mode, hard=True)["dq"] < 1e-3


@pytest.mark.xdist_group("dropout")
def test_a_late_rise_keeps_the_dropout_mask(rig):
    tensors, _ = cancelling(rig, 3)
    with fa_modules.track_precision() as usage:
        rig.check(*tensors, hard=True, dropout_p=1e-3)
    assert usage.late_heads == 1
    assert not rig.truth.dropout["keep"].all()
    assert rig.errors["dv"] < 1e-4


@pytest.mark.xdist_group("bias")
def test_a_bias_gradient_that_cancels_between_samples(rig):
    """The first head's two samples are nearly equal, with opposite gradients. Each is fine by itself."""
    q, k, v, grad = gaussian(rig, batch=(2,), heads=2)
    for x, sign in zip((q, k, v, grad), (1, 1, 1, -1), strict=True):
        x[1, :, 0] = sign * x[0, :, 0] + 3e-3 * x[1, :, 0]
    bias = rig.randn(1, 2, q.shape[1], k.shape[1]).requires_grad_()
    with fa_modules.track_precision() as usage:
        results = rig.check(q, k, v, grad, bias=bias, hard=True)
    assert (usage.split_heads, usage.late_heads) == (2, 2)
    assert relative_error(results["dbias"][:, 0], rig.truth.exact["dbias"][:, 0]) < 5e-3


@pytest.mark.parametrize(("shared", "late_heads"), [(0, 0), (100, 1)])
@pytest.mark.xdist_group("tangent")
def test_a_tangent_that_all_keys_share(rig, shared, late_heads):
    primals, (q_dot, k_dot, v_dot) = tuple(rig.qkv(64)), rig.qkv(64)
    tangents = q_dot, k_dot + shared * rig.randn(64), v_dot
    with fa_modules.track_precision() as usage:
        _, actual = torch.func.jvp(functools.partial(fa_modules.attention, **rig.settings), primals, tangents)
    assert (rig.calls.tangent, usage.late_heads) == (1, late_heads)
    assert relative_error(actual, torch.func.jvp(exact_attention, primals, tangents)[1]) < 1.5e-3


def test_a_result_of_vanishing_weights_is_exact_on_the_scale_of_its_operands(rig):
    """The key that has all the weight has a value of zero. The others' weights are below the range of hi + lo."""
    q, k, v, grad = gaussian(rig)
    q, k[:, 0], v[:, 0] = q + 2, 3, 0
    results, exact = rig.run(q, k, v, grad), Truth(q, k, v, grad).exact
    assert exact["out"].abs().max() < 1e-10
    assert max((results[name] - exact[name]).abs().max() for name in ("out", "dq", "dk")) < 1e-9


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(640, 32768), (640, 131072), (131072, 640)], ids=str)
@pytest.mark.parametrize("offset", ["none", "v", "v_by_halves", "grad", "grad_by_halves", "both"])
def test_long_sums(rig, lengths, offset):
    q, k, v = rig.qkv(*lengths)
    grad = rig.randn(*q.shape)
    for x in {"none": [], "both": [v, grad]}.get(offset, [v if offset.startswith("v") else grad]):
        x += 4
        if offset.endswith("halves"):
            x[:, x.shape[1] // 2 :] -= 8
    with fa_modules.track_precision() as usage:
        rig.check(q, k, v, grad, hard=True)
    assert max(rig.errors.values()) < 5e-3
    assert offset != "none" or usage.split_heads == 0


@pytest.mark.gpu
def test_a_late_rise_is_decided_anew_in_each_graph_replay(rig):
    flat, options = flat_region(rig)
    inputs = gaussian(rig)
    rig.run(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = rig.run(*inputs, **options)
    for new, least_error in ((flat, 0), (gaussian(rig), 1e-4)):  # the second is back on fp16
        for static, x in zip(inputs, new, strict=True):
            static.copy_(x)
        graph.replay()
        assert Truth(*inputs, **options).assert_promise(results, rig.mode, hard=True)["dv"] > least_error


def test_a_short_search_finds_no_breach(rig):
    setting = search.Setting(rig.length(32), rig.length(32), bias=True)
    measure = functools.partial(search.measure, device=rig.device, backend=rig.settings["backend"])
    worst = search.climb(measure, setting, seed=0, generations=rig.sized(2, 4), population=rig.sized(3, 50))[0]
    assert rig.calls.backward
    assert worst.share <= 1, str(worst)
