"""The interpreter accepts code that the compiler rejects, and knows no shared memory. So these tests compile."""

import pytest

pytest.importorskip("triton")

from fa_modules.kernels.hardware import SHARED_MEMORY
from fa_modules.kernels.hopper.miscompile import overwrites_keys
from tests.kernels.uninterpreted import both_tritons, uninterpreted

PADDING = ["query_mask", "key_mask"]
PACKED = ["cu_seqlens_q", "cu_seqlens_k"]
EVERY_OPTION = {
    "dim": 16,
    "arithmetic": "auto",
    "tensors": [*PADDING, "bias", "mask", "sparse_mask", "alibi_slopes", "seed"],
    "tangent": True,
    **{"window_left": 9, "softcap": 3.0, "dropout_p": 0.1, "return_lse": True},
}
HOPPER_CALLS = {
    "pair-bias": {"dim": 32, "batch": [66], "tensors": [*PADDING, "bias"]},
    "packed-dropout": {"dim": 72, "batch": [], "tensors": [*PACKED, "seed"], "dropout_p": 0.1},
    "causal": {"dim": 128, "batch": [66], "window_right": 0},
    "cast": {"dim": 64, "batch": [33], "arithmetic": "fp16"},
    "sparse-96": {"dim": 96, "tensors": ["sparse_mask"]},
    "short-keys": {"dim": 40, "lengths": [512, 77], "tensors": ["key_mask"]},
    "borrowed-sums": {"dim": 56, "lengths": [1024, 200]},
}
TWO_PASS_CALLS = {
    "lse": {"dim": 64, "arithmetic": "fp16", "return_lse": True, "tensors": [*PADDING, "bias"]},
    "wide-dropout": {"dim": 160, "tensors": ["seed"], "dropout_p": 0.1},
}


@pytest.mark.parametrize(
    ("family", "capability"),
    [
        *(("portable", capability) for capability in (80, 86, 89, 90)),
        *(pytest.param("portable", capability, marks=pytest.mark.extra_variant) for capability in (100, 120)),
        ("hopper", 90),
    ],
)
def test_every_tile_fits_in_shared_memory(family, capability):
    needs = uninterpreted("compiling.table_needs", family, capability)
    assert len(needs) >= 20
    assert {entry: need for entry, need in needs.items() if need > SHARED_MEMORY[capability]} == {}


@both_tritons
class TestBothTritons:
    def test_every_option_compiles(self, oldest):
        kernels = uninterpreted("compiling.kernels_of", 80, oldest=oldest, **EVERY_OPTION)
        assert {"check_gradients", "attention_key_grad", "attention_bias_grad", "attention_tangent"} <= set(kernels)

    def test_the_block_lists_of_a_bool_mask_compile(self, oldest):
        kernels = uninterpreted(
            "compiling.kernels_of", 90, 64, lengths=[4096, 4090], tensors=["mask"], window_right=0, oldest=oldest
        )
        assert {"classify_blocks", "list_blocks", "hopper_forward", "hopper_backward"} <= set(kernels)

    def test_wide_heads_compile(self, oldest):
        assert "wide_key_grad" in uninterpreted("compiling.kernels_of", 86, 320, oldest=oldest)

    @pytest.mark.parametrize("call", HOPPER_CALLS.values(), ids=HOPPER_CALLS)
    def test_hopper_kernels_compile(self, oldest, call):
        kernels = uninterpreted("compiling.kernels_of", 90, oldest=oldest, **call)
        assert "hopper_backward" in kernels
        assert "hopper_forward" in kernels or "lengths" in call
        assert not any(kernel.endswith("bias_grad") for kernel in kernels)  # the backward makes that too

    @pytest.mark.parametrize("call", TWO_PASS_CALLS.values(), ids=TWO_PASS_CALLS)
    def test_two_pass_backward_compiles(self, oldest, call):
        kernels = uninterpreted("compiling.kernels_of", 90, oldest=oldest, **call)
        assert {"hopper_query_grad", "hopper_key_grad"} <= set(kernels)
        assert ("hopper_bias_grad" in kernels) == ("bias" in call["tensors"])


def test_keys_that_share_registers_with_weights_are_noticed():
    scores = "HGMMA.64x64x16.F32.BF16 R56, R180, gdesc[UR8], RZ, !UPT;"
    values = "HGMMA.64x64x16.F32.BF16 R120, R{}, gdesc[UR16].tnspB, R120;"
    assert overwrites_keys(scores + values.format(180))
    assert not overwrites_keys(scores + values.format(184))
    assert not overwrites_keys(scores + "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xf0;" + values.format(180))


def test_new_lengths_compile_nothing():
    first, in_all = uninterpreted("compiling.lengths_compiled", 80)
    assert first == in_all == 4
