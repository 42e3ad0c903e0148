"""Finds out whether Triton can build and load a kernel on this machine, before a call relies on it."""

import functools

import torch
import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

from . import compiler, driver
from .buffers import Buffer


@triton.jit
def _write_zero(target: tl.tensor) -> None:
    tl.store(target, 0)


@functools.cache
def toolchain_fault(device: torch.device) -> str | None:
    """What is missing and how to get it, or None. The kernel is never launched."""
    try:
        driver.libcuda()
    except OSError as error:
        return f"the kernels need Linux's CUDA driver ({error}); on Windows, run in WSL 2"
    try:
        compiler.load(compiler.Launch(_write_zero, (1, 1, 1), (Buffer(0, (1,), torch.int32),), {}), device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except PTXASError:
        return f"the ptxas of Triton {triton.__version__} doesn't know this GPU; upgrade Triton"
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        cure = "it needs a C compiler and Python's headers (on Debian, apt install gcc python3-dev)"
        return f"Triton {triton.__version__} can't build a kernel here ({cause}); {cure}"
    return None
