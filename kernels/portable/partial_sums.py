"""Gradients that several programs make a part of: dk and dv by query split and by head of a group, dbias by sample."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..arguments import ALIGNMENT, Call, Variant, next_power_of_two, read_size
from ..family import Backward
from ..parts.operands import result_at, split_offset
from ..parts.sequences import SeqInfo, with_key_heads
from ..runtime import flat
from ..runtime.buffers import Buffer
from .schedule import for_each_tile, grid_for

_TILE_ELEMENTS = 2048


class _SumTiling(NamedTuple):
    own: int
    width: int


@triton.jit
def _add_up(
    parts: tl.tensor,
    total: tl.tensor,
    splits: tl.tensor,
    seq: SeqInfo,
    start: tl.tensor,
    DIM: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    keys, channel = start + tl.arange(0, T.own)[:, None], tl.arange(0, T.width)[None, :]
    inside = (keys < seq.keys.length) & (channel < DIM)
    first_part = result_at(parts, seq, keys, DIM, True) + channel
    sums = tl.zeros([T.own, T.width], tl.float32)
    for part in range(splits * seq.sizes.group):
        split, member = tl.cast(part // seq.sizes.group, tl.int32), part % seq.sizes.group
        sums += tl.load(first_part + (split_offset(seq, split, V) + member) * DIM, mask=inside, other=0.0)
    pointers = result_at(total, with_key_heads(seq), keys, DIM, True) + channel
    tl.store(pointers, sums.to(total.dtype.element_ty), mask=inside)


@triton.jit
def _sum_tile(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    if seq.head % seq.sizes.group == 0:  # a group's first head sums for all
        _add_up(buffers[0], buffers[2], read_size(buffers[4]), seq, start, V.qk.dim, V, T)
        _add_up(buffers[1], buffers[3], read_size(buffers[4]), seq, start, V.v.dim, V, T)


@triton.jit(do_not_specialize=["programs"])
def sum_key_grads(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the parts of dk and dv, dk and dv, and the number of splits."""
    for_each_tile(_sum_tile, programs, 1, call, buffers, True, V, T)


@contextlib.contextmanager
def key_grad_parts(
    job: Backward, variant: Variant, splits: int = 1, whole_groups: bool = False
) -> Iterator[tuple[Buffer, ...]]:
    """Where the launches inside write dk and dv: the results themselves, if there is nothing to sum.

    Else fp32 `[splits, *batch, k_len, heads, dim]`, which a last launch adds up for the heads of `variant`.
    `whole_groups` says that the kernel sums over a group's heads itself, and has no splits.
    """
    plan, totals = job.plan, job.grads[1:]
    if splits == 1 and (whole_groups or plan.heads == plan.kv_heads):
        yield totals
        return
    shape = (splits, plan.batches, plan.k_len, plan.heads)
    parts = tuple(plan.script.scratch.take((*shape, x.shape[-1]), torch.float32) for x in totals)
    yield parts
    width = next_power_of_two(max(plan.qk_dim, plan.v_dim))
    tiling = _SumTiling(_TILE_ELEMENTS // width, width)
    programs, buffers = plan.tile_count(plan.k_len, tiling.own), (*parts, *totals, splits * ALIGNMENT)
    arguments = (job.call.without_scores(), buffers, programs, variant.without_scores(), tiling)
    plan.script.launch(sum_key_grads, grid_for(programs, variant, plan.gpu), *arguments)


@contextlib.contextmanager
def bias_grad_sums(job: Backward, has_parts: bool) -> Iterator[Buffer]:
    """Where the launches inside leave dbias. They add to a buffer in fp32, which is zeroed, and write any other."""
    script, total = job.plan.script, job.grad_bias
    assert total is not None
    if total.dtype == torch.float32 or not has_parts:
        yield total
        return
    sums = script.scratch.take(total.shape, torch.float32)
    flat.zero(script, sums)
    yield sums
    flat.copy(script, total, sums)
