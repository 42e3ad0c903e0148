"""Launches of the kernels in which a program owns keys. Each returns the names of the optional buffers it fills."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...arguments import Variant, View, next_power_of_two, one_chunk, view_of
from ...family import Backward
from ...parts.head_stats import HeadStats
from ...plan import Plan
from ...portable.partial_sums import bias_grad_sums, key_grad_parts
from ...portable.pre_and_post import SumLayout, convert, prepare
from ...runtime.buffers import Buffer, contiguous_strides
from ...runtime.flat import new_counters, zero
from .. import balance, descriptors
from ..miscompile import check_key_registers
from ..schedule import new_work
from ..sums import Copy, copies_between, plan_sums, sum_buffers
from ..tiles import KEY_TILE, ROWS, KeyTile, registers
from .kernel import hopper_backward, hopper_key_grad
from .upkeep import CASTERS, Upkeep, cast_leftovers

_LEFTOVER_SPLITS = 8  # programs for what one caster has left


class _KeyTiling(NamedTuple):
    stages: int  # the first seven are a `KeyTile`
    key_stages: int
    keys_in_registers: int
    early_values: int
    lag: int
    resident: int
    score_stages: int
    members: int  # the query heads over which a program sums dk and dv: one, or a whole group
    paired: bool  # a program takes a long tile and then a short one
    key_blocks: int = KEY_TILE // ROWS  # in a tile
    groups: int = 2
    registers: int = 240
    loader_registers: int = 24
    # The rest is for the one-pass kernel.
    one_pass: bool = False
    shares_dq: bool = False  # the two key warpgroups make dq, and there is no third
    frees_keys_early: bool = False  # the next tile of keys starts to load during the last step
    sends_results: bool = False  # dk and dv leave by TMA
    sole_tile: bool = False  # one tile holds all keys, so dq needs no sum
    bias_grad: bool = False  # it makes dbias too
    upkeep: bool = False  # spare warps zero and cast dq's accumulator
    dq_registers: int = 0
    sums: SumLayout | None = None
    copies: tuple[Copy, ...] = ()


def new_stats(job: Backward, variant: Variant) -> HeadStats:
    scratch, heads = job.plan.script.scratch, (job.plan.samples, job.plan.heads)
    return HeadStats(scratch.take((*heads, variant.qk.width), job.call.k.data.dtype), scratch.take(heads, torch.int32))


def _owns_bias(job: Backward) -> bool:
    """Whether each sample and head has a dbias to itself."""
    return job.grad_bias is not None and job.grad_bias.shape[:-2] == (*job.plan.batch_shape, job.plan.heads)


def _makes_bias_grad(job: Backward) -> bool:
    """Its rows must be aligned. Under "auto" the heads that rise would have added to it already."""
    plan = job.plan
    if job.grad_bias is None or plan.variant.auto or plan.k_len % 8:
        return False
    if plan.inputs.q.dtype == torch.float16 and not plan.variant.scaled:
        # A small dS underflows in fp16, where a sum over the samples, or a wider dbias, would have kept it.
        return _owns_bias(job) and job.grad_bias.dtype == torch.float16
    return _owns_bias(job) or not plan.options.deterministic


@contextlib.contextmanager
def _bias_grad_view(job: Backward) -> Iterator[View]:
    with bias_grad_sums(job, has_parts=not _owns_bias(job)) as target:
        if target.dtype != torch.float32:  # for the tiles that are never visited
            zero(job.plan.script, target)
        yield view_of(dataclasses.replace(target, strides=contiguous_strides(target.shape)), tokens=False)


def _launch(
    kernel: Any, job: Backward, variant: Variant, tiling: _KeyTiling, cut: balance.Cut, stats: HeadStats, *more: Any
) -> set[str]:
    plan = job.plan
    sources = descriptors.backward_operands(job, variant, ROWS, ROWS)
    sources += [descriptors.bias(plan, job.call, ROWS), *descriptors.vectors(job, ROWS)]
    at_launch = registers(groups=3 if tiling.dq_registers else 2).at_launch
    with (
        key_grad_parts(job, variant, cut.splits, cut.members > 1) as key_grads,
        _bias_grad_view(job) if tiling.bias_grad else contextlib.nullcontext() as grad_bias,
    ):
        gradient = job.gradient if key_grads == job.grads[1:] else job.gradient._replace(key_norms=None)
        results = (*key_grads, grad_bias) if grad_bias else key_grads
        arguments = (job.call, gradient, results, *sources, *more, new_work(plan, cut, stats), variant, tiling)
        loaded = plan.script.launch(kernel, (cut.programs,), *arguments, num_warps=4, maxnreg=at_launch)
    if loaded and tiling.keys_in_registers:
        check_key_registers(loaded.compiled)
    return {name for name, buffer in (("grad_bias", grad_bias), ("key_norms", gradient.key_norms)) if buffer}


def _is_paired(variant: Variant, tile: KeyTile, cut: balance.Cut) -> bool:
    return variant.window and cut.run == 2 and not tile.resident


def second_pass(job: Backward, tile: KeyTile, stats: HeadStats) -> set[str]:
    variant = job.plan.variant
    key_blocks = 1 if variant.qk.width + variant.v.width > 256 else KEY_TILE // ROWS  # see `wide_head.py`
    cut = balance.cut_keys(job.plan, key_blocks * ROWS, may_join_heads=True)
    tiling = _KeyTiling(*tile, cut.members, _is_paired(variant, tile, cut), key_blocks)
    return _launch(hopper_key_grad, job, variant, tiling, cut, stats)


def _suits_upkeep(plan: Plan, cut: balance.Cut) -> bool:
    """It takes an accumulator that is shaped like dq, all of whose rows count, and heads that finish early."""
    plain_rows = plan.qk_dim % 8 == 0 and not (plan.short_keys or plan.variant.packed or plan.variant.query_mask)
    return plain_rows and cut.items >= 2 * cut.programs


def _suits_tma(job: Backward, cut: balance.Cut) -> bool:
    """Whether the kernel makes the whole of dk and dv, in half precision and in rows that TMA can address."""
    plan = job.plan
    is_whole = cut.splits == 1 and cut.members * plan.kv_heads == plan.heads
    is_aligned = plan.qk_dim % 8 == plan.v_dim % 8 == 0
    return is_whole and is_aligned and not (plan.variant.scaled or plan.variant.packed)


def _plan_one_pass(job: Backward, tile: KeyTile) -> tuple[Variant, _KeyTiling, balance.Cut]:
    plan, variant = job.plan, job.plan.variant
    widest = max(variant.qk.width, variant.v.width)
    shares_dq = widest > 80
    sees_all = not (variant.window or variant.sparse or variant.query_mask or variant.packed)
    sole_tile = plan.k_len <= KEY_TILE and sees_all and not (shares_dq or tile.resident)
    sums_on_chip = bool(sole_tile or tile.resident)
    # Against short keys, dq's accumulator would be most of the memory that a call takes.
    may_borrow = plan.short_keys and job.grads[0].itemsize == 2 and not sums_on_chip
    # A head of 64 + 32 channels gives each warpgroup a chunk of dq as it is. Any other is padded to two of 64.
    in_halves = shares_dq and (variant.qk.width != 96 or may_borrow)
    if in_halves:
        width = next_power_of_two(max(variant.qk.dim, variant.v.dim))
        variant = variant._replace(qk=one_chunk(variant.qk.dim, width), v=one_chunk(variant.v.dim, width))
    layout = plan_sums(variant.qk, in_halves, may_borrow)

    cut = balance.whole_heads(plan) if tile.resident else balance.cut_keys(plan, KEY_TILE, may_join_heads=not sole_tile)
    tiling = _KeyTiling(
        *tile,
        cut.members,
        _is_paired(variant, tile, cut),
        one_pass=True,
        shares_dq=shares_dq,
        frees_keys_early=shares_dq and tile.key_stages == 1 and not tile.keys_in_registers,
        sends_results=in_halves and _suits_tma(job, cut),
        sole_tile=sole_tile,
        bias_grad=not shares_dq and _makes_bias_grad(job),
        upkeep=not sums_on_chip and _suits_upkeep(plan, cut),
        sums=layout,
        copies=copies_between(variant.qk, layout.chunks),
    )
    if widest <= 32:
        tiling = tiling._replace(registers=200, dq_registers=80, loader_registers=32)
    elif not shares_dq:
        tiling = tiling._replace(registers=208, dq_registers=72)
    return variant, tiling, cut


def _new_upkeep(plan: Plan, cut: balance.Cut, sums: Buffer, grad_q: Buffer) -> Upkeep:
    claims, counters, ended = new_counters(plan.script, 1, plan.samples * plan.heads, cut.programs)
    stops = plan.script.scratch.take((cut.programs * CASTERS.value,), torch.int32)
    return Upkeep(sums, grad_q, claims, counters, ended, stops)


def one_pass(job: Backward, tile: KeyTile) -> set[str]:
    variant, tiling, cut = _plan_one_pass(job, tile)
    plan, grad_q, layout, stats = job.plan, job.grads[0], tiling.sums, new_stats(job, variant)
    assert layout is not None
    sums = () if tiling.sole_tile or tiling.resident else sum_buffers(plan, layout, grad_q)
    upkeep = _new_upkeep(plan, cut, sums[0], grad_q) if tiling.upkeep else None
    has_own_passes = bool(sums) and upkeep is None

    prepare(job, variant, stats, *((sums, layout) if has_own_passes else ()))
    key_targets = descriptors.key_grads(job, variant.qk.width) if tiling.sends_results else [None, None]
    sum_targets = descriptors.sums(plan, layout, sums) if sums else [None, None]
    more = (*key_targets, stats, grad_q, *sum_targets, upkeep)
    filled = _launch(hopper_backward, job, variant, tiling, cut, stats, *more)
    if has_own_passes:
        convert(job, variant, sums, layout)
    elif upkeep is not None:
        grid = (upkeep.stops.shape[0], _LEFTOVER_SPLITS)
        plan.script.launch(cast_leftovers, grid, job.call, job.gradient, upkeep, variant, num_warps=4)
    # A tile's dk and dv are written by the only program that reads it, or by a later launch that sums their parts.
    # But a kernel for dbias would read k and v after that.
    if job.owns_keys and not variant.scaled and (job.grad_bias is None or tiling.bias_grad):
        plan.script.reuse(job.call.k.data, job.grads[1])
        plan.script.reuse(job.call.v.data, job.grads[2])
    return filled
