"""Puts `absent_driver.c` under Triton's real driver, so that calls on CPU tensors go all the way to a launch."""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

STREAM = (1 << 40) + 16  # wider than an int


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def _build(folder):
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_suffix(".c"), f"{folder}/libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def absent_gpu(capability, probes=False):
    """Gives the library. It has to be loaded before PyTorch is, which would find a real one."""
    with tempfile.TemporaryDirectory() as folder:
        library = _build(folder)
        os.environ["TRITON_LIBCUDA_PATH"] = folder

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        from fa_modules.kernels import api, plan
        from fa_modules.kernels.hardware import SHARED_MEMORY, Gpu

        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: STREAM
        driver.get_device_capability = lambda device: divmod(capability, 10)
        triton.runtime.driver.set_active(driver)
        gpu = Gpu(capability, processors=132, shared_memory=SHARED_MEMORY[capability])
        with (
            mock.patch.object(plan, "gpu_of", lambda device: gpu),
            mock.patch.object(api, "gpu_of", lambda device: gpu),
            contextlib.nullcontext() if probes else mock.patch.object(api, "unsupported", lambda *call: None),
        ):
            yield library
