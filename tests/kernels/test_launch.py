"""We hand launches to CUDA's driver ourselves. They must be the very ones that Triton's launcher would make."""

import shutil
from collections import defaultdict
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import itertools

import fa_modules as fa
from fa_modules.kernels.runtime import program, replay, triton_internals
from fa_modules.kernels.runtime.buffers import Buffer, leaves_of
from tests.kernels.test_compile import EVERY_OPTION, HOPPER_CALLS, TWO_PASS_CALLS
from tests.kernels.uninterpreted import both_tritons, uninterpreted

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")


@needs_compiler
@both_tritons
@pytest.mark.parametrize(
    ("capability", "call", "kernel"),
    [
        pytest.param(80, EVERY_OPTION, "attention_tangent", id="every-option"),
        pytest.param(90, TWO_PASS_CALLS["lse"], "hopper_bias_grad", id="pair-bias"),
        pytest.param(90, HOPPER_CALLS["causal"], "cast_leftovers", id="upkeep"),
        pytest.param(90, HOPPER_CALLS["packed-dropout"], "hopper_backward", id="packed-dropout"),
    ],
)
def test_the_driver_gets_the_same_bytes_as_from_triton(oldest, capability, call, kernel):
    direct, expected = uninterpreted("launching.both_ways", capability, oldest=oldest, **call)
    assert kernel in [name for name, *_ in direct]
    assert direct == expected


@needs_compiler
@both_tritons
def test_compiling_ahead_new_threads_and_refusals(oldest):
    by_forward, by_backward, notices, from_threads, refused = uninterpreted("launching.everyday_use", oldest=oldest)
    assert by_forward == ["convert_query_grad", "hopper_backward", "hopper_forward", "prepare_backward"]
    assert by_backward == []
    assert len(notices) == 1 and notices[0].startswith("fa_modules is compiling hopper_forward, prepare_backward")
    assert from_threads == ["launched", "launched"]
    assert refused == "CUDA refused to launch an attention kernel: the absent driver refuses (701)"


@needs_compiler
def test_kernels_stay_loaded_when_threads_race_to_compile():
    assert uninterpreted("launching.racing_first_calls") == [40, 50, 60]


@needs_compiler
def test_portable_kernels_run_with_one_warning_where_gluon_differs():
    kernels, warnings = uninterpreted("launching.without_threads_or_gluon")
    assert kernels == ["attention_forward", "attention_query_grad", "attention_key_grad"]
    assert len(warnings) == 1
    assert "warpgroup_mma_wait" in warnings[0]


def test_parameters_that_we_would_not_pack_leave_the_launch_to_triton():
    def compiled(*declared):
        kernel = mock.Mock()
        kernel.metadata = mock.Mock(["num_ctas"], num_ctas=1, num_warps=4, shared=0, tensordesc_meta=None)
        kernel.src.fn.params = [mock.Mock(is_constexpr=False)] * 2
        kernel.src.signature = {"data": "*fp16", "count": "i32"}
        parameters = ",\n".join(f".param .{kind} k_param_{index}" for index, kind in enumerate(declared))
        kernel.asm = {"ptx": f".visible .entry k(\n{parameters}\n)"}
        return kernel

    assert triton_internals.function_of(compiled("u64", "u32", "u64", "u64")).threads == 128
    assert triton_internals.function_of(compiled("u64", "u32", "u64", "u64", "u64")) is None
    assert triton_internals.function_of(compiled("u64", "u64", "u64", "u64")) is None


def gradients(device, length, dtype, **options):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, 2, 32, dtype=dtype, device=device, requires_grad=True) for _ in range(3))
    keep = torch.arange(length, device=device) < torch.tensor([[length], [length // 2]], device=device)
    out = fa.attention(q, k, v, key_mask=keep, backend="flash", **options)
    return out, *torch.autograd.grad(out, (q, k, v), torch.randn_like(out))


def test_parts_of_one_allocation_never_overlap(device, monkeypatch):
    launcher_for, scripts = program.launcher_for, []
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "launcher_for", lambda script: scripts.append(script) or launcher_for(script))
    gradients(device, 20, torch.float32)
    assert len(scripts) == 2
    for script in scripts:
        parts = defaultdict(set)
        for x in leaves_of([launch.arguments for launch, _ in script.launches]):
            if isinstance(x, Buffer) and x.offset is not None:
                parts[x.base].add((x.offset, x.offset + torch.Size(x.shape).numel() * x.itemsize))
        assert len(parts) == 2  # the saved state and the scratch
        assert max(stop for _, stop in parts[script.scratch.base]) <= script.scratch.capacity
        for extents in map(sorted, parts.values()):
            assert all(start % 128 == 0 for start, _ in extents)
            assert all(stop < start for (_, stop), (start, _) in itertools.pairwise(extents))


def test_programs_are_kept_up_to_a_number_of_launches(device, monkeypatch):
    for name, value in (("_programs", {}), ("_kept_launches", 0), ("_MOST_LAUNCHES", 6)):
        monkeypatch.setattr(program, name, value)
    kept = []
    for length in (4, 5, 5):  # two launches in each pass
        gradients(device, length, torch.float16)
        kept.append(len(program._programs))
    assert kept == [2, 1, 2]


def test_a_saved_tensor_on_another_device_is_refused(device, monkeypatch):
    def unpack(x):
        return x.to("meta" if device.type == "cpu" else "cpu") if x.dtype == torch.uint8 else x

    monkeypatch.setattr(program, "_programs", {})
    refusal = pytest.raises(ValueError, match=f"a tensor that attention saved on {device} came back on")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack), refusal:
        gradients(device, 4, torch.float16)


@pytest.mark.gpu
def test_a_first_call_may_be_captured_in_a_graph(device, monkeypatch):
    monkeypatch.setattr(program, "_programs", {})
    q = torch.randn(2, 600, 2, 88, dtype=torch.bfloat16, device=device)  # a head dim that no other test loads
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa.attention(q, q, q, backend="flash")
    graph.replay()
    assert torch.equal(out, fa.attention(q, q, q, backend="flash"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [100, 1000])
def test_a_gpu_gives_the_same_bits_as_through_triton(device, monkeypatch, length, dtype):
    monkeypatch.setattr(program, "_programs", {})
    with mock.patch.object(program, "through_triton", side_effect=AssertionError("not launched directly")):
        direct = gradients(device, length, dtype, deterministic=True)
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "launcher_for", program.through_triton)
    for ours, theirs in zip(direct, gradients(device, length, dtype, deterministic=True), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [100, 1000])
def test_a_pass_that_comes_back_to_its_addresses_is_replayed_on_new_values(device, monkeypatch, length):
    """Every other step makes the heads rise. The last ones run on another stream."""
    monkeypatch.setattr(replay, "_graphs", {})
    q, k, v, grad = torch.randn(4, 2, length, 2, 32, device=device)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]

    def step(size):
        with torch.no_grad():
            leaves[0].copy_(q * size)
        out = fa.attention(*leaves, backend="flash", deterministic=True)
        return [x.cpu() for x in (out.detach(), *torch.autograd.grad(out, leaves, grad))]

    with mock.patch.object(replay, "LEAST_LAUNCHES", 1000):
        expected = {size: step(size) for size in (1, 30)}
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for size in (1, 30) * 4:
                assert all(map(torch.equal, step(size), expected[size]))
    assert len(replay._graphs) >= 4 and all(replay._graphs.values())
