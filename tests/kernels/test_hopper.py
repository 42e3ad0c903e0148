"""Each schedule of the Hopper kernels, against float64 and then 200 times over to catch races."""

import math

import pytest
import torch

import fa_modules
from tests.support.oracle import relative_error
from tests.support.promises import Truth
from tests.support.rig import HEAD_DIMS, in_turns, only

HOPPER = ("hopper",)
REPEATS = 200


@only("half_inputs", "bfloat_inputs", "fp16", "auto", families=HOPPER)
def test_hopper_serves_the_common_calls(rig):
    """The other Hopper tests skip a call that goes to the portable kernels."""
    assert fa_modules.explain(*rig.qkv(4096, heads=8), **rig.settings).forward == "hopper"


def _with_dropout(rig):
    return rig.qkv(1100, batch=(2,), heads=9, dim=128), {"causal": True, "dropout_p": 0.17}


def _packed(rig):
    offsets = rig.offsets(0, 700, 701, 701, 2000, 3300)
    return rig.qkv(3300, batch=(), heads=16), {"cu_seqlens": (offsets, offsets)}


def _padded(rig):
    return rig.qkv(1100, batch=(4,), heads=8), {"key_mask": rig.pattern(1100, "1", "1000", "0110", "0")}


def _repeat(rig, qkv, options):
    """A race shows as a changed output, or a gradient that moves by more than a reordered sum can."""
    grad_out = rig.randn(*qkv[0].shape[:-1], qkv[2].shape[-1])
    torch.manual_seed(0)
    first = rig.run(*qkv, grad_out, **options)
    group = qkv[0].shape[-2] // qkv[1].shape[-2]

    def last_heads(x):
        return x[..., -group if x.shape[-2] == qkv[0].shape[-2] else -1 :, :]

    checked = {name: x[..., -group:, :, :] if name == "dbias" else last_heads(x) for name, x in first.items()}
    per_head = {name: x for name, x in options.items() if name != "deterministic"}
    if "dropout_p" in options:
        per_head["keep"] = rig.last_dropout_mask(qkv[0])[..., -group:, :, :]
    if "bias" in options:
        per_head["bias"] = options["bias"][..., -group:, :, :]
    Truth(*map(last_heads, (*qkv, grad_out)), **per_head).assert_promise(checked, rig.mode)

    moved = torch.zeros(len(first), device=rig.device)
    for _ in range(REPEATS):
        torch.manual_seed(0)
        again = rig.run(*qkv, grad_out, **options)
        changes = [(again[name] - x).abs().max().float() / x.abs().max().float() for name, x in first.items()]
        moved = torch.maximum(moved, torch.stack(changes))
    assert moved[0] == 0
    assert moved.max() <= (0 if options.get("deterministic") else max(1e-5, torch.finfo(rig.mode.dtype).eps))


@only(families=HOPPER)
@pytest.mark.parametrize(
    "call",
    [
        lambda rig: (rig.qkv(1100, batch=(2,), heads=16, kv_heads=4), {}),
        lambda rig: (rig.qkv(1100, batch=(2,), heads=16), {"causal": True}),
        pytest.param(_with_dropout, marks=pytest.mark.xdist_group("dropout")),
        pytest.param(_padded, marks=pytest.mark.xdist_group("padded")),
        pytest.param(_packed, marks=pytest.mark.xdist_group("packed")),
    ],
    ids=["grouped", "causal", "dropout", "padded", "packed"],
)
def test_hopper_has_no_race(rig, call):
    _repeat(rig, *call(rig))


@in_turns("dims", HEAD_DIMS, HOPPER)
def test_hopper_has_no_race_at_any_head_dim(rig, dims):
    _repeat(rig, rig.qkv(1100, batch=(2,), heads=16, dim=dims[0], v_dim=dims[1]), {})


def _inputs(rig, batch, q_len, k_len, heads, dim):
    """At the very lengths given, with key masks that are full, short, holed and empty in turn."""
    qkv = [rig.randn(*batch, length, heads, dim) for length in (q_len, k_len, k_len)]
    patterns = rig.pattern(k_len, "1", "1110", "1000000", "01101", "0")
    key_mask = patterns[torch.arange(math.prod(batch), device=rig.device) % len(patterns)]
    return qkv, {"key_mask": key_mask.view(*batch, k_len)}


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(((5,), 4100, 77, 8, 40), id="text_77", marks=pytest.mark.xdist_group("text_77")),
        pytest.param(((5,), 1100, 300, 8, 72), id="text_300", marks=pytest.mark.xdist_group("text_300")),
        pytest.param(((66,), 400, 400, 4, 160), id="wide_rows", marks=pytest.mark.xdist_group("wide_rows")),
        pytest.param(((66,), 500, 500, 4, 32), id="msa_columns", marks=pytest.mark.xdist_group("msa_columns")),
    ],
)
def test_few_keys_and_many_short_sequences(rig, shape):
    _repeat(rig, *_inputs(rig, *shape))


@only("bfloat_inputs", families=HOPPER)
@pytest.mark.parametrize(
    "dim", [pytest.param(x, marks=pytest.mark.xdist_group(f"lent_{x}")) for x in (40, 56, 72, 128)]
)
def test_few_keys_sum_dq_partly_in_its_own_memory(rig, dim):
    qkv, options = _inputs(rig, (5,), 2100, 300, heads=4, dim=dim)
    _repeat(rig, qkv, options | {"query_mask": rig.pattern(2100, "1", "0111", "1101", "1", "1")})


@only("half_inputs", "auto", families=HOPPER)
@pytest.mark.xdist_group("packed")
def test_few_packed_keys(rig):
    offsets = rig.offsets(0, 4000, 4001, 9000), rig.offsets(0, 300, 310, 700)
    _repeat(rig, rig.qkv(9000, 700, batch=(), heads=4), {"cu_seqlens": offsets})


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.xdist_group("padded")
@pytest.mark.parametrize("heads", [1, 8])
def test_long_padded_samples_are_dealt_out_as_programs_become_free(rig, heads):
    _repeat(rig, *_inputs(rig, (5,), 4100, 4100, heads, dim=64))


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.xdist_group("pair")
@pytest.mark.parametrize(
    ("batch", "bias_batch", "length", "deterministic"),
    [
        ((66,), (1,), 384, False),
        ((33,), (1,), 700, False),
        ((2, 33), (2, 1), 130, False),
        ((66,), (1,), 250, True),
        ((3,), (3,), 600, False),
    ],
    ids=["shared", "long", "shared_within_samples", "deterministic", "own"],
)
def test_pair_bias(rig, batch, bias_batch, length, deterministic):
    qkv, options = _inputs(rig, batch, length, length, heads=4, dim=32)
    bias = rig.randn(*bias_batch, 4, length, length).requires_grad_()
    _repeat(rig, qkv, options | {"bias": bias, "deterministic": deterministic})


@only("half_inputs", families=HOPPER)
@pytest.mark.xdist_group("busy_pair")
def test_pair_bias_with_every_option(rig):
    qkv, options = _inputs(rig, (20,), 300, 300, heads=4, dim=64)
    options |= {"query_mask": options["key_mask"].roll(1, 0), "window": (100, 20), "dropout_p": 0.1}
    rig.check(*qkv, bias=rig.randn(1, 4, 300, 300, dtype=torch.float32).requires_grad_(), **options)


@only("half_inputs", "fp16", families=HOPPER)
@pytest.mark.xdist_group("pair")
def test_pair_bias_at_head_dim_8(rig):
    qkv, options = _inputs(rig, (66,), 256, 256, heads=8, dim=8)
    _repeat(rig, qkv, options | {"bias": rig.randn(1, 8, 256, 256).requires_grad_()})


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.parametrize("dim", [pytest.param(x, marks=pytest.mark.xdist_group(f"two_{x}")) for x in (40, 64, 72, 128)])
def test_deterministic_backward_takes_two_passes(rig, dim):
    qkv, options = _inputs(rig, (5,), 1100, 900, heads=4, dim=dim)
    options |= {"query_mask": rig.pattern(1100, "1", "0111", "1101", "1", "1"), "deterministic": True}
    assert fa_modules.explain(*qkv, **rig.settings, **options).backward == "hopper"
    _repeat(rig, qkv, options)


@only("bfloat_inputs", families=HOPPER)
@pytest.mark.parametrize(
    ("dim", "options"),
    [(64, {}), (96, {"causal": True}), (128, {"dropout_p": 0.1}), (128, {"deterministic": True}), (256, {})],
    ids=["64", "96-causal", "128-dropout", "128-deterministic", "256"],
)
def test_a_program_sums_over_a_group_of_heads(rig, dim, options):
    _repeat(rig, rig.qkv(1000, batch=(8,), heads=12, kv_heads=4, dim=dim), options)


@only("bfloat_inputs", families=HOPPER)
@pytest.mark.parametrize(("dim", "deterministic"), [(64, False), (96, False), (128, False), (128, True), (256, False)])
def test_long_tiles_of_a_group_walk_backwards(rig, dim, deterministic):
    qkv = rig.qkv(1000, batch=(8,), heads=24, kv_heads=8, dim=dim)
    masks = {"query_mask": rig.pattern(1000, *["1101", "0111"] * 4)} if dim == 64 else {}
    _repeat(rig, qkv, {"causal": True, "deterministic": deterministic, **masks})


@only("half_inputs", "bfloat_inputs", families=HOPPER)
@pytest.mark.parametrize(("length", "dim"), [(197, 64), (256, 40), (256, 72)])
def test_many_short_sequences_without_padding(rig, length, dim):
    _repeat(rig, [rig.randn(33, length, 8, dim) for _ in "qkv"], {})


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.parametrize("dim", [40, 64])
def test_long_sequences_take_three_warpgroups(rig, dim):
    _repeat(rig, [rig.randn(1, 2100, 16, dim) for _ in "qkv"], {})


def _many_tiles(rig, dim, kv_heads=8):
    """Several rounds of tiles, with ragged ends."""
    return rig.qkv(700, 650, batch=(20,), heads=8, kv_heads=kv_heads, dim=dim)


def _holed(rig):
    return {"key_mask": rig.pattern(650, *["1", "1110", "1000000", "01101", "0"] * 4)}


@only("bfloat_inputs", "auto", families=HOPPER)
@pytest.mark.parametrize(
    ("dim", "kv_heads", "options"),
    [
        (64, 8, _holed),
        (72, 8, lambda rig: {}),
        (96, 8, lambda rig: {"causal": "top_left"}),
        (112, 8, _holed),
        (128, 8, lambda rig: {"window": (100, 20)}),
        (128, 4, lambda rig: {}),
    ],
    ids=["64-padded", "72", "96-causal", "112-padded", "128-window", "128-grouped"],
)
def test_spare_warps_zero_and_cast_dq(rig, dim, kv_heads, options, launched):
    qkv, options = _many_tiles(rig, dim, kv_heads), options(rig)
    rig.check(*qkv, **options)
    assert "cast_leftovers" in launched
    _repeat(rig, qkv, options)


@only("auto", families=HOPPER)
def test_spare_warps_pass_over_the_heads_that_rose(rig, launched):
    q, k, v = _many_tiles(rig, 72)
    q[::3, :, ::2] *= 30
    with fa_modules.track_precision() as usage:
        rig.check(q, k, v, hard=True)
    assert usage.split_heads == 7 * 4
    assert "cast_leftovers" in launched


@only("bfloat_inputs", families=HOPPER)
def test_backward_passes_that_share_the_gpu_wait_for_no_program_that_has_not_started(rig, launched):
    calls = [(*_many_tiles(rig, 72), rig.randn(20, 700, 8, 72)) for _ in range(4)]
    streams, results = [torch.cuda.Stream(priority=-(index % 2)) for index in range(len(calls))], {}
    rig.run(*calls[0])
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                results[stream] = rig.run(*call)
    torch.cuda.synchronize()
    for stream, call in zip(streams, calls, strict=True):
        Truth(*call).assert_promise(results[stream], rig.mode)
    assert "cast_leftovers" in launched


@only("bfloat_inputs", "fp16", families=HOPPER)
@pytest.mark.xdist_group("bias_from_backward")
@pytest.mark.parametrize(
    ("bias_shape", "length", "dim"),
    [((1, 1, 4), 200, 32), ((2, 1, 1), 384, 48), ((2, 33, 4), 136, 32), ((1, 33, 4), 648, 64)],
    ids=["shared", "shared_by_heads", "own", "long"],
)
def test_the_backward_makes_the_bias_gradient_too(rig, bias_shape, length, dim, launched):
    qkv, options = _inputs(rig, (2, 33), length - 3, length, heads=4, dim=dim)
    rig.check(*qkv, bias=rig.randn(*bias_shape, length - 3, length).requires_grad_(), **options)
    assert "hopper_backward" in launched
    assert not any(name.endswith("bias_grad") for name in launched)


@only("half_inputs", families=HOPPER)
@pytest.mark.xdist_group("pair")
def test_a_shared_bias_keeps_gradients_that_fp16_would_round_to_zero(rig):
    qkv, options = _inputs(rig, (66,), 384, 384, heads=4, dim=32)
    grad_out, bias = rig.randn(*qkv[0].shape) * 1e-6, rig.randn(1, 4, 384, 384, dtype=torch.float32).requires_grad_()
    actual = rig.run(*qkv, grad_out, bias=bias, **options)["dbias"]
    assert relative_error(actual, Truth(*qkv, grad_out, bias=bias, **options).exact["dbias"]) < 1.5e-3


@only("auto", families=HOPPER)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_norms_that_the_backward_leaves_raise_the_same_heads(rig, deterministic):
    """The portable kernels leave none, so there the check reads dk and dv. Centring dO makes dv cancel."""
    q, k, v = rig.qkv(600, batch=(2,), heads=4)
    grad_out = rig.randn(*q.shape)
    q[:, :, 1] *= 0.01
    grad_out[:, :, 1] -= grad_out[:, :, 1].mean(1, keepdim=True)
    for backend in ("flash", "portable"):
        rig.family, rig.settings["backend"] = ("hopper" if backend == "flash" else backend), backend
        with fa_modules.track_precision() as usage:
            rig.check(q, k, v, grad_out, hard=True, deterministic=deterministic)
        assert (usage.split_heads, usage.late_heads) == (2, 2)
