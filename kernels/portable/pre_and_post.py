"""The small kernels around another family's backward.

Before it: compute delta = rowsum(dO * O), and zero dq's fp32 accumulator. After it: scale that and cast it to dq.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Channels, Variant, next_power_of_two, one_chunk, read_size
from ..family import Backward
from ..parts.head_stats import HeadStats, store_head_stats
from ..parts.operands import result_at
from ..parts.rows import row_offset
from ..parts.scales import gradient_scales, scale_of
from ..parts.sequences import SeqInfo, read_sizes, seq_info, visible
from ..plan import Plan
from ..runtime.buffers import Buffer
from .blocks import load_block, store_result
from .query_grad import row_deltas
from .schedule import for_each_tile

_MOST_SPACING = tl.constexpr(4)


class SumLayout(NamedTuple):
    """dq's fp32 accumulator. Each chunk of channels lies at an offset in the rows of a `[batch, q_len, heads, row]`."""

    chunks: Channels
    offsets: tuple[int, ...]
    rows: tuple[int, ...]


class _RowTiling(NamedTuple):
    own: int
    sums: SumLayout | None


@triton.jit
def _sums_at(sums: tl.tensor, seq: SeqInfo, rows: tl.tensor, places: tl.tensor, ROW: tl.constexpr) -> tl.tuple:
    """Pointers and mask."""
    pointers = result_at(sums, seq, rows, ROW, False)[:, None] + places[None, :]
    return pointers, (rows[:, None] < seq.queries.length) & (places[None, :] < ROW)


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


@triton.jit
def _measure_head(call: Call, stats: HeadStats, index: tl.tensor, V: tl.constexpr) -> None:
    sizes = read_sizes(call.sizes)
    store_head_stats(call, stats, seq_info(call, sizes, index // sizes.heads, index % sizes.heads, V), V)


@triton.jit(do_not_specialize=["programs"])
def prepare_backward(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient whose deltas this fills, out, dq's accumulator to zero, and the heads' statistics."""
    for_each_tile(_prepare, programs, 1, call, buffers, False, V, T)
    if buffers[3] is not None:
        # A long head's statistics take long, so they fall to early programs. Tiles between them keep DRAM busy.
        heads = read_size(call.sizes.samples) * read_size(call.sizes.heads)
        spacing = tl.minimum(programs // heads, _MOST_SPACING)
        if (tl.program_id(0) % spacing == 0) & (tl.program_id(0) // spacing < heads):
            _measure_head(call, buffers[3], tl.program_id(0) // spacing, V)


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


@triton.jit
def measure_heads(call: Call, stats: HeadStats, V: tl.constexpr) -> None:
    """In place of `prepare_backward`, for a backward that computes its deltas itself."""
    _measure_head(call, stats, tl.program_id(0), V)


def _over_rows(plan: Plan, variant: Variant, kernel: Any, call: Call, buffers: Any, sums: SumLayout | None) -> None:
    rows = min(128, 8192 // next_power_of_two(max(variant.qk.width, variant.v.width) * 2))
    programs = plan.tile_count(plan.q_len, rows)
    plan.script.launch(kernel, (programs,), call, buffers, programs, variant, _RowTiling(rows, sums))


def prepare(
    job: Backward,
    variant: Variant,
    stats: HeadStats | None = None,
    sums: tuple[Buffer, ...] | None = None,
    layout: SumLayout | None = None,
) -> None:
    """Fill the deltas. If they are given, fill `stats` and zero dq's accumulator `sums`."""
    variant = variant._replace(v=one_chunk(variant.v.dim))  # each chunk of a row is a request of its own to the cache
    buffers = (job.gradient, job.out, sums, stats)
    _over_rows(job.plan, variant, prepare_backward, job.call, buffers, layout)


def convert(job: Backward, variant: Variant, sums: tuple[Buffer, ...], layout: SumLayout) -> None:
    """Scale dq's accumulator `sums`, and cast it to dq."""
    _over_rows(job.plan, variant, convert_query_grad, job.call, (job.gradient, sums, job.grads[0]), layout)
