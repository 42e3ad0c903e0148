"""Runs a function in another process, since one that interprets kernels can't compile them."""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
both_tritons = pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])


def uninterpreted(function, *arguments, oldest=False, **keywords):
    """`function` is `"module.name"` in this folder."""
    if oldest and "OLDEST_TRITON" not in os.environ:
        pytest.skip("set OLDEST_TRITON to a folder that holds Triton 3.6, as `make test` does")
    if function.startswith("launching."):  # its stand-in for the driver has to be loaded before PyTorch is
        with _new_process(oldest) as process:
            version, result = process.submit(_call, function, arguments, keywords).result()
    else:
        version, result = _lasting_process(oldest).submit(_call, function, arguments, keywords).result()
    assert version.startswith("3.6") or not oldest
    return result


def _new_process(oldest):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (oldest,))


_lasting_process = functools.cache(_new_process)  # starting one takes as long as compiling a kernel


def _set_up(oldest):
    os.environ.pop("TRITON_INTERPRET", None)
    if oldest:
        sys.path.insert(0, str(ROOT / os.environ["OLDEST_TRITON"]))
    gc.set_threshold(50_000)  # as in conftest.py


def _call(function, arguments, keywords):
    module, name = function.split(".")
    result = getattr(importlib.import_module(f"tests.kernels.{module}"), name)(*arguments, **keywords)
    return sys.modules["triton"].__version__, result
