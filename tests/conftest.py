"""The tests run on the GPU when there is one, and else in Triton's interpreter."""

import gc
import importlib.util
import os

import pytest
import torch

from tests.support.older_gpu import pose_as

gc.set_threshold(
    50_000
)  # the interpreter and the compilers make so many objects that collecting takes a tenth of a run

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from tests.support.interpreter import repair

    repair()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--fuzz-cases", type=int, help="run the long fuzzer, with this many cases in all")
    parser.addoption("--fuzz-seed", type=int, default=0, help="draw other cases and kernel variants")
    parser.addoption("--all-variants", action="store_true", help="run every head dim and option in every precision")
    parser.addoption("--as-sm", type=int, choices=[80, 86, 89], help="run an older GPU's kernels on this one")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs tens of GB on the GPU, so run it without other workers")
    config.addinivalue_line("markers", "extra_variant: needs kernels of its own, and runs only under --all-variants")
    if capability := config.getoption("--as-sm"):
        if not HAS_GPU or torch.cuda.get_device_capability() < divmod(capability, 10):
            raise pytest.UsageError(f"--as-sm {capability} needs a GPU of that generation or newer")
        pose_as(capability)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-variants"):
        items[:] = [item for item in items if not item.get_closest_marker("extra_variant")]


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls that reach our kernels, whose fresh buffers hold NaN meanwhile."""
    from tests.support.watch import watch_kernels

    return watch_kernels(monkeypatch)
