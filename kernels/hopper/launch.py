"""Launches of the Hopper kernels."""

import functools
from typing import Any, NamedTuple

import torch

from ..arguments import ALIGNMENT, Call, Channels, Variant, View, ceil_div, next_power_of_two, one_chunk
from ..parts.scales import Gradient
from ..plan import Plan
from ..portable import family as portable
from ..portable.pre_and_post import HEAD_STATS_EXTRA, SumLayout
from ..runtime.buffers import Buffer
from . import balance
from .backward.kernel import hopper_backward
from .backward.shared import Results
from .bias_grad import hopper_bias_grad
from .dialect import TensorDescriptor
from .forward import hopper_forward
from .layouts import shared_layout, vector_layout
from .schedule import Work
from .sums import Copy, copies_between, plan_sums, sum_buffers
from .tiles import KEY_TILE, ROWS, BackwardTile, BiasGradTile, ForwardTile, registers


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
    sums: SumLayout
    copies: tuple[Copy, ...]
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


def _tokens(plan: Plan, view: View, rows: int, head: Channels, of_keys: bool) -> list[Any]:
    heads, length = (plan.kv_heads, plan.k_len) if of_keys else (plan.heads, plan.q_len)
    sizes = (plan.batches // plan.inner, plan.inner, heads, length, head.dim)
    return [*(_descriptor(view.data, sizes, view.strides[:4], (rows, width)) for width in head.widths), None][:2]


def _operands(plan: Plan, variant: Variant, call: Call, queries: int, keys: int) -> list[Any]:
    qk, v = variant.qk, variant.v
    q = _tokens(plan, call.q, queries, qk, False)
    return q + _tokens(plan, call.k, keys, qk, True) + _tokens(plan, call.v, keys, v, True)


def _bias(plan: Plan, call: Call, keys: int) -> Any:
    if call.bias is None:
        return None
    sizes = (plan.batches // plan.inner, plan.inner, plan.heads, plan.q_len, plan.k_len)
    return _descriptor(call.bias.data, sizes, call.bias.strides[:4], (ROWS, keys))


def _vectors(call: Call, gradient: Gradient, count: int) -> list[Any]:
    return [_descriptor(rows, (rows.shape[0],), (), (count,)) for rows in (call.softmax, gradient.delta)]


def _work(cut: balance.Cut, splits: int) -> Work:
    return Work(cut.items * ALIGNMENT, cut.run * ALIGNMENT, splits * ALIGNMENT)


def forward(plan: Plan, tile: ForwardTile, call: Call, out: Buffer, lse: Buffer | None) -> None:
    arguments = (call, (out, lse), *_operands(plan, plan.variant, call, ROWS, tile.keys), _bias(plan, call, tile.keys))
    rows, programs = tile.groups * ROWS, plan.gpu.processors * tile.occupancy
    steps = 1 + plan.k_len * plan.batches / plan.samples / KEY_TILE
    cut = balance.best_cut(plan, plan.q_len, rows, steps, 1, programs)
    budget = registers(tile.groups, tile.occupancy)
    settings = (_work(cut, 1), plan.variant, _ForwardTiling(*tile[:4], budget.computing, budget.loading))
    plan.script.launch(hopper_forward, (cut.programs,), *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)


def _backward_settings(plan: Plan, tile: BackwardTile, grad_q: Buffer) -> tuple[Variant, _BackwardTiling]:
    variant = plan.variant
    width = max(16, next_power_of_two(max(variant.qk.dim, variant.v.dim)))
    wide = max(variant.qk.width, variant.v.width) > 80
    if wide:
        qk, v = (one_chunk(head.dim, width) for head in (variant.qk, variant.v))
        variant = variant._replace(qk=qk, v=v)
    budget = (240, 0, 24) if wide else (200, 80, 32) if width <= 32 else (208, 72, 24)
    sees_all = not (variant.window or variant.query_mask or variant.packed)
    sole_tile = plan.k_len <= KEY_TILE and sees_all and not (wide or tile.resident)
    # Against short keys, the sums of dq would be most of the memory that a call takes.
    may_borrow = plan.short_keys and grad_q.itemsize == 2 and not (sole_tile or tile.resident)
    sums = plan_sums(variant.qk, wide, may_borrow)
    return variant, _BackwardTiling(*tile, sole_tile, wide, sums, copies_between(variant.qk, sums.chunks), *budget)


def _sum_descriptors(plan: Plan, layout: SumLayout, buffers: tuple[Buffer, ...]) -> list[Any]:
    descriptors = []
    for buffer, width in zip(buffers, layout.chunks.widths, strict=True):
        row = buffer.shape[-1]
        strides = (4 * plan.q_len * plan.heads * row, 4 * row, 4 * plan.heads * row)
        descriptors.append(_descriptor(buffer, (plan.batches, plan.heads, plan.q_len, row), strides, (ROWS, width)))
    return [*descriptors, None][:2]


def backward(
    plan: Plan,
    tile: BackwardTile,
    call: Call,
    gradient: Gradient,
    out: Buffer,
    grads: tuple[Buffer, ...],
    splits: int,
) -> None:
    """Fill `grads`, which are dq, dk and dv."""
    variant, tiling = _backward_settings(plan, tile, grads[0])
    head_stats = plan.script.scratch.take(
        (plan.samples, plan.heads, variant.qk.width + HEAD_STATS_EXTRA.value), torch.float32
    )
    sums = None if tiling.resident or tiling.sole_tile else sum_buffers(plan, tiling.sums, grads[0])
    sum_descriptors = _sum_descriptors(plan, tiling.sums, sums) if sums else [None, None]
    portable.prepare(plan, variant, call, gradient, out, head_stats, sums, tiling.sums if sums else None)

    operands = _operands(plan, variant, call, ROWS, KEY_TILE) + _tokens(plan, gradient.out, ROWS, variant.v, False)
    sources = (*operands, *sum_descriptors, _bias(plan, call, KEY_TILE), *_vectors(call, gradient, ROWS))
    arguments = (call, gradient, Results(grads[0], grads[1], grads[2], head_stats), *sources)
    if tile.resident:
        cut = balance.whole_heads(plan)
    else:
        steps = 1 + plan.q_len * plan.batches / plan.samples / ROWS / splits
        cut = balance.best_cut(plan, plan.k_len, KEY_TILE, steps, splits, plan.gpu.processors)
    settings = (_work(cut, splits), variant, tiling)
    at_launch = registers(2 if tiling.wide else 3).at_launch
    plan.script.launch(hopper_backward, (cut.programs,), *arguments, *settings, num_warps=4, maxnreg=at_launch)
    if sums:
        portable.convert(plan, variant, call, gradient, sums, tiling.sums, grads[0])


def bias_grad(plan: Plan, tile: BiasGradTile, call: Call, gradient: Gradient, grad_bias: Buffer) -> None:
    operands = _operands(plan, plan.variant, call, KEY_TILE, KEY_TILE) + _tokens(
        plan, gradient.out, KEY_TILE, plan.variant.v, False
    )
    arguments = (call, gradient, grad_bias, *operands, *_vectors(call, gradient, KEY_TILE))
    items = plan.batches // plan.inner * plan.heads * ceil_div(plan.q_len, KEY_TILE) * ceil_div(plan.k_len, KEY_TILE)
    splits = 1 if plan.options.deterministic else balance.best_splits(plan, items, plan.inner)
    budget = registers(groups=2)
    settings = (splits * ALIGNMENT, plan.variant, _BiasGradTiling(*tile, budget.computing, budget.loading))
    grid = (items * splits,)
    plan.script.launch(hopper_bias_grad, grid, *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)
