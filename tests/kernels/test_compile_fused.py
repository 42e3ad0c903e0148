import pytest

pytest.importorskip("triton")

from fa_modules.kernels.hardware import SHARED_MEMORY
from tests.kernels.uninterpreted import uninterpreted


@pytest.mark.parametrize(
    ("capability", "channels", "oldest"),
    [
        (86, 256, True),
        (90, 256, False),
        *(
            pytest.param(capability, channels, oldest, marks=pytest.mark.extra_variant)
            for capability in (80, 89, 90, 100, 120)
            for channels, oldest in [(128, True), (128, False), (256, True)]
        ),
    ],
)
def test_the_fused_kernels_fit_and_no_length_compiles_more(capability, channels, oldest):
    needs, more = uninterpreted("compiling_fused.needs_and_recompilations", capability, channels, oldest=oldest)
    assert len(needs) == 11 and more == 0
    assert {kernel: need for kernel, need in needs.items() if need > SHARED_MEMORY[capability]} == {}
