"""Addressing the tokens of a `[*batch, rows, columns, channels]` tensor.

Kernels number the tokens in the order in which attention reads them. A block's own tensors (q, k, v, the gate) are
contiguous in that order. Its input and output are reached through strides, so attending down columns copies nothing.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import ALIGNMENT, read_size
from ..runtime.buffers import contiguous_strides

MASK_STRIDE_FACTOR = tl.constexpr(ALIGNMENT)


class TokenGrid(NamedTuple):
    """Each size is multiplied by ALIGNMENT, so that Triton specialises on none of them."""

    tokens: int
    rows: int
    columns: int


class Strided(NamedTuple):
    """A tensor over a `TokenGrid`. The strides are in bytes, and a mask's are multiplied by ALIGNMENT instead."""

    data: Any
    column_stride: int
    row_stride: int | None = None  # None if the tokens follow one another, which spares each of them two divisions
    batch_stride: int | None = None


def grid_shape(shape: Any, transposed: bool) -> tuple[int, ...]:
    """`[*batch, rows, columns]` with the last two exchanged if `transposed`."""
    *batch, rows, columns = shape
    return (*batch, columns, rows) if transposed else (*batch, rows, columns)


def token_grid(shape: tuple[int, ...]) -> TokenGrid:
    return TokenGrid(*(size * ALIGNMENT for size in (math.prod(shape), *shape[-2:])))


def strided(buffer: Any, transposed: bool) -> Strided:
    """Of a buffer that has been through `readable_tokens`, or of a result."""
    if not transposed and _steps(buffer.shape, buffer.stride()) == _steps(buffer.shape):
        return Strided(buffer, buffer.shape[-1] * buffer.itemsize)
    return _with_steps(buffer, _steps(buffer.shape, buffer.stride())[:-1], buffer.itemsize, transposed)


def strided_mask(mask: Any, transposed: bool) -> Strided | None:
    """Of a buffer that has been through `readable_mask`."""
    if mask is None:
        return None
    data = dataclasses.replace(mask, dtype=torch.int8) if mask.dtype == torch.bool else mask
    return _with_steps(data, _steps(mask.shape, mask.stride()), ALIGNMENT, transposed)


def _steps(shape: Sequence[int], strides: Sequence[int] = ()) -> list[int]:
    """The strides, or those of a contiguous tensor, with 0 for a dimension of size 1."""
    strides = strides or contiguous_strides(shape)
    return [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]


def _with_steps(data: Any, steps: Sequence[int], factor: int, transposed: bool) -> Strided:
    *batch, row, column = grid_shape([step * factor for step in steps], transposed)
    return Strided(data, column, row, next((step for step in reversed(batch) if step), 0))


def readable_tokens(x: Tensor) -> Tensor:
    """`x`, or a copy unless one stride covers its batch dimensions and each token starts on a multiple of 16 bytes."""
    aligned = all(stride * x.itemsize % ALIGNMENT == 0 for stride in x.stride()[:-1]) and x.stride(-1) == 1
    one_batch_stride = sum(size > 1 for size in x.shape[:-3]) <= 1
    if (x.is_contiguous() or (aligned and one_batch_stride)) and x.data_ptr() % ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def readable_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A value for each token of `x`, with one stride for the batch dimensions."""
    if mask is None or (sum(size > 1 for size in x.shape[:-3]) <= 1 and mask.data_ptr() % ALIGNMENT == 0):
        return mask
    return mask.expand(x.shape[:-1]).clone(memory_format=torch.contiguous_format)


@triton.jit
def token_count(grid: TokenGrid) -> tl.tensor:
    return read_size(grid.tokens)


@triton.jit
def _offsets(tensor: Strided, grid: TokenGrid, tokens: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    if tensor.row_stride is None:
        offsets = tokens.to(tl.int64) * (tensor.column_stride // FACTOR)
    else:
        rows, columns = read_size(grid.rows), read_size(grid.columns)
        line = tokens // columns
        sample = line // rows
        offsets = (
            sample.to(tl.int64) * (tensor.batch_stride // FACTOR)
            + (line - sample * rows).to(tl.int64) * (tensor.row_stride // FACTOR)
            + (tokens - line * columns).to(tl.int64) * (tensor.column_stride // FACTOR)
        )
    return offsets


@triton.jit
def token_pointers(tensor: Strided, grid: TokenGrid, tokens: tl.tensor) -> tl.tensor:
    """To the first channel of each token, as `[tokens, 1]`."""
    itemsize: tl.constexpr = tensor.data.dtype.element_ty.primitive_bitwidth // 8
    return tensor.data + _offsets(tensor, grid, tokens, itemsize)[:, None]


@triton.jit
def load_per_token(tensor: Strided, grid: TokenGrid, tokens: tl.tensor) -> tl.tensor:
    """From a tensor without channels, such as a mask."""
    offsets = _offsets(tensor, grid, tokens, MASK_STRIDE_FACTOR)
    return tl.load(tensor.data + offsets, mask=tokens < token_count(grid), other=0)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(vector + indices, mask=indices < size, other=0.0)


@triton.jit
def load_tile(
    matrix: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """From a contiguous `[row_count, WIDTH]`, with zeros outside it."""
    inside = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
    return tl.load(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    inside = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
    pointers = matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    tl.store(pointers, tile.to(matrix.dtype.element_ty), mask=inside)


@triton.jit
def pick(tensors: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`tensors[index]` for an index that is known only at run time, so that one pipelined loop can serve them all."""
    picked = tensors[0]
    for candidate in tl.static_range(1, len(tensors)):
        picked = tl.where(index == candidate, tensors[candidate], picked)
    return picked
