"""A parameter's gradient is a sum over all tokens. Each program stores its part, and one more kernel adds the parts.

Atomic additions would save that kernel, but their order, and so their result, changes from run to run.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..arguments import ALIGNMENT, ceil_div, read_size
from ..runtime.script import Script
from .tokens import load_tile

_TILE_ELEMENTS = 4096
_LONG_TOTAL = 8192


@triton.jit
def _sum_columns(
    parts: tl.tensor, total: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        sums += load_tile(parts, first + tl.arange(0, ROWS), count, columns, SIZE)
    tl.store(total + columns, tl.sum(sums, 0).to(total.dtype.element_ty), mask=columns < SIZE)


@triton.jit
def sum_parts(
    parts: tl.tuple, totals: tl.tuple, counts: tl.tuple, SIZES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    for index in tl.static_range(len(totals)):
        if (tl.program_id(1) == index) & (tl.program_id(0) * COLUMNS < SIZES[index]):
            _sum_columns(parts[index], totals[index], read_size(counts[index]), SIZES[index], ROWS, COLUMNS)


def new_parts(script: Script, count: int, total: Any) -> Any:
    """A buffer for `count` parts of `total`, or None if that is None."""
    return total and script.scratch.take((count, *total.shape), torch.float32)


def add_parts(script: Script, parts: Sequence[Any], totals: Sequence[Any]) -> None:
    """`totals[i] = parts[i].sum(0)` for each total that is not None, in one launch."""
    parts, totals = (tuple(x for x in buffers if x is not None) for buffers in (parts, totals))
    counts, sizes = tuple(x.shape[0] * ALIGNMENT for x in parts), tuple(math.prod(x.shape) for x in totals)
    columns = 128 if max(sizes) >= _LONG_TOTAL else 8  # a short total needs narrow tiles to spread over the GPU
    programs = (ceil_div(max(sizes), columns), len(totals))
    script.launch(sum_parts, programs, parts, totals, counts, sizes, _TILE_ELEMENTS // columns, columns, num_warps=4)


@triton.jit
def add_column_sums(tile: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the sum of each column of `tile` to every entry of a row of `sums`, which is `[columns, 16]`.

    The tile is in shared memory for another product already, so tensor cores sum it more cheaply than shuffles would.
    """
    return tl.dot(tl.trans(tile), tl.full([tile.shape[0], 16], 1.0, tile.dtype), sums)


@triton.jit
def column_sums(sums: tl.tensor) -> tl.tensor:
    """The vector that `add_column_sums` has gathered."""
    return tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, sums, 0.0), 1)
