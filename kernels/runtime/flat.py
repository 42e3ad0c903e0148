"""Launches that zero or cast a whole contiguous buffer. They cost the host less than PyTorch's operators would."""

import dataclasses
import math

import torch
import triton
import triton.language as tl

from ..arguments import ceil_div
from .buffers import Buffer
from .script import Script

_TILE = tl.constexpr(2048)


@triton.jit(do_not_specialize=["size"])
def fill(target: tl.tensor, source: tl.tensor, size: tl.tensor) -> None:
    """With zeros where there is no `source`."""
    start = tl.program_id(0).to(tl.int64) * _TILE
    places = start + tl.arange(0, _TILE)
    if start + _TILE <= size:  # without a mask the accesses are vectors
        tl.store(target + places, 0 if source is None else tl.load(source + places))
    else:
        inside = places < size
        tl.store(target + places, 0 if source is None else tl.load(source + places, mask=inside), mask=inside)


def copy(script: Script, target: Buffer, source: Buffer | None) -> None:
    size = math.prod(target.shape)
    script.launch(fill, (ceil_div(size, _TILE.value),), target, source, size)


def zero(script: Script, target: Buffer) -> None:
    copy(script, target, None)


def new_counters(script: Script, *sizes: int) -> list[Buffer]:
    """An int32 buffer of each size, all zeroed by one launch."""
    start = script.scratch.size
    counters = [script.scratch.take((size,), torch.int32) for size in sizes]
    zero(script, dataclasses.replace(counters[0], shape=((script.scratch.size - start) // 4,)))
    return counters
