"""What pyproject.toml declares, which `make test-oldest` then tries."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

tomllib = pytest.importorskip("tomllib")

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
FOR_USERS = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, ("train", "bench")))
    for line in lines
]


def test_every_dependency_has_a_floor():
    assert [x.name for x in FOR_USERS if not any(bound.operator == ">=" for bound in x.specifier)] == []


@pytest.mark.parametrize(("name", "version"), [("hydra-core", "1.3.1"), ("diffusers", "0.27.0")])
def test_releases_that_fail_to_import_are_excluded(name, version):
    assert {version in x.specifier for x in FOR_USERS if x.name == name} == {False}


def test_the_triton_that_came_with_torch_stays():
    """ROCm's and XPU's have other package names, so pip would write PyPI's over their files."""
    assert "triton" not in {x.name for x in FOR_USERS}
