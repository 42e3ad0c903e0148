"""Sizes that only a GPU can run, and the compile cache."""

import os
import subprocess
import sys

import pytest
import torch
import triton

from tests.support.oracle import exact_attention
from tests.support.promises import Truth
from tests.support.rig import only

pytestmark = pytest.mark.gpu
PORTABLE, HOPPER = ("portable",), ("hopper",)


def check_part(rig, results, inputs, samples, heads=slice(None), hard=False, **options):
    """Checks some samples and heads of a call that is too large for float64 as a whole."""
    part = {name: results[name][samples, :, heads] for name in ("out", "dq", "dk", "dv")}
    truth = Truth(*(x[samples, :, heads] for x in inputs), **options)
    truth.assert_promise(part, rig.mode, hard)
    return truth


def large_inputs(rig, *shape):
    """q, k, v and the incoming gradient, with no fp32 copy on the way."""
    return [torch.randn(shape, generator=rig.generator, device=rig.device, dtype=rig.mode.dtype) for _ in range(4)]


@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles(rig, causal):
    rig.check(*rig.qkv(2100, batch=(2,), heads=2, kv_heads=1), causal=causal)


@only("half_inputs", "bfloat_inputs", "auto")
@pytest.mark.xdist_group("wide")
def test_uniform_inputs_up_to_100_at_full_size(rig):
    inputs = [(100 * rig.rand(1, 4096, 32, 128)).to(rig.mode.dtype) for _ in range(3)]
    out = rig.attend(*inputs, causal=True)
    for head in range(32):
        exact = exact_attention(*(x[:, :, head : head + 1] for x in inputs), causal=True)
        assert (out[:, :, head : head + 1] - exact).abs().max() < 1


@only("bfloat_inputs", "auto", families=PORTABLE)
@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_more_samples_or_heads_than_a_grid_axis_holds(rig, batch, heads):
    rig.check(*rig.qkv(3, batch=(batch,), heads=heads))


@pytest.mark.huge
@only("bfloat_inputs", families=PORTABLE)
def test_a_wide_head_with_more_tiles_than_a_grid_axis_holds(rig):
    """Only the last queries have a gradient, so they alone make up dk and dv."""
    _require_gib(32)
    q, grad_out = large_inputs(rig, 1, 2**23, 1, 264)[:2]
    k, v = large_inputs(rig, 1, 16, 1, 264)[:2]
    grad_out[:, :-300] = 0
    results = rig.run(q, k, v, grad_out)
    part = results | {name: results[name][:, -300:] for name in ("out", "dq")}
    Truth(q[:, -300:], k, v, grad_out[:, -300:]).assert_promise(part, rig.mode)


@pytest.mark.huge
@only("bfloat_inputs", families=HOPPER)
@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_hopper_past_the_grid_limit_and_2_to_the_31_elements(rig, batch, heads):
    _require_gib(48)
    inputs = large_inputs(rig, batch, 512, heads, 64)
    check_part(rig, rig.run(*inputs), inputs, slice(-2, None), slice(-2, None))


def _require_gib(amount):
    if torch.cuda.mem_get_info()[0] < amount * 2**30:
        pytest.skip(f"needs {amount} GiB of free GPU memory")


@pytest.mark.huge
@only("bfloat_inputs")
@pytest.mark.parametrize(
    ("shape", "gib"),
    [((5120, 384, 8, 32), 16), ((2048, 2048, 4, 32), 16), ((4200, 4200, 4, 32), 64)],
    ids=["msa_rows", "triangle", "offsets_past_2_to_the_31"],
)
def test_the_largest_pair_bias_shapes(rig, shape, gib):
    _require_gib(gib)
    rows, length, heads, _ = shape
    inputs = large_inputs(rig, *shape)
    bias, key_mask = rig.randn(1, heads, length, length).requires_grad_(), rig.rand(rows, length) < 0.9
    sampled = torch.tensor([0, rows // 2, rows - 1], device=rig.device)
    inputs[3] *= torch.isin(torch.arange(rows, device=rig.device), sampled)[:, None, None, None]  # so dbias is theirs
    results = rig.run(*inputs, bias=bias, key_mask=key_mask)
    truth = check_part(rig, results, inputs, sampled, bias=bias, key_mask=key_mask[sampled])
    truth.assert_promise({"dbias": results["dbias"]}, rig.mode)


@only("bfloat_inputs", "auto")
def test_new_lengths_compile_nothing(rig, monkeypatch):
    rig.run(*rig.qkv(100))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for length in range(1, 201):
        rig.run(*rig.qkv(length, 2 * length))
    assert len(compiled) <= 8, compiled


FIRST_CALL = """
import torch, fa_modules
q = torch.randn(1, 100, 1, 16, device="cuda", dtype=torch.bfloat16)
error = fa_modules.attention(q, q, q, backend="flash") - fa_modules.attention(q, q, q, backend="reference")
assert error.abs().max() < 0.05
"""


@pytest.mark.huge
def test_eight_processes_share_an_empty_compile_cache(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [subprocess.Popen([sys.executable, "-c", FIRST_CALL], env=environment) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert any(tmp_path.iterdir())
