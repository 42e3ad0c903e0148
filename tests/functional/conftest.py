import warnings

import pytest
import torch

from fa_modules import FallbackWarning
from fa_modules.backends import chunked, dispatch
from fa_modules.backends.fallback import fused


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    dispatch.forget_plans()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield
    dispatch.forget_plans()


@pytest.fixture
def no_kernels(monkeypatch):
    """Makes a GPU take the fallback, as an older one would."""
    from fa_modules.kernels import api

    monkeypatch.setattr(api, "unsupported", lambda *arguments: "this GPU is too old")


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes the chunked reference cut even a test's tensors into several blocks."""
    for name, value in (("CPU_BLOCK_SCORES", 8), ("GPU_BLOCK_SCORES", 8), ("MIN_ROWS", 4)):
        monkeypatch.setattr(chunked, name, value)


@pytest.fixture(params=["reference", "fallback", "chunked", "kernels"])
def settings(request, monkeypatch, kernel_calls):
    """The keyword arguments that send a call down each route, all with fp32's accuracy. Checks that it went there."""
    route = request.param
    if route in ("chunked", "kernels"):
        request.getfixturevalue("tiny_blocks")
    if route in ("fallback", "chunked"):
        request.getfixturevalue("no_kernels")
    if route == "chunked":
        monkeypatch.setattr(fused, "supports", lambda *arguments: False)
    yield {"backend": {"reference": "reference", "kernels": "flash"}.get(route, "auto"), "precision": "fp32"}
    assert bool(kernel_calls) == (route == "kernels")
