"""The passes over the queries before and after a backward that has no kernel for dq alone."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Channels
from ..parts.centre import key_centre
from ..parts.operands import result_at
from ..parts.rows import row_offset
from ..parts.scales import gradient_units, unit_of
from ..parts.sequences import Site, visible
from .blocks import chunk_channels, load_block, store_result
from .query_grad import row_deltas
from .schedule import for_each_tile

NOTE_EXTRA = tl.constexpr(4)


class SumLayout(NamedTuple):
    """The fp32 sums of dq. Each chunk lies at an offset in the rows of a `[batch, q_len, heads, row]`."""

    chunks: Channels
    offsets: tuple[int, ...]
    rows: tuple[int, ...]


@triton.jit
def note_at(notes: tl.tensor, site: Site, V: tl.constexpr) -> tl.tensor:
    """A head's note is its keys' centre, unless they were cast, and then whether any of its rows has a peak."""
    return notes + (site.sample.to(tl.int64) * site.sizes.heads + site.head) * (V.qk.width + NOTE_EXTRA)


@triton.jit
def _sums_at(sums: tl.tensor, site: Site, rows: tl.tensor, places: tl.tensor, ROW: tl.constexpr) -> tl.tuple:
    """Pointers and mask."""
    pointers = result_at(sums, site, rows, ROW, False)[:, None] + places[None, :]
    return pointers, (rows[:, None] < site.queries.length) & (places[None, :] < ROW)


@triton.jit
def _note_head(call: Call, notes: tl.tensor, site: Site, V: tl.constexpr) -> None:
    note = note_at(notes, site, V)
    peaks = tl.zeros([1024], tl.int32)
    for first in range(0, site.queries.length, 1024):
        rows = first + tl.arange(0, 1024)
        peak = tl.load(call.softmax + row_offset(site, 2, V) + rows, mask=rows < site.queries.length, other=0.0)
        peaks |= (peak != 0).to(tl.int32)
    tl.store(note + V.qk.width, tl.max(peaks, 0).to(tl.float32))
    if not V.scaled:
        for index in tl.static_range(len(V.qk.widths)):
            channel = chunk_channels(0, index, V.qk)
            tl.store(note + channel, key_centre(call, site, channel, V))


@triton.jit
def _prepare(
    call: Call, buffers: tl.tuple, site: Site, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    seen = visible(call.queries, site.queries, rows, V.query_mask)
    grad_out = load_block(buffers[0].out, site, start, seen, 0, V.v, False, V)
    units = gradient_units(call, buffers[0], site, V)
    delta = row_deltas(call, buffers[0], grad_out, buffers[1], site, rows, seen, units, V)[0]
    tl.store(buffers[0].delta + row_offset(site, 1, V) + rows, delta, mask=rows < site.queries.length)
    if T.sums is not None:
        for index in tl.static_range(len(T.sums.rows)):
            if T.sums.offsets[index] == 0:  # whole rows, since memory is read to fill a sector that is written in part
                places = tl.arange(0, triton.next_power_of_2(T.sums.rows[index]))
                pointers, inside = _sums_at(buffers[2][index], site, rows, places, T.sums.rows[index])
                tl.store(pointers, 0.0, mask=inside)
    if T.notes:
        if start == 0:
            _note_head(call, buffers[3], site, V)


@triton.jit(do_not_specialize=["programs"])
def prepare_backward(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient whose deltas this fills, out, the sums of dq to clear, and the heads' notes."""
    for_each_tile(_prepare, programs, 1, call, buffers, False, V, T)


@triton.jit
def _convert(
    call: Call, buffers: tl.tuple, site: Site, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    seen = visible(call.queries, site.queries, rows, V.query_mask)
    key_unit = unit_of(call.k, site, True, V) * call.scale
    logit_unit = gradient_units(call, buffers[0], site, V).logits
    chunks = ()
    for index in tl.static_range(len(T.sums.rows)):
        places = T.sums.offsets[index] + tl.arange(0, T.sums.chunks.widths[index])
        pointers, inside = _sums_at(buffers[1][index], site, rows, places, T.sums.rows[index])
        chunks += (tl.load(pointers, mask=inside & seen[:, None], other=0.0) * key_unit * logit_unit,)
    tl.debug_barrier()  # dq may take the place of sums that another thread reads
    store_result(buffers[2], site, rows, chunks, 0, T.sums.chunks, False)


@triton.jit(do_not_specialize=["programs"])
def convert_query_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, the sums of dq, and dq."""
    for_each_tile(_convert, programs, 1, call, buffers, False, V, T)
