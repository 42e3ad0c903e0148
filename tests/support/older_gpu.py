"""Lets a GPU run the PTX and tiles of an older one, within that one's shared memory."""

import os
import tempfile
from pathlib import Path

import torch


class _Properties:
    def __init__(self, real, capability, shared_memory):
        self._real = real
        self.shared_memory_per_block_optin = shared_memory
        self.major, self.minor = divmod(capability, 10)

    def __getattr__(self, name):
        return getattr(self._real, name)


def pose_as(capability):
    """Only ptxas still learns which card this is. Call it before anything is compiled."""
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import compiler

    from fa_modules.kernels.hardware import SHARED_MEMORY

    major, minor = torch.cuda.get_device_capability()
    real_capability = 10 * major + minor
    properties_of, assemble = torch.cuda.get_device_properties, CUDABackend.make_cubin

    # These binaries must not be found by a run on the real older card.
    cache = Path(tempfile.gettempdir()) / f"fa-modules-sm{capability}-on-sm{real_capability}"
    os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its worker processes would lack the patches

    room = SHARED_MEMORY[capability]
    torch.cuda.get_device_properties = lambda device=None: _Properties(properties_of(device), capability, room)
    compiler.max_shared_mem = lambda device: room
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, real_capability
    )
