"""Launches of the Hopper kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ..arguments import ALIGNMENT, Call, Channels, Variant, View, ceil_div, next_power_of_two
from ..parts.units import Gradient
from ..plan import Plan
from ..portable import launch as portable
from ..portable.around import NOTE_EXTRA
from ..runtime.buffers import Buffer
from .backward.kernel import hopper_backward
from .backward.shared import Results
from .bias_grad import hopper_bias_grad
from .dialect import TensorDescriptor
from .forward import hopper_forward
from .layouts import shared_layout, vector_layout
from .schedule import Work
from .tiles import BackwardTile, BiasGradTile, ForwardTile, registers

_ROWS = 64
_KEYS = 128
_ITEM_COST = 2  # of starting an item, in steps of its inner loop
_LONGEST_RUN = 4


class _ForwardTiling(NamedTuple):
    groups: int
    keys: int
    slots: int
    q_slots: int
    registers: int
    loader_registers: int


class _BackwardTiling(NamedTuple):
    slots: int
    keys_in_registers: int
    early_values: int
    resident: int
    sole_tile: bool
    wide: bool
    sums: Channels  # the chunks in which dq is made
    registers: int
    query_registers: int
    loader_registers: int


class _BiasGradTiling(NamedTuple):
    slots: int
    registers: int
    loader_registers: int


@functools.cache
def _layout(rank: int, width: int, itemsize: int) -> Any:
    return vector_layout() if rank == 1 else shared_layout(width, itemsize * 8, rank)


def _descriptor(data: Buffer, sizes: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...]) -> Any:
    """`strides` are in bytes, and leave out the last dimension's."""
    shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=False)] + [sizes[-1]]
    elements = [(stride or ALIGNMENT) // data.itemsize for stride in strides] + [1]
    block_shape = [1] * (len(sizes) - len(block)) + list(block)
    return TensorDescriptor(data, shape, elements, block_shape, _layout(len(sizes), block[-1], data.itemsize))


def _chunks(data: Buffer, sizes: tuple[int, ...], strides: tuple[int, ...], rows: int, head: Channels) -> list[Any]:
    return [*(_descriptor(data, sizes, strides, (rows, width)) for width in head.widths), None][:2]


def _tokens(plan: Plan, view: View, rows: int, head: Channels, of_keys: bool) -> list[Any]:
    heads, length = (plan.kv_heads, plan.k_len) if of_keys else (plan.heads, plan.q_len)
    sizes = (plan.batches // plan.inner, plan.inner, heads, length, head.dim)
    return _chunks(view.data, sizes, view.strides[:4], rows, head)


def _operands(plan: Plan, variant: Variant, call: Call, queries: int, keys: int) -> list[Any]:
    qk, v = variant.qk, variant.v
    q = _tokens(plan, call.q, queries, qk, False)
    return q + _tokens(plan, call.k, keys, qk, True) + _tokens(plan, call.v, keys, v, True)


def _bias(plan: Plan, call: Call, keys: int) -> Any:
    if call.bias is None:
        return None
    sizes = (plan.batches // plan.inner, plan.inner, plan.heads, plan.q_len, plan.k_len)
    return _descriptor(call.bias.data, sizes, call.bias.strides[:4], (_ROWS, keys))


def _vectors(call: Call, gradient: Gradient, count: int) -> list[Any]:
    return [_descriptor(rows, (rows.shape[0],), (), (count,)) for rows in (call.softmax, gradient.delta)]


def _makespan(items: int, steps: float, programs: int) -> float:
    return ceil_div(items, programs) * (steps + _ITEM_COST)


def _best_stretches(plan: Plan, items: int, steps: int) -> int:
    """Into how many stretches to cut each item's loop, so that the last round of programs is nearly full."""
    counts = range(1, min(steps, 64) + 1)
    return min(counts, key=lambda count: _makespan(items * count, 4 + steps / count, plan.gpu.processors))


def _schedule(plan: Plan, length: int, tile: int, run: int, stretches: int, programs: int) -> tuple[tuple[int], Work]:
    items = plan.tile_count(length, tile * run) * stretches
    return (min(items, programs),), Work(items * ALIGNMENT, run * ALIGNMENT, stretches * ALIGNMENT)


def _best_run(plan: Plan, length: int, tile: int, steps: float, programs: int) -> int:
    """Tiles to an item, where each takes `steps`. Causal tiles go in pairs, and padded ones in the smallest runs."""
    if plan.variant.window:
        return 2 if plan.tile_count(length, tile) > programs else 1
    uneven = plan.variant.key_mask or plan.variant.query_mask or plan.variant.packed
    longest = math.ceil(6 * _ITEM_COST / steps) if uneven else _LONGEST_RUN
    runs = range(1, min(longest, ceil_div(length, tile)) + 1)
    return min(runs, key=lambda run: _makespan(plan.tile_count(length, tile * run), run * steps, programs))


def forward(plan: Plan, tile: ForwardTile, call: Call, out: Buffer, lse: Buffer | None) -> None:
    arguments = (call, (out, lse), *_operands(plan, plan.variant, call, _ROWS, tile.keys), _bias(plan, call, tile.keys))
    rows, programs = tile.groups * _ROWS, plan.gpu.processors * tile.occupancy
    steps = 1 + plan.k_len * plan.batches / plan.samples / _KEYS
    grid, work = _schedule(plan, plan.q_len, rows, _best_run(plan, plan.q_len, rows, steps, programs), 1, programs)
    budget = registers(tile.groups, tile.occupancy)
    settings = (work, plan.variant, _ForwardTiling(*tile[:4], budget.computing, budget.loading))
    plan.script.launch(hopper_forward, grid, *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)


def _backward_settings(plan: Plan, tile: BackwardTile) -> tuple[Variant, _BackwardTiling]:
    variant = plan.variant
    width = max(16, next_power_of_two(max(variant.qk.dim, variant.v.dim)))
    wide = max(variant.qk.width, variant.v.width) > 80
    if wide:
        qk, v = (Channels(head.dim, (0,), (width,), width) for head in (variant.qk, variant.v))
        variant = variant._replace(qk=qk, v=v)
    halves = Channels(variant.qk.dim, (0, width // 2), (width // 2, width // 2), width)
    budget = (240, 0, 24) if wide else (200, 80, 32) if width <= 32 else (208, 72, 24)
    sees_all = not (variant.window or variant.query_mask or variant.packed)
    sole_tile = plan.k_len <= _KEYS and sees_all and not (wide or tile.resident)
    sums = halves if wide else variant.qk
    return variant, _BackwardTiling(*tile, sole_tile, wide, sums, *budget)


def backward(
    plan: Plan,
    tile: BackwardTile,
    call: Call,
    gradient: Gradient,
    out: Buffer,
    grads: tuple[Buffer, ...],
    stretches: int,
) -> None:
    """Fill `grads`, which are dq, dk and dv."""
    variant, tiling = _backward_settings(plan, tile)
    sums = None
    sum_descriptors = [None, None]
    notes = plan.script.scratch.take((plan.samples, plan.heads, variant.qk.width + NOTE_EXTRA.value), torch.float32)
    if not (tiling.resident or tiling.sole_tile):
        sums, width = grads[0], ceil_div(plan.qk_dim, 8) * 8
        if sums.dtype != torch.float32 or width != plan.qk_dim:
            sums = plan.script.scratch.take((plan.batches, plan.q_len, plan.heads, width), torch.float32)
        strides = (4 * plan.q_len * plan.heads * width, 4 * width, 4 * plan.heads * width)
        sum_descriptors = _chunks(sums, (plan.batches, plan.heads, plan.q_len, width), strides, _ROWS, tiling.sums)
    portable.prepare(plan, variant, call, gradient, out, sums, notes)

    operands = _operands(plan, variant, call, _ROWS, _KEYS) + _tokens(plan, gradient.out, _ROWS, variant.v, False)
    sources = (*operands, *sum_descriptors, _bias(plan, call, _KEYS), *_vectors(call, gradient, _ROWS))
    arguments = (call, gradient, Results(grads[0], grads[1], grads[2], notes), *sources)
    programs = plan.gpu.processors
    if tile.resident or (stretches > 1 and not variant.packed):
        run = ceil_div(plan.k_len, _KEYS)
    else:
        run = _best_run(plan, plan.k_len, _KEYS, 1 + plan.q_len * plan.batches / plan.samples / _ROWS, programs)
    grid, work = _schedule(plan, plan.k_len, _KEYS, run, stretches, programs)
    at_launch = registers(2 if tiling.wide else 3).at_launch
    plan.script.launch(hopper_backward, grid, *arguments, work, variant, tiling, num_warps=4, maxnreg=at_launch)
    if sums is not None:
        portable.convert(plan, variant, call, gradient, sums, grads[0])


def bias_grad(plan: Plan, tile: BiasGradTile, call: Call, gradient: Gradient, grad_bias: Buffer) -> None:
    operands = _operands(plan, plan.variant, call, _KEYS, _KEYS) + _tokens(
        plan, gradient.out, _KEYS, plan.variant.v, False
    )
    arguments = (call, gradient, grad_bias, *operands, _bias(plan, call, _KEYS), *_vectors(call, gradient, _KEYS))
    items = plan.batches // plan.inner * plan.heads * ceil_div(plan.q_len, _KEYS) * ceil_div(plan.k_len, _KEYS)
    stretches = 1 if plan.options.deterministic else _best_stretches(plan, items, plan.inner)
    budget = registers(groups=2)
    settings = (stretches * ALIGNMENT, plan.variant, _BiasGradTiling(*tile, budget.computing, budget.loading))
    grid = (items * stretches,)
    plan.script.launch(hopper_bias_grad, grid, *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)
