"""The module names of earlier releases."""

import importlib
import pickle

import pytest

import fa_modules
from fa_modules.moved import MOVED


def test_an_old_name_imports_the_very_module_that_it_moved_to():
    pytest.importorskip("triton")
    for old, new in MOVED.items():
        module = importlib.import_module(f"fa_modules.{old}")
        assert module is importlib.import_module(f"fa_modules.{new}")
        assert module.__spec__.name == f"fa_modules.{new}"


def test_a_package_takes_its_modules_along():
    assert pickle.loads(b"cfa_modules.flash.usage\nPrecisionUsage\n.") is fa_modules.PrecisionUsage
    with pytest.raises(ModuleNotFoundError, match=r"fa_modules\.flash\.absent"):
        importlib.import_module("fa_modules.flash.absent")


def test_an_old_name_is_an_attribute_of_the_package(monkeypatch):
    monkeypatch.delitem(vars(fa_modules), "msa", raising=False)
    assert fa_modules.msa.MSAColumnAttention is fa_modules.MSAColumnAttention
    assert not hasattr(fa_modules, "absent")
