"""Which family of kernels takes a pass, on GPUs that need not be here."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from fa_modules.core.problem import Inputs, Options
from fa_modules.kernels import api, hardware, plan
from fa_modules.kernels.hardware import SHARED_MEMORY, Gpu
from fa_modules.kernels.host import entry_points, families
from fa_modules.kernels.portable import tiles
from fa_modules.kernels.runtime.script import Script
from fa_modules.kernels.tuning.__main__ import record
from fa_modules.kernels.tuning.cases import TableEntry
from tests.kernels.uninterpreted import uninterpreted

OPTIONS = Options(0.1, "native", torch.bfloat16)
CUDA_GRID = (2**31 - 1, 65535, 65535)


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.setattr(plan, "gpu_of", lambda device: Gpu(90, 132, SHARED_MEMORY[90]))


def problem(q_len, k_len, dim, **tensors):
    q, k = (torch.empty(1, length, 1, dim, dtype=torch.bfloat16, device="meta") for length in (q_len, k_len))
    return Inputs(q, k, k, **tensors)


def test_a_family_says_why_it_refuses(on_hopper):
    assert api.describe(problem(1024, 1024, 64), OPTIONS) == ("hopper", "hopper")
    assert api.refusals(problem(1024, 1024, 64), OPTIONS) == ()
    assert api.describe(problem(1024, 1024, 64), OPTIONS._replace(softcap=3.0)) == ("portable", "portable")
    assert api.refusals(problem(1024, 1024, 64), OPTIONS._replace(softcap=3.0)) == (
        "hopper forward: it doesn't implement softcap",
        "hopper backward: it doesn't implement softcap",
        "wide backward: it is for head dims over 256",
    )


def test_no_family_takes_an_option_that_it_does_not_list(on_hopper, monkeypatch):
    monkeypatch.setattr(plan, "features", lambda inputs, options: ("novelty",))
    with pytest.raises(NotImplementedError, match=r"hopper: it doesn't implement novelty.*portable: it doesn't"):
        api.describe(problem(1024, 1024, 64), OPTIONS)


def test_every_name_that_a_family_lists_exists():
    for family in families.FAMILIES:
        assert family.accepts <= {*Inputs._fields, *Options._fields}


@pytest.mark.parametrize("lengths", [(2**23, 16), (16, 2**23), (2**23 - 128, 16), (16, 2**23 - 128)])
def test_the_grids_of_a_long_wide_head_are_within_cudas_limits(monkeypatch, lengths):
    grids = []
    monkeypatch.setattr(Script, "launch", lambda script, kernel, grid, *arguments, **options: grids.append(grid))
    inputs = problem(*lengths, 264)
    out, _, saved = api.empty_forward(inputs, OPTIONS)
    entry_points.BACKWARD.write(
        Script(out.device, (*inputs, out, saved, out, None, None)), entry_points.BackwardSettings(OPTIONS, False)
    )
    assert grids and all(size <= most for grid in grids for size, most in zip(grid, CUDA_GRID, strict=False))


def test_an_unknown_card_is_asked_for_its_shared_memory(monkeypatch):
    b300 = SimpleNamespace(major=10, minor=3, multi_processor_count=148, shared_memory_per_block_optin=232448)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: b300)
    monkeypatch.setattr(api, "gpu_of", hardware.gpu_of.__wrapped__)
    monkeypatch.setattr(api, "toolchain_fault", lambda device: None)
    assert api.unsupported(torch.device("cuda"), 512, 512, "fp32") is None


def test_tuning_on_another_card_makes_a_table_of_its_own(tmp_path, monkeypatch):
    path, ada, before = shutil.copy(tiles.TABLE_PATH, tmp_path / "tiles.json"), Gpu(89, 0, 0), tiles.table()
    record(path, ada, TableEntry("portable", "forward", 64), [16, 16, 4, 1, 1, 0])
    after = json.loads(path.read_text())
    assert {name: after[name] for name in before} == before
    assert after["sm89"] == before["sm86"] | {"forward": before["sm86"]["forward"] | {"64": [16, 16, 4, 1, 1, 0]}}
    monkeypatch.setattr(tiles, "table", lambda: after)
    assert tiles.gpu_class(ada) == "sm89"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
def test_a_broken_toolchain_is_a_reason_to_fall_back():
    obstacles = uninterpreted("launching.obstacles", oldest=True)
    assert obstacles["healthy"] is None
    assert "upgrade Triton" in obstacles["sm110"]
    assert "C compiler" in obstacles["no compiler"] and "python3-dev" in obstacles["no compiler"]
    assert "CalledProcessError" in obstacles["no headers"] and "python3-dev" in obstacles["no headers"]
    assert "WSL" in obstacles["no libcuda"]
