"""What the Hopper backward kernels know of a head before they start on it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..arguments import Call
from .centre import key_centre
from .rows import row_offset
from .sequences import SeqInfo

HAS_ROW_MAXES = tl.constexpr(1)  # some row stored its maximum apart from its log-weight; see `store_softmax`
HAS_CENTRE = tl.constexpr(2)  # the keys' centre is not 0 in every channel
_SCAN = tl.constexpr(1024)


class HeadStats(NamedTuple):
    # [samples, heads, qk width], in k's dtype: see `centre.py`. Not written for cast keys, which were centred.
    centres: Any
    flags: Any  # int32 [samples, heads]


@triton.jit
def centre_at(stats: HeadStats, seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    return stats.centres + (seq.sample.to(tl.int64) * seq.sizes.heads + seq.head) * V.qk.width


@triton.jit
def flags_at(flags: tl.tensor, seq: SeqInfo) -> tl.tensor:
    return flags + seq.sample * seq.sizes.heads + seq.head


@triton.jit
def store_head_stats(call: Call, stats: HeadStats, seq: SeqInfo, V: tl.constexpr) -> None:
    row_flags = tl.zeros([_SCAN], tl.int32)
    for first in range(0, seq.queries.length, _SCAN):
        rows = first + tl.arange(0, _SCAN)
        row_max = tl.load(call.softmax + row_offset(seq, 2, V) + rows, mask=rows < seq.queries.length, other=0.0)
        row_flags |= tl.where(row_max != 0, HAS_ROW_MAXES, 0)
    flags = tl.max(row_flags, 0)
    if not V.scaled:
        for index in tl.static_range(len(V.qk.widths)):
            channel = V.qk.starts[index] + tl.arange(0, V.qk.widths[index])
            centre = key_centre(call, seq, channel, V).to(stats.centres.dtype.element_ty)
            tl.store(centre_at(stats, seq, V) + channel, centre)
            flags |= tl.max(tl.where(centre != 0, HAS_CENTRE, 0), 0)
    tl.store(flags_at(stats.flags, seq), flags)
