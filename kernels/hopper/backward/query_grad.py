"""From dS to dq.

dq is summed in shared memory where all of a sample's queries fit there, which is exact to the bit and needs no buffer.
Where one tile holds all keys there is nothing to sum. Otherwise TMA adds each step's dq to a sum in global memory.
"""

from ...arguments import Call
from ...parts.scales import Gradient, gradient_scales, scale_of
from ...parts.sequences import SeqInfo, visible_in_tile, visit_start
from ...portable.pre_and_post import head_stats_at
from ..blocks import store_result, zero_accumulator, zeros
from ..dialect import barrier, fence_async_shared, gl, gluon, tma_add, tma_store_wait, warpgroup_mma
from ..layouts import copy_layout
from ..ring import receive, release
from ..schedule import Work, round_count, take_item
from .shared import KEYS, ROWS, Buffers, Results, opaque_zero, plan_tile


@gluon.jit
def _centre_channels(
    call: Call, results: Results, buffers: Buffers, seq: SeqInfo, start: gl.tensor, COPY: gl.constexpr, V: gl.constexpr
) -> None:
    width: gl.constexpr = COPY.width
    source = buffers.k[COPY.source].index(0).slice(COPY.source_offset, width, dim=1)
    target = buffers.centred_k[COPY.target].index(0).slice(COPY.target_offset, width, dim=1)
    rows: gl.constexpr = 2048 // width  # at a time, to spare registers
    layout: gl.constexpr = copy_layout(width)
    if not V.scaled:
        centres = head_stats_at(results.head_stats, seq, V) + V.qk.starts[COPY.source] + COPY.source_offset
        centre = gl.load(centres + gl.arange(0, width, gl.SliceLayout(0, layout)))
    for first in gl.static_range(0, KEYS, rows):
        keys = source.slice(first, rows).load(layout)
        if not V.scaled:
            keys = (keys.to(gl.float32) - centre[None, :]).to(keys.dtype)
        steps = gl.arange(0, rows, gl.SliceLayout(1, layout))
        seen = visible_in_tile(call.keys, seq.keys, start + first, steps, V.key_mask)
        target.slice(first, rows).store(gl.where(seen[:, None], keys, gl.zeros_like(keys)))


@gluon.jit
def centre_keys(
    call: Call,
    results: Results,
    buffers: Buffers,
    seq: SeqInfo,
    start: gl.tensor,
    SHARE: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Copy k without its hidden keys, and without its offset, which a rounded dS would let into dq."""
    for index in gl.static_range(len(T.copies)):
        if T.copies[index].target == SHARE or not T.wide:
            _centre_channels(call, results, buffers, seq, start, T.copies[index], V)
    fence_async_shared()
    barrier()


@gluon.jit
def add_step(
    buffers: Buffers,
    sums: gl.tuple,
    seq: SeqInfo,
    row: gl.tensor,
    count: gl.tensor,
    SHARE: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Add the dq of the queries at `row`. `SHARE` is 0, or the half of a wide head's channels to take."""
    stop: gl.constexpr = SHARE + 1 if T.wide else len(T.sums.chunks.widths)
    place = row // ROWS if T.resident else 0
    grad_scores = buffers.grad_scores.index(receive(buffers.score_ring, count)).permute((1, 0))
    for index in gl.static_range(SHARE, stop):
        total = zeros(ROWS, T.sums.chunks.widths[index])
        if T.resident:
            total = buffers.grad_q[index].index(place).load(total.type.layout)
        keys = buffers.centred_k[index].index(opaque_zero(count))
        total = warpgroup_mma(grad_scores, keys, total, use_acc=T.resident > 0)
        if V.packed:  # rows past the end are the next segment's, and 0 times an infinite key is NaN
            rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
            total = gl.where(rows[:, None] < seq.queries.length, total, 0.0)
        if not T.resident and index == SHARE:
            tma_store_wait(0)  # the last step's dq has left
            barrier()
        buffers.grad_q[index].index(place).store(total)
    if not T.resident:
        fence_async_shared()
    release(buffers.score_ring, count)
    if not T.resident:
        for index in gl.static_range(SHARE, stop):
            corner = [seq.batch, seq.head, seq.queries.origin + row, T.sums.offsets[index]]
            tma_add(sums[index], corner, buffers.grad_q[index].index(place))


@gluon.jit
def _write_step(
    results: Results,
    buffers: Buffers,
    seq: SeqInfo,
    row: gl.tensor,
    count: gl.tensor,
    scales: gl.tuple,
    V: gl.constexpr,
) -> None:
    grad_scores = buffers.grad_scores.index(receive(buffers.score_ring, count)).permute((1, 0))
    chunks = ()
    for index in gl.static_range(len(V.qk.widths)):
        keys, total = buffers.centred_k[index].index(opaque_zero(count)), zeros(ROWS, V.qk.widths[index])
        chunks += (warpgroup_mma(grad_scores, keys, total, use_acc=False) * scales[0] * scales[1],)
    release(buffers.score_ring, count)
    store_result(results.grad_q, seq, row, chunks, V.qk, False)


@gluon.jit
def _clear_sums(buffers: Buffers, place: gl.tensor, V: gl.constexpr) -> None:
    cleared = zero_accumulator(ROWS, V.qk)
    for index in gl.static_range(len(cleared)):
        buffers.grad_q[index].index(place).store(cleared[index])


@gluon.jit
def _write_sums(results: Results, buffers: Buffers, seq: SeqInfo, scales: gl.tuple, V: gl.constexpr) -> None:
    like = zero_accumulator(ROWS, V.qk)
    for place in range(gl.cdiv(seq.queries.length, ROWS)):
        chunks = ()
        for index in gl.static_range(len(like)):
            chunks += (buffers.grad_q[index].index(place).load(like[index].type.layout) * scales[0] * scales[1],)
        _clear_sums(buffers, place, V)
        store_result(results.grad_q, seq, place * ROWS, chunks, V.qk, False)


@gluon.jit
def query_grad(
    call: Call,
    gradient: Gradient,
    work: Work,
    results: Results,
    sums: gl.tuple,
    buffers: Buffers,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    if T.resident:
        for place in range(T.resident // ROWS):
            _clear_sums(buffers, place, V)
    key_count, count = 0, 0
    for turn in range(round_count(work)):
        item = take_item(call, work, turn, KEYS, True, V)
        seq = item.seq
        scales = (scale_of(call.k, seq, True, V) * call.softmax_scale, gradient_scales(call, gradient, seq, V).logits)
        for tile in range(item.first, item.last):
            start, route, first, last = plan_tile(item, work, tile, V)
            if first < last:
                receive(buffers.key_ring, key_count)
                centre_keys(call, results, buffers, seq, start, 0, V, T)
                release(buffers.key_ring, key_count)
                key_count += 1
            for step in range(first, last):
                row = visit_start(route, step, ROWS, V.query_mask)
                if T.sole_tile:
                    _write_step(results, buffers, seq, row, count, scales, V)
                else:
                    add_step(buffers, sums, seq, row, count, 0, V, T)
                count += 1
            if T.sole_tile:
                unseen = gl.where((route.count == 0) & (item.split == 0), seq.queries.length, 0)
                for unseen_row in range(0, unseen, ROWS):
                    nothing = [chunk * scales[1] for chunk in zero_accumulator(ROWS, V.qk)]  # NaN if the mask is wrong
                    store_result(results.grad_q, seq, unseen_row, nothing, V.qk, False)
        if T.resident:
            if item.first < item.last:
                _write_sums(results, buffers, seq, scales, V)
    tma_store_wait(0)
