"""Block-sparse masks on the kernels, and the pre-pass that makes one from a plain bool mask."""

import pytest
import torch

pytest.importorskip("triton")

import fa_modules
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.sparse_layout import block_states
from fa_modules.kernels.host.alignment import readable_inputs
from fa_modules.kernels.prepass import block_lists
from fa_modules.kernels.runtime import program
from tests.support.oracle import exact_attention, relative_error
from tests.support.patterns import assert_describes, random_pattern
from tests.support.rig import has_hopper, in_turns, only
from tests.support.watch import PoisonedBuffers


def pattern_for(rig, q, k, *planes):
    return random_pattern(*planes, q.shape[-3], k.shape[-3], generator=rig.generator, device=rig.device)


def listed(mask, **options):
    """What the pre-pass makes of `[*batch, heads, q_len, k_len]`."""
    *batch, heads, q_len, k_len = mask.shape
    q, k = (torch.empty(*batch, length, heads, 8, device=mask.device) for length in (q_len, k_len))

    def write(script, _):
        script.scratch.take = script.result
        block_lists.with_block_lists(script, Inputs(*script.given), Options(1.0, "fp32", q.dtype, **options))

    routine = program.Routine(lambda tensors, _: readable_inputs(Inputs(*tensors), reads_tokens=False), write)
    with PoisonedBuffers():
        return program.run(routine, Inputs(q, k, k, mask=mask), None)[0]


@pytest.mark.parametrize("shape", [(2, 2, 2, 130, 257), (3, 256, 144), (1, 1, 2, 1100)], ids=str)
def test_the_prepass_describes_the_mask(shape, device, prepasses, monkeypatch):
    monkeypatch.setattr(block_lists, "_STATES_AT_ONCE", 4)
    mask = random_pattern(*shape, device=device)
    assert_describes(listed(mask), mask)


def test_the_prepass_takes_any_strides_and_repeats_nothing(device, prepasses):
    mask = random_pattern(2, 1, 200, 150, device=device).mT
    assert_describes(listed(mask.expand(-1, 3, -1, -1)), mask)


def test_the_prepass_hides_the_blocks_outside_the_window(device, prepasses):
    mask = torch.ones(1, 256, 512, dtype=torch.bool, device=device)
    words = listed(mask, window_left=1, window_right=0, bottom_right=True)
    assert block_states(words, 256, 512).tolist() == [[[0, -1, -1, 0], [0, 0, -1, -1]]]
    assert block_states(listed(mask, window_left=0, window_right=1), 256, 512).tolist() == [
        [[-1, -1, 0, 0], [0, -1, -1, 0]]
    ]


@in_turns("form", {"sparse": "sparse", "bool": "bool"})
def test_a_random_pattern(rig, form, prepasses):
    q, k, v = rig.qkv(*rig.sized((130, 260), (1100, 900)), batch=rig.sized((1,), (2,)), heads=2, kv_heads=1)
    mask = pattern_for(rig, q, k, *q.shape[:1], 2)
    mask[..., 128:256, :] = mask[..., 3, :] = False
    results = rig.check(q, k, v, mask=mask, sparse=form == "sparse")
    assert not results["out"][:, 128:256].any() and not results["out"][:, 3].any()
    assert bool(prepasses) == (form == "bool")


@only("bfloat_inputs")
def test_hidden_blocks_are_never_read(rig):
    q, k, v = rig.qkv(130, 260)
    mask = pattern_for(rig, q, k, 1, 1)
    mask[..., 128:256] = False
    grad_out, sparse = rig.randn(*q.shape), fa_modules.SparseMask.from_dense(mask)
    clean = rig.run(q, k, v, grad_out, mask=sparse)
    v[:, 128:256] = torch.nan
    poisoned = rig.run(q, k, v, grad_out, mask=sparse)
    assert torch.equal(poisoned["out"], clean["out"]) and poisoned["dq"].isfinite().all()


@only("bfloat_inputs")
def test_a_window_and_padding_still_skip_blocks(rig):
    q, k, v = rig.qkv(3, 390)
    key_mask = torch.arange(k.shape[1], device=rig.device)[None] < k.shape[1] - 6
    options = {"causal": "bottom_right", "window": (130, None), "key_mask": key_mask}
    mask = torch.ones(1, 1, q.shape[1], k.shape[1], dtype=torch.bool, device=rig.device)
    grad_out = rig.randn(*q.shape)
    clean = rig.check(q, k, v, grad_out, mask=mask, sparse=True, **options)
    v[:, :128] = torch.nan  # before the window of every query
    options["mask"] = fa_modules.SparseMask.from_dense(mask)
    assert torch.equal(rig.run(q, k, v, grad_out, **options)["out"], clean["out"])


def test_forward_mode_through_the_prepass(device, prepasses, kernel_calls):
    primals, tangents = (tuple(torch.randn(3, 1, 130, 1, 16, device=device)) for _ in range(2))
    mask = random_pattern(1, 1, 130, 130, device=device, shares=(0.1, 0.1))
    settings = {"mask": mask, "backend": "flash", "precision": "fp32"}
    actual = torch.func.jvp(lambda *qkv: fa_modules.attention(*qkv, **settings), primals, tangents)[1]
    assert (
        relative_error(actual, torch.func.jvp(lambda *qkv: exact_attention(*qkv, mask=mask), primals, tangents)[1])
        < 1e-5
    )
    assert prepasses and kernel_calls.tangent == 1


def test_which_bool_masks_get_the_prepass():
    def gets_it(heads, q_len, k_len, mask=None, **more):
        q, k = (torch.empty(1, length, heads, 64, device="meta") for length in (q_len, k_len))
        mask = torch.empty(1, 1, q_len, k_len, dtype=torch.bool, device="meta") if mask is None else mask
        inputs = Inputs(q, k, k, mask=mask, **more)
        return block_lists.as_attended(program.Script(q.device), inputs).sparse_mask is not None

    assert gets_it(16, 4096, 4096) and not gets_it(1, 512, 512) and not gets_it(1024, 4096, 77)
    by_key = torch.empty(1, 1, 1, 4096, dtype=torch.bool, device="meta")
    assert not gets_it(16, 4096, 4096, by_key) and not gets_it(16, 4096, 4096, by_key.expand(1, 1, 4096, 4096))
    assert not gets_it(16, 4096, 4096, cu_seqlens_q=torch.tensor([0, 4096]))


@pytest.mark.skipif(not has_hopper(), reason="needs an sm90 GPU")
def test_a_bool_mask_reaches_the_hopper_kernels_without_a_wait(device):
    q = torch.randn(2, 2000, 16, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    mask = random_pattern(1, 1, 2000, 2000, device=device)
    how = fa_modules.explain(q, q, q, mask=mask)
    assert how.forward == how.backward == "hopper"
    fa_modules.attention(q, q, q, mask=mask).sum().backward()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        fa_modules.attention(q, q, q, mask=~mask).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
