"""The MSA and triangle blocks on the fused kernels, against float64."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa_modules
from tests.blocks import plain_evoformer
from tests.blocks.cases import BLOCKS, assert_close, autocast, build, randomized, results, stored_inputs, vectors
from tests.support.oracle import relative_error
from tests.support.rig import has_hopper

FUSED = [name for name in BLOCKS if name != "global"]


def tolerance_of(dtype):
    """The same as for the unfused blocks."""
    return 8 * torch.finfo(dtype).eps


def stages_of(name):
    return ["projection"] * (1 + (name == "row")) + ["gate"]


def random_case(name, device, shape, channels=16, head_dim=8, heads=1, **options):
    """A block, its inputs, and a mask with holes that leaves a key in every row and column."""
    torch.manual_seed(0)
    sizes = (channels, 24, head_dim, heads) if name == "row" else (channels, head_dim, heads)
    block = randomized(getattr(fa_modules, BLOCKS[name][0])(*sizes, backend="flash", **options), device)
    inputs = [torch.randn(*shape, channels, device=device) + 3]
    if name == "row":
        inputs.append(torch.randn(*shape[:-2], shape[-1], shape[-1], 24, device=device))
    mask = torch.rand(shape, device=device) < 0.7
    mask[..., 0, :] = mask[..., 0] = True
    return block, inputs, mask


def in_float64(block):
    exact = copy.deepcopy(block).double()
    fa_modules.swap_attention(exact, backend="reference")
    return exact


def assert_matches_float64(block, inputs, mask, dtype, weight=1):
    actual = results(block, inputs, weight, autocast(block, dtype), mask=mask)
    exact = results(in_float64(block), [x.double() for x in inputs], weight, mask=mask)
    assert actual["out"].dtype == dtype and actual["out"].is_contiguous()
    assert_close(actual, exact, tolerance_of(dtype))


@pytest.mark.parametrize(
    ("name", "shape", "channels", "head_dim", "heads", "dtype"),
    [
        ("row", (2, 2, 35), 136, 24, 1, torch.float16),  # several tiles of tokens and of channels, each with a rest
        ("column", (70, 2), 24, 136, 1, torch.float16),  # and of features
        ("tri_start", (3, 3), 128, 8, 2, torch.bfloat16),
        ("tri_end", (2, 3, 3), 40, 4, 2, torch.float16),
        *(
            pytest.param(*case, dtype, marks=pytest.mark.gpu)
            for dtype in (torch.float16, torch.bfloat16)
            for case in [
                ("row", (2, 67, 150), 256, 32, 8),
                ("row", (130, 150), 64, 8, 8),
                ("column", (150, 67), 256, 32, 8),
                ("tri_start", (131, 131), 128, 32, 4),
                ("tri_end", (2, 131, 131), 128, 32, 4),
            ]
        ),
    ],
)
def test_every_gradient(name, shape, channels, head_dim, heads, dtype, device, fused_stages):
    assert_matches_float64(*random_case(name, device, shape, channels, head_dim, heads), dtype)
    assert fused_stages.forward == stages_of(name) and fused_stages.backward == stages_of(name)[::-1]


@pytest.mark.parametrize("name", FUSED)
def test_a_swapped_block_gives_openfolds_results(name, device, fused_stages):
    block, (inputs, mask) = build(name, device, plain_evoformer), stored_inputs(name, device)
    fa_modules.swap_attention(block, backend="flash")
    actual = results(block, [x[1:] for x in inputs], mask[1:, ..., None], autocast(block), mask=mask[1:])

    assert fused_stages.forward == stages_of(name)
    stored = {"out": "out"} | {f"input {index}": f"grad_{key}" for index, key in enumerate(BLOCKS[name][2])}
    for ours, theirs in stored.items():
        assert relative_error(actual[ours].cpu(), vectors()[f"{name}/{theirs}"][1:]) <= 5e-3


@pytest.mark.parametrize("name", ["row", "tri_end"])
def test_poison_under_the_mask_affects_nothing(name, device, fused_stages):
    block, inputs, mask = random_case(name, device, (4, 4))
    mask[:, 3] = mask[3] = False
    poison = torch.tensor([torch.nan, torch.inf, -1e30, 1e30], device=device)[:, None, None]
    inputs[0] = torch.where(mask[..., None], inputs[0], poison)
    if name == "row":
        inputs[1][3] = inputs[1][:, 3] = torch.nan
    assert_matches_float64(block, inputs, mask, torch.float16, mask[..., None])
    assert fused_stages.backward


def test_alphafold_3s_block_fuses_its_pair_bias(device, fused_stages):
    torch.manual_seed(0)
    block = randomized(fa_modules.AttentionPairBias(16, 24, 8, 2, backend="flash"), device)
    inputs = [torch.randn(2, 5, 16, device=device), torch.randn(5, 5, 24, device=device)]
    assert_matches_float64(block, inputs, torch.arange(5, device=device) != 3, torch.float16)
    assert fused_stages.backward == ["projection"]


def test_nan_at_a_kept_position_shows(device, fused_stages):
    block, (x,), mask = random_case("tri_start", device, (2, 2))
    x[0, 0, 0] = torch.nan
    assert autocast(block)(x, mask)[0, 0].isnan().all() and fused_stages.forward


def test_a_half_model_without_biases_or_a_mask(device, fused_stages):
    block, (x,), _ = random_case("tri_end", device, (3, 3))
    block.layer_norm.bias = block.mha.linear_g.bias = block.mha.linear_o.bias = None
    block, x = block.half(), x.half()
    assert_close(results(block, [x]), results(in_float64(block), [x.double()]), tolerance_of(torch.float16))
    assert fused_stages.backward


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "misaligned", "expanded"],
)
def test_any_strides_and_shared_batches(rearranged, device, fused_stages):
    block, (m, z), mask = random_case("row", device, (2, 2, 3))
    assert_matches_float64(block, [rearranged(m), rearranged(z)[:1]], mask.float(), torch.float16)
    assert_matches_float64(block, [m, z], mask[1:], torch.float16)
    assert len(fused_stages.backward) == 6


def test_checkpointing_repeats_every_bit(device, fused_stages):
    size = 150 if device.type == "cuda" else 3
    block, inputs, mask = random_case("tri_end", device, (size, size), deterministic=True)
    call = autocast(block)
    recomputed = results(block, inputs, call=lambda x: checkpoint(call, x, mask, use_reentrant=False))
    torch.testing.assert_close(recomputed, results(block, inputs, call=call, mask=mask), rtol=0, atol=0)
    assert fused_stages.forward == stages_of("tri_end") * 3


@pytest.mark.gpu
@pytest.mark.skipif(not has_hopper(), reason="needs a Hopper GPU")
def test_dk_and_dv_take_the_memory_of_k_and_v_unless_the_graph_is_kept(device):
    block, (x,), mask = random_case("tri_start", device, (136, 136), 128, 32, 4)
    out = autocast(block)(x.requires_grad_(), mask)
    grad_out = torch.randn_like(out)

    def backward(**options):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return torch.autograd.grad(out, x, grad_out, **options)[0], torch.cuda.max_memory_allocated() - before

    (first, _), (second, kept_peak), (last, peak) = backward(retain_graph=True), backward(retain_graph=True), backward()
    assert max(relative_error(x, first) for x in (second, last)) < 1e-3  # dbias is summed in any order
    assert peak <= kept_peak - 2 * out.nbytes


@pytest.mark.gpu
def test_a_hook_keeps_the_tensors_that_it_was_given(device):
    block, (x,), mask = random_case("tri_start", device, (136, 136), 128, 32, 4)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: kept.append(y.detach()) or kept[-1], lambda y: y):
        out = autocast(block)(x.requires_grad_(), mask)
    copies = [y.clone() for y in kept]
    out.sum().backward()
    torch.testing.assert_close(kept, copies, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_gradient_penalty_reads_the_keys_as_they_were(device):
    block, inputs, mask = random_case("tri_start", device, (136, 136), 32, 32, 1)

    def with_penalty(call):
        def forward(x):
            out = call(x, mask).float()
            return out + torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0]

        return forward

    exact = in_float64(block)
    actual = results(block, inputs, 0.1, with_penalty(autocast(block, torch.float16)))
    assert_close(actual, results(exact, [inputs[0].double()], 0.1, with_penalty(exact)), 2e-2)


def test_second_derivatives_with_shared_weights(device, fused_stages):
    block, inputs, mask = random_case("tri_end", device, (2, 2))
    mask = mask.float().requires_grad_()  # as a sampled one may; it gets no gradient

    def penalty(call):
        def gradient(x):
            out = call(x + call(x, mask), mask)
            first = torch.autograd.grad(out.float().sin().sum(), [x, call.mha.linear_o.weight], create_graph=True)
            return torch.cat([y.flatten() for y in first])

        return gradient

    exact = in_float64(block)
    with torch.autocast(device.type, torch.float16), torch.autograd.graph.save_on_cpu():
        actual = results(block, inputs, 0.1, penalty(block))
    assert_close(actual, results(exact, [inputs[0].double()], 0.1, penalty(exact)), 2e-2)
    assert fused_stages.forward


@pytest.mark.parametrize("name", ["row", pytest.param("tri_end", marks=pytest.mark.gpu)])
def test_compiled_code_runs_the_same_kernels(name, device, fused_stages):
    block, inputs, mask = random_case(name, device, (2, 2), deterministic=True)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
    actual = results(block, inputs, call=autocast(compiled), mask=mask)
    assert fused_stages.forward == stages_of(name) and sorted(fused_stages.backward) == sorted(stages_of(name))
    torch.testing.assert_close(actual, results(block, inputs, call=autocast(block), mask=mask), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["flash", "auto"])
def test_a_masked_blocks_inputs_may_change_in_place_before_the_backward(backend, device, fused_stages):
    block, leaves, mask = random_case("row", device, (2, 3))
    fa_modules.swap_attention(block, backend=backend)

    def residual(m, z, mask):
        m, z = m.clone(), z.clone()
        m += autocast(block)(m, z, mask)
        z.zero_()
        return m

    exact = in_float64(block)
    expected = results(exact, [x.double() for x in leaves], call=lambda m, z: m + exact(m, z, mask))
    assert_close(results(block, leaves, call=residual, mask=mask), expected, tolerance_of(torch.float16))
    assert bool(fused_stages.backward) == (backend == "flash" or device.type == "cuda")
