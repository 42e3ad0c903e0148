"""How programs share the tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Channels, Variant
from ..hardware import Gpu
from ..parts.sequences import locate, runs_here


class Tiling(NamedTuple):
    """A program owns a tile of queries or keys and walks over the other side."""

    own: int
    other: int
    pair_stages: int | None  # pipeline stages, where a loop must prefetch a bias or mask beside its matmuls' operands
    slices: int  # programs that share a tile's result channels, where one couldn't hold them in registers
    qk_slice: Channels
    v_slice: Channels


def grid_for(programs: int, variant: Variant, gpu: Gpu) -> tuple[int]:
    """Of a kernel that calls `for_each_tile`."""
    loops = variant.auto and variant.parts == 2
    return (min(programs, 2 * gpu.processors) if loops else programs,)


@triton.jit
def _run_tile(
    BODY: tl.constexpr,
    program: tl.tensor,
    shares: tl.tensor,
    call: Call,
    buffers: tl.tuple,
    OF_KEYS: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    seq, start = locate(call, program // shares, T.own, OF_KEYS, V)
    length = seq.keys.length if OF_KEYS else seq.queries.length
    if (start < length) & runs_here(call, seq, V):  # a packed call numbers more tiles than exist
        BODY(call, buffers, seq, start, program % shares, V, T)


@triton.jit
def for_each_tile(
    BODY: tl.constexpr,
    programs: tl.tensor,
    shares: tl.tensor,
    call: Call,
    buffers: tl.tuple,
    OF_KEYS: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Call `BODY` `shares` times for each tile, as for each slice of its channels, and tell it which share it has."""
    if V.auto and V.parts == 2:
        # Usually no head runs as hi + lo. A small grid that loops finds that out for less than a full one.
        wanted = tl.where(tl.load(call.hi_lo) != 0, programs, 0)
        for program in range(tl.program_id(0), wanted, tl.num_programs(0)):
            _run_tile(BODY, tl.cast(program, tl.int32), shares, call, buffers, OF_KEYS, V, T)
    else:
        _run_tile(BODY, tl.program_id(0), shares, call, buffers, OF_KEYS, V, T)
