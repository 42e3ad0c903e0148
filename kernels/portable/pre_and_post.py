"""The small kernels around a one-pass backward.

Before it: compute delta = rowsum(dO * O), and zero dq's fp32 accumulator. After it: scale that and cast it to dq.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Channels
from ..parts.centre import key_centre
from ..parts.operands import result_at
from ..parts.rows import row_offset
from ..parts.scales import gradient_scales, scale_of
from ..parts.sequences import SeqInfo, visible
from .blocks import chunk_channels, load_block, store_result
from .query_grad import row_deltas
from .schedule import for_each_tile

HEAD_STATS_EXTRA = tl.constexpr(4)


class SumLayout(NamedTuple):
    """dq's fp32 accumulator. Each chunk of channels lies at an offset in the rows of a `[batch, q_len, heads, row]`."""

    chunks: Channels
    offsets: tuple[int, ...]
    rows: tuple[int, ...]


@triton.jit
def head_stats_at(head_stats: tl.tensor, seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    """Per-head scratch: the mean key (unless k was cast), then a flag that some row stored its maximum separately."""
    return head_stats + (seq.sample.to(tl.int64) * seq.sizes.heads + seq.head) * (V.qk.width + HEAD_STATS_EXTRA)


@triton.jit
def _sums_at(sums: tl.tensor, seq: SeqInfo, rows: tl.tensor, places: tl.tensor, ROW: tl.constexpr) -> tl.tuple:
    """Pointers and mask."""
    pointers = result_at(sums, seq, rows, ROW, False)[:, None] + places[None, :]
    return pointers, (rows[:, None] < seq.queries.length) & (places[None, :] < ROW)


@triton.jit
def _store_head_stats(call: Call, head_stats: tl.tensor, seq: SeqInfo, V: tl.constexpr) -> None:
    stats = head_stats_at(head_stats, seq, V)
    row_maxes = tl.zeros([1024], tl.int32)
    for first in range(0, seq.queries.length, 1024):
        rows = first + tl.arange(0, 1024)
        row_max = tl.load(call.softmax + row_offset(seq, 2, V) + rows, mask=rows < seq.queries.length, other=0.0)
        row_maxes |= (row_max != 0).to(tl.int32)
    tl.store(stats + V.qk.width, tl.max(row_maxes, 0).to(tl.float32))
    if not V.scaled:
        for index in tl.static_range(len(V.qk.widths)):
            channel = chunk_channels(0, index, V.qk)
            tl.store(stats + channel, key_centre(call, seq, channel, V))


@triton.jit
def _prepare(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    seen = visible(call.queries, seq.queries, rows, V.query_mask)
    grad_out = load_block(buffers[0].out, seq, start, seen, 0, V.v, False, V)
    scales = gradient_scales(call, buffers[0], seq, V)
    delta = row_deltas(call, buffers[0], grad_out, buffers[1], seq, rows, seen, scales, V)[0]
    tl.store(buffers[0].delta + row_offset(seq, 1, V) + rows, delta, mask=rows < seq.queries.length)
    if T.sums is not None:
        for index in tl.static_range(len(T.sums.rows)):
            if T.sums.offsets[index] == 0:  # whole rows, since memory is read to fill a sector that is written in part
                places = tl.arange(0, triton.next_power_of_2(T.sums.rows[index]))
                pointers, inside = _sums_at(buffers[2][index], seq, rows, places, T.sums.rows[index])
                tl.store(pointers, 0.0, mask=inside)
    if T.head_stats:
        if start == 0:
            _store_head_stats(call, buffers[3], seq, V)


@triton.jit(do_not_specialize=["programs"])
def prepare_backward(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient whose deltas this fills, out, dq's accumulator to zero, and the heads' statistics."""
    for_each_tile(_prepare, programs, 1, call, buffers, False, V, T)


@triton.jit
def _convert(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    seen = visible(call.queries, seq.queries, rows, V.query_mask)
    key_scale = scale_of(call.k, seq, True, V) * call.softmax_scale
    logit_scale = gradient_scales(call, buffers[0], seq, V).logits
    chunks = ()
    for index in tl.static_range(len(T.sums.rows)):
        places = T.sums.offsets[index] + tl.arange(0, T.sums.chunks.widths[index])
        pointers, inside = _sums_at(buffers[1][index], seq, rows, places, T.sums.rows[index])
        chunks += (tl.load(pointers, mask=inside & seen[:, None], other=0.0) * key_scale * logit_scale,)
    tl.debug_barrier()  # dq may take the place of sums that another thread reads
    store_result(buffers[2], seq, rows, chunks, 0, T.sums.chunks, False)


@triton.jit(do_not_specialize=["programs"])
def convert_query_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, dq's accumulator, and dq."""
    for_each_tile(_convert, programs, 1, call, buffers, False, V, T)
