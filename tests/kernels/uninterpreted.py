"""Runs a function in a process of its own, since one that interprets kernels can't compile them."""

import gc
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
both_tritons = pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])


def uninterpreted(function, *arguments, oldest=False, **keywords):
    """`function` is `"module.name"` in this folder. Its arguments and result travel as JSON."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if oldest:
        if "OLDEST_TRITON" not in os.environ:
            pytest.skip("set OLDEST_TRITON to a folder that holds Triton 3.6, as `make test` does")
        environment["PYTHONPATH"] = str(ROOT / os.environ["OLDEST_TRITON"])
    command = [sys.executable, "-m", "tests.kernels.uninterpreted", json.dumps([function, arguments, keywords])]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]
    version, result = json.loads(finished.stdout.splitlines()[-1])
    assert version.startswith("3.6") or not oldest
    return result


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in conftest.py
    function, arguments, keywords = json.loads(sys.argv[1])
    module, name = function.split(".")
    result = getattr(importlib.import_module(f"tests.kernels.{module}"), name)(*arguments, **keywords)
    print(json.dumps([sys.modules["triton"].__version__, result]), flush=True)
    gc.freeze()  # or Python would search all of PyTorch for cycles on its way out
