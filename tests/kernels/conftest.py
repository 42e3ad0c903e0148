import pytest
import torch

from tests.support.rig import Rig, has_hopper, rig_params


def pytest_generate_tests(metafunc):
    narrowed = any("rig" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "rig" in metafunc.fixturenames and not narrowed:
        metafunc.parametrize("rig", rig_params(), indirect=True)


@pytest.fixture
def rig(request, device, kernel_calls):
    """Every family of kernels in every precision mode, unless `only` or `in_turns` narrows it."""
    family, mode = request.param
    if family == "hopper" and not has_hopper():
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    yield Rig(family, mode, device, kernel_calls)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # other workers share the card


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that the test's calls launch."""
    from fa_modules.kernels.runtime import program

    names, launcher_for = set(), program.launcher_for

    def noting(script):
        names.update(launch.kernel.__name__ for launch, _ in script.launches)
        return launcher_for(script)

    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "launcher_for", noting)
    return names


@pytest.fixture
def prepasses(monkeypatch):
    """Makes the pre-pass of a bool mask pay at any size, and counts the passes that get it."""
    from fa_modules.kernels.prepass import block_lists
    from fa_modules.kernels.runtime import program

    taken, table_words = [], block_lists.table_words
    for name in ("LEAST_LENGTH", "LEAST_SCORES"):
        monkeypatch.setattr(block_lists, name, 2)
    monkeypatch.setattr(block_lists, "table_words", lambda *lengths: taken.append(lengths) or table_words(*lengths))
    monkeypatch.setattr(program, "_programs", {})
    return taken
