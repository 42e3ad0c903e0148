"""Launches of the Hopper kernels. A tiling is what a kernel is compiled for beside its variant, and reads as `T`."""

from typing import Any, NamedTuple

import torch

from ..arguments import ALIGNMENT, Variant, ceil_div, next_power_of_two, one_chunk
from ..family import Backward, Forward
from ..parts.head_stats import HeadStats
from ..plan import Plan
from ..portable.partial_sums import key_grad_parts
from ..portable.pre_and_post import SumLayout, convert, measure_heads, prepare
from . import balance, descriptors
from .backward.kernel import hopper_backward, hopper_key_grad
from .bias_grad import hopper_bias_grad
from .forward import hopper_forward
from .miscompile import check_key_registers
from .query_grad import hopper_query_grad
from .schedule import Work, zero_counter
from .sums import Copy, copies_between, plan_sums, sum_buffers
from .tiles import KEY_TILE, ROWS, BiasGradTile, KeyTile, QueryTile, TwoPassTiles, registers


class _QueryTiling(NamedTuple):
    groups: int
    keys: int
    stages: int
    q_stages: int
    registers: int
    loader_registers: int


class _KeyTiling(NamedTuple):
    stages: int  # the first six are a `KeyTile`
    key_stages: int
    keys_in_registers: int
    early_values: int
    lag: int
    resident: int
    whole_group: bool  # a program sums dk and dv over all query heads of its keys
    key_blocks: int = KEY_TILE // ROWS  # in a tile
    groups: int = 2
    registers: int = 240
    loader_registers: int = 24
    # The rest is for the one-pass kernel.
    one_pass: bool = False
    shares_dq: bool = False  # the two key warpgroups make dq, and there is no third
    sole_tile: bool = False  # one tile holds all keys, so dq needs no sum
    dq_registers: int = 0
    sums: SumLayout | None = None
    copies: tuple[Copy, ...] = ()


class _BiasGradTiling(NamedTuple):
    stages: int
    registers: int
    loader_registers: int


def _work(plan: Plan, cut: balance.Cut, stats: HeadStats | None) -> Work:
    counter = None
    if cut.dynamic:
        counter = plan.script.scratch.take((1,), torch.int32)
        plan.script.launch(zero_counter, (1,), counter, num_warps=1)
    return Work(cut.items * ALIGNMENT, cut.run * ALIGNMENT, cut.splits * ALIGNMENT, counter, stats and stats.flags)


def _over_queries(kernel: Any, plan: Plan, tile: QueryTile, stats: HeadStats | None, *arguments: Any) -> None:
    cut, budget = balance.cut_queries(plan, tile), registers(tile.groups, tile.occupancy)
    tiling = _QueryTiling(tile.groups, tile.keys, tile.stages, tile.q_stages, budget.computing, budget.loading)
    settings = (_work(plan, cut, stats), plan.variant, tiling)
    plan.script.launch(kernel, (cut.programs,), *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)


def _over_keys(
    kernel: Any, job: Backward, variant: Variant, tiling: _KeyTiling, cut: balance.Cut, stats: HeadStats, *for_dq: Any
) -> None:
    plan = job.plan
    sources = descriptors.backward_operands(job, variant, ROWS, ROWS)
    sources += [descriptors.bias(plan, job.call, ROWS), *descriptors.vectors(job, ROWS)]
    at_launch = registers(groups=3 if tiling.dq_registers else 2).at_launch
    with key_grad_parts(job, variant, cut.splits, tiling.whole_group) as results:
        arguments = (job.call, job.gradient, results, *sources, *for_dq, _work(plan, cut, stats), variant, tiling)
        loaded = plan.script.launch(kernel, (cut.programs,), *arguments, num_warps=4, maxnreg=at_launch)
    if loaded and tiling.keys_in_registers:
        check_key_registers(loaded.compiled)


def forward(job: Forward, tile: QueryTile) -> None:
    plan, call = job.plan, job.call
    sources = (
        *descriptors.operands(plan, plan.variant, call, ROWS, tile.keys),
        descriptors.bias(plan, call, tile.keys),
    )
    _over_queries(hopper_forward, plan, tile, None, call, (job.out, job.lse), *sources)


def _new_stats(job: Backward, variant: Variant) -> HeadStats:
    scratch, heads = job.plan.script.scratch, (job.plan.samples, job.plan.heads)
    return HeadStats(scratch.take((*heads, variant.qk.width), job.call.k.data.dtype), scratch.take(heads, torch.int32))


def _two_passes(job: Backward, tiles: TwoPassTiles) -> None:
    plan, variant, stats = job.plan, job.plan.variant, _new_stats(job, job.plan.variant)
    plan.script.launch(measure_heads, (plan.samples * plan.heads,), job.call, stats, variant)

    sources = descriptors.backward_operands(job, variant, ROWS, tiles.queries.keys)
    sources.append(descriptors.bias(plan, job.call, tiles.queries.keys))
    arguments = (job.call, job.gradient, job.out, stats, job.grads[0], *sources)
    _over_queries(hopper_query_grad, plan, tiles.queries, stats, *arguments)

    key_blocks = 1 if variant.qk.width + variant.v.width > 256 else KEY_TILE // ROWS  # see `backward/wide_head.py`
    cut = balance.cut_keys(plan, key_blocks * ROWS, may_join_heads=True)
    _over_keys(hopper_key_grad, job, variant, _KeyTiling(*tiles.keys, cut.whole_group, key_blocks), cut, stats)


def _one_pass(job: Backward, tile: KeyTile) -> None:
    plan, variant, grad_q = job.plan, job.plan.variant, job.grads[0]
    shares_dq = max(variant.qk.width, variant.v.width) > 80
    sees_all = not (variant.window or variant.sparse or variant.query_mask or variant.packed)
    sole_tile = plan.k_len <= KEY_TILE and sees_all and not (shares_dq or tile.resident)
    sums_on_chip = bool(sole_tile or tile.resident)
    # Against short keys, dq's accumulator would be most of the memory that a call takes.
    may_borrow = plan.short_keys and grad_q.itemsize == 2 and not sums_on_chip
    # A head of 64 + 32 channels gives each warpgroup a chunk of dq as it is. Any other is padded to two of 64.
    in_halves = shares_dq and (variant.qk.width != 96 or may_borrow)
    if in_halves:
        width = next_power_of_two(max(variant.qk.dim, variant.v.dim))
        variant = variant._replace(qk=one_chunk(variant.qk.dim, width), v=one_chunk(variant.v.dim, width))
    layout = plan_sums(variant.qk, in_halves, may_borrow)

    cut = balance.whole_heads(plan) if tile.resident else balance.cut_keys(plan, KEY_TILE, may_join_heads=not sole_tile)
    tiling = _KeyTiling(*tile, cut.whole_group, one_pass=True, shares_dq=shares_dq, sole_tile=sole_tile)
    tiling = tiling._replace(sums=layout, copies=copies_between(variant.qk, layout.chunks))
    if max(variant.qk.width, variant.v.width) <= 32:
        tiling = tiling._replace(registers=200, dq_registers=80, loader_registers=32)
    elif not shares_dq:
        tiling = tiling._replace(registers=208, dq_registers=72)

    stats = _new_stats(job, variant)
    if sums_on_chip:
        prepare(job, variant, stats)
        _over_keys(hopper_backward, job, variant, tiling, cut, stats, stats, grad_q, None, None)
        return
    sums = sum_buffers(plan, layout, grad_q)
    prepare(job, variant, stats, sums, layout)
    _over_keys(hopper_backward, job, variant, tiling, cut, stats, stats, grad_q, *descriptors.sums(plan, layout, sums))
    convert(job, variant, sums, layout)


def backward(job: Backward, tile: KeyTile | TwoPassTiles) -> None:
    if isinstance(tile, TwoPassTiles):
        _two_passes(job, tile)
    else:
        _one_pass(job, tile)


def bias_grad(job: Backward, tile: BiasGradTile) -> None:
    plan = job.plan
    sources = descriptors.backward_operands(job, plan.variant, KEY_TILE, KEY_TILE) + descriptors.vectors(job, KEY_TILE)
    items = plan.batches // plan.inner * plan.heads * ceil_div(plan.q_len, KEY_TILE) * ceil_div(plan.k_len, KEY_TILE)
    splits = 1 if plan.options.deterministic else balance.best_splits(plan, items, plan.inner)
    budget = registers(groups=2)
    settings = (splits * ALIGNMENT, plan.variant, _BiasGradTiling(*tile, budget.computing, budget.loading))
    arguments = (job.call, job.gradient, job.grad_bias, *sources, *settings)
    plan.script.launch(hopper_bias_grad, (items * splits,), *arguments, num_warps=4, maxnreg=budget.at_launch)
