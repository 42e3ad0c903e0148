"""What the kernels need to know about a device."""

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    capability: int  # 90 for sm90
    processors: int
    shared_memory: int  # the most bytes that one program may use


# For compiling and testing without the card. A GPU that is here is asked.
SHARED_MEMORY = {80: 166912, 86: 101376, 87: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
_INTERPRETER = Gpu(capability=0, processors=2, shared_memory=2**31)
_NO_SWITCH = contextlib.nullcontext()


def widest_hi_lo(shared_memory: int) -> int:
    """The widest head whose hi + lo tiles fit."""
    return 512 if shared_memory >= 2**17 else 256


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Kernels are loaded and launched on the current device, wherever the tensors are."""
    if device.index is None or device.index == torch.cuda.current_device():  # the CPU has no index
        return _NO_SWITCH
    return torch.cuda.device(device)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    capability = properties.major * 10 + properties.minor
    return Gpu(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
