"""Where the backward kernel sums dq in global memory, and in which chunks of channels."""

import itertools
import math
from typing import NamedTuple

import torch

from ..arguments import Channels, ceil_div, next_power_of_two
from ..plan import Plan
from ..portable.pre_and_post import SumLayout
from ..runtime.buffers import Buffer

_LEAST_CHUNK = 16


class Copy(NamedTuple):
    """Some channels of k, and their place among the chunks in which dq is made."""

    source: int
    source_offset: int
    target: int
    target_offset: int
    width: int


def plan_sums(head: Channels, in_halves: bool, may_borrow: bool) -> SumLayout:
    """A half-precision dq has room for the fp32 sums of half its channels."""
    whole_row = ceil_div(head.dim, 8) * 8
    first = head.width // 2 if in_halves else next_power_of_two(head.dim // 2 + 1) // 2
    borrows = may_borrow and whole_row == head.dim and _LEAST_CHUNK <= first <= head.dim // 2
    if in_halves or borrows:
        second = first if in_halves else next_power_of_two(head.dim - first)
        head = Channels(head.dim, (0, first), (first, second), first + second)
    if borrows:
        return SumLayout(head, (0, 0), (head.dim // 2, head.dim - first))
    return SumLayout(head, head.starts, (whole_row,) * len(head.widths))


def sum_buffers(plan: Plan, layout: SumLayout, grad_q: Buffer) -> tuple[Buffer, ...]:
    """One for each chunk. The memory of dq serves where its rows are as long."""
    buffers: dict[int, Buffer] = {}
    for index, (offset, row) in enumerate(zip(layout.offsets, layout.rows, strict=True)):
        shape = (plan.batches, plan.q_len, plan.heads, row)
        if offset:  # further along the rows of the first chunk
            buffers[index] = buffers[0]
        elif index == 0 and 4 * row == grad_q.itemsize * plan.qk_dim:
            buffers[index] = Buffer(grad_q.base, shape, torch.float32)
        else:
            buffers[index] = plan.script.scratch.take(shape, torch.float32)
    return tuple(buffers.values())


def copies_between(source: Channels, target: Channels) -> tuple[Copy, ...]:
    """Shared memory is sliced only at multiples of the slice's width."""
    copies = []
    for one, other in itertools.product(range(len(source.widths)), range(len(target.widths))):
        start, other_start = source.starts[one], target.starts[other]
        first, stop = max(start, other_start), min(start + source.widths[one], other_start + target.widths[other])
        if first < stop:
            width = math.gcd(first - start, first - other_start, stop - first, source.widths[one])
            copies += [Copy(one, at - start, other, at - other_start, width) for at in range(first, stop, width)]
    return tuple(copies)
