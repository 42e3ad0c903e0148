from types import SimpleNamespace

import pytest

from tests.support.watch import PoisonedBuffers


@pytest.fixture(params=["reference", "flash", "auto"])
def backend(request, device):
    """A test under "flash" fails unless it reached the kernels. "auto" stands for the CPU's fallback."""
    if request.param == "auto" and device.type != "cpu":
        pytest.skip("the same as flash on a GPU")
    if request.param != "flash":
        yield request.param
        return
    calls = request.getfixturevalue("kernel_calls")
    yield "flash"
    assert calls.forward


@pytest.fixture
def tolerance(backend):
    return 5e-3 if backend == "flash" else 1e-5


@pytest.fixture
def fused_stages(monkeypatch):
    """`.forward` and `.backward` list the fused stages that ran, whose fresh buffers hold NaN meanwhile."""
    api = pytest.importorskip("fa_modules.kernels.fused.api")
    ran = SimpleNamespace(forward=[], backward=[])

    def watched(entry_point, names):
        def call(stage, *arguments):
            names.append(stage)
            with PoisonedBuffers():
                return entry_point(stage, *arguments)

        return call

    for direction, names in vars(ran).items():
        monkeypatch.setattr(api, direction, watched(getattr(api, direction), names))
    return ran
