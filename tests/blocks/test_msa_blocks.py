import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa_modules
from fa_modules.functional import observers
from tests.blocks import plain_evoformer
from tests.blocks.cases import BLOCKS, assert_close, build, results, stored_inputs, vectors
from tests.support.oracle import relative_error

every_block = pytest.mark.parametrize("name", BLOCKS)
every_path = pytest.mark.parametrize("name", ["row", "tri_end", "global"])  # by rows, by columns, from the mean


def assert_matches_openfold(name, block, device, tolerance):
    inputs, mask = stored_inputs(name, device)
    actual = results(block, inputs, mask[..., None], mask=mask)
    assert relative_error(actual["out"].cpu(), vectors()[f"{name}/out"]) <= tolerance
    for index, key in enumerate(BLOCKS[name][2]):
        assert relative_error(actual[f"input {index}"].cpu(), vectors()[f"{name}/grad_{key}"]) <= tolerance
    return actual


def exact_results(name, inputs, weight, mask):
    block = build(name, mask.device, plain_evoformer).double()
    return results(block, [x.double() for x in inputs], weight, mask=mask)


def has_keys(name, mask):
    """True at the positions whose row or column holds a key, with an axis for the channels."""
    return mask.bool().any(-1 if name in ("row", "tri_start") else -2, keepdim=True).expand_as(mask)[..., None]


def small_inputs(name, device):
    """A corner with a hole and with empty rows and columns: the interpreter's time goes by rows."""
    inputs, _ = stored_inputs(name, device)
    mask = torch.tensor([[[1, 1, 1, 0], [1, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]]], device=device).float()
    return [x[:1, :4, :4].clone() for x in inputs], mask


@every_block
def test_matches_openfold(name, device, backend, tolerance):
    actual = assert_matches_openfold(name, build(name, device, backend=backend), device, tolerance)
    inputs, mask = stored_inputs(name, device)
    assert_close(actual, exact_results(name, inputs, mask[..., None], mask), tolerance)


@every_block
def test_plain_algorithms_match_openfold(name, device):
    assert_matches_openfold(name, build(name, device, plain_evoformer), device, 1e-5)


@every_block
@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
def test_only_empty_rows_differ_from_openfold(name, batch, dtype, device):
    torch.manual_seed(0)
    inputs = [torch.randn(*batch, *x.shape[1:], device=device) for x in stored_inputs(name, device)[0]]
    mask = (torch.rand(inputs[0].shape[:-1], device=device) < 0.6).to(dtype)
    mask[..., 2, :] = mask[..., 3] = 0
    block, compared = build(name, device, backend="reference"), has_keys(name, mask)

    assert_close(results(block, inputs, compared, mask=mask), exact_results(name, inputs, compared, mask), 1e-5)
    (last_bias,) = (x for key, x in block.named_parameters() if key.endswith("linear_o.bias"))
    assert (block(*inputs, mask)[~compared[..., 0]] == last_bias).all()


@every_path
def test_three_batch_dimensions(name, device, backend, tolerance):
    inputs, mask = small_inputs(name, device)
    inputs = [torch.stack([x, x.flip(-1)]) for x in inputs]
    mask = mask[None]  # one for both samples
    actual = results(build(name, device, backend=backend), inputs, mask[..., None], mask=mask)
    assert_close(actual, exact_results(name, inputs, mask[..., None], mask), tolerance)


@every_block
def test_no_mask_keeps_everything(name, device):
    block, (inputs, mask) = build(name, device, backend="reference"), stored_inputs(name, device)
    torch.testing.assert_close(block(*inputs), block(*inputs, torch.ones_like(mask)))


@every_block
def test_poison_under_the_mask_affects_nothing(name, device, backend, tolerance):
    inputs, mask = small_inputs(name, device)
    poison = torch.tensor([torch.nan, torch.inf, -1e30, 1e30], device=device)[:, None, None]
    poisoned = [torch.where(mask[..., None] != 0, inputs[0], poison), *(z.clone() for z in inputs[1:])]
    if name == "row":
        poisoned[1][:, 3] = poisoned[1][:, :, 3] = torch.nan
    zeroed = [x.nan_to_num(0, 0, 0).where(x.abs() < 1e30, 0) for x in poisoned]

    actual = results(build(name, device, backend=backend), poisoned, mask[..., None], mask=mask)
    exact = exact_results(name, zeroed, mask[..., None], mask)
    exact["input 0"] *= mask[..., None]
    assert_close(actual, exact, tolerance)


@every_block
def test_nan_at_a_kept_position_shows(name, device):
    inputs, mask = small_inputs(name, device)
    inputs[0][0, 0, 0, 0] = torch.nan
    assert build(name, device, backend="reference")(*inputs, mask)[0, 0, 0].isnan().all()


@every_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(name, dtype, autocast, device, backend):
    inputs, mask = small_inputs(name, device)
    block = build(name, device, backend=backend)
    exact = exact_results(name, inputs, mask[..., None], mask)
    if not autocast:
        block, inputs, mask = block.to(dtype), [x.to(dtype) for x in inputs], mask.to(dtype)

    def call(*inputs):
        with torch.autocast(device.type, dtype, enabled=autocast):
            out = block(*inputs, mask)
        assert out.dtype == dtype and out.isfinite().all()
        return out

    assert_close(results(block, inputs, mask[..., None], call), exact, 8 * torch.finfo(dtype).eps)


@every_path
def test_activation_checkpointing(name, device, backend):
    inputs, mask = small_inputs(name, device)
    block = build(name, device, backend=backend, deterministic=True)
    recomputed = results(block, inputs, call=lambda *inputs: checkpoint(block, *inputs, mask, use_reentrant=False))
    torch.testing.assert_close(recomputed, results(block, inputs, mask=mask), rtol=0, atol=0)


@every_path
def test_compiles_as_one_graph(name, device, backend):
    inputs, mask = small_inputs(name, device)
    block = build(name, device, backend=backend)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(results(block, inputs, call=compiled, mask=mask), results(block, inputs, mask=mask), 1e-5)


@every_block
def test_bias_is_shared_and_transposes_are_views(name, device):
    inputs, mask = stored_inputs(name, device)
    calls = []
    with observers.observe(calls.append):
        out = build(name, device, backend="reference")(*inputs, mask)
    (seen,) = (call.inputs for call in calls)
    assert seen.mask is None and seen.key_mask.data_ptr() == mask.data_ptr()
    assert seen.bias is None if name in ("column", "global") else seen.bias.shape == (2, 1, 2, 11, 11)
    assert seen.k.is_contiguous() == (name in ("row", "tri_start"))
    assert out.is_contiguous()


@every_block
def test_initialisation(name):
    torch.manual_seed(0)
    kind, sizes, _ = BLOCKS[name]
    block = getattr(fa_modules, kind)(*(8 * size for size in sizes))
    for key, x in block.state_dict().items():
        layer, part = key.split(".")[-2:]
        if layer in ("linear_q", "linear_k", "linear_v"):
            assert x.std().item() == pytest.approx((2 / sum(x.shape)) ** 0.5, rel=0.05)
        elif layer in ("linear", "linear_z"):
            assert x.std().item() == pytest.approx(x.shape[1] ** -0.5, rel=0.1)
        else:
            is_one = (layer, part) == ("linear_g", "bias") or (layer.startswith("layer_norm") and part == "weight")
            assert (x == is_one).all(), key


@every_block
def test_openfold_hints_change_nothing(name, device):
    block, (inputs, mask) = build(name, device, backend="reference"), small_inputs(name, device)
    hints = {f"use_{kernel}": True for kernel in ("flash", "lma", "deepspeed_evo_attention", "memory_efficient_kernel")}
    hints |= {"inplace_safe": True, "_chunk_logits": 2, "_checkpoint_chunks": True}
    assert torch.equal(block(*inputs, mask=mask, chunk_size=2, **hints), block(*inputs, mask))
    assert torch.equal(block(*inputs, mask, 2, True), block(*inputs, mask))


M, Z, MASK = torch.zeros(2, 3, 5, 16), torch.zeros(2, 5, 5, 8), torch.ones(2, 3, 5)


@pytest.mark.parametrize(
    ("name", "inputs", "arguments", "message"),
    [
        ("row", (M[..., :8], Z), {}, r"m must have the shape \[\*batch, sequences, residues, 16\], got \[2, 3, 5, 8\]"),
        ("row", (M.long(), Z), {}, "m must have a floating-point dtype, got torch.int64"),
        ("row", (M, Z[0]), {}, r"z must have the shape \[2, 5, 5, 8\] .* got \[5, 5, 8\]"),
        ("row", (M, MASK), {}, r"z must have the shape \[\*batch, residues, residues, 8\], got \[2, 3, 5\]"),
        ("row", (M, Z, MASK.mT), {}, r"mask must have the shape \[2, 3, 5\] .* got \[2, 5, 3\]"),
        ("row", (M, Z), {"msa_mask": MASK}, "unknown argument 'msa_mask'"),
        ("column", (M, None, MASK), {}, "only chunk_size and flags may follow mask, got a tensor"),
        ("tri_end", (Z, None, None, Z[..., 0]), {}, "only chunk_size and flags may follow mask, got a tensor"),
        ("column", (M, -1e9 * MASK), {}, r"^mask must hold 1 \(keep\) and 0 \(hide\)"),
        ("global", (M, MASK.to("meta")), {}, "mask must be on the input's device, cpu, got meta"),
        ("tri_end", (Z[:, :3],), {}, r"x must be square.* got \[2, 3, 5, 8\]"),
    ],
)
def test_bad_input(name, inputs, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(name, "cpu")(*inputs, **arguments)


def test_openfolds_starting_flag_is_not_taken_for_inf():
    with pytest.raises(TypeError, match="inf must be a number, got False"):
        fa_modules.TriangleAttentionStartingNode(8, 4, 2, False)
