"""From dS to dq, in the one-pass kernel.

dq is summed in shared memory where all of a head's queries fit there ("resident"), which is exact to the bit and needs
no buffer. Where one tile holds all keys there is nothing to sum. Otherwise TMA adds each step's dq to global memory.
"""

from typing import NamedTuple

from ...arguments import Call
from ...parts.head_stats import HAS_CENTRE, HeadStats, centre_at
from ...parts.scales import gradient_scales, scale_of
from ...parts.sequences import SeqInfo, visible_in_tile
from .. import tiles
from ..blocks import new_stages, new_tiles, partly_hidden, zero_accumulator, zeros
from ..dialect import barrier, fence_async_shared, gl, gluon, tma_add, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from ..layouts import copy_layout, product_layout, resident_layout
from ..results import store_result
from ..ring import Ring, new_ring, receive, release
from ..tile_queue import WorkTile, has_tile, take_tile
from .bias_output import output_bias_grad
from .query_stream import ROWS, Buffers, opaque_zero, queries_at, steps_of
from .upkeep import Upkeep, await_zeroed, report_added

KEYS = gl.constexpr(tiles.KEY_TILE)


class DqSums(NamedTuple):
    grad_scores: gl.shared_memory_descriptor  # [stage, key, query], or transposed if dbias is made of it
    ring: Ring
    centred_k: gl.tuple
    stats: HeadStats
    on_chip: gl.tuple  # the resident sums, or one step's dq on its way to global memory
    targets: gl.tuple  # descriptors of the sums in global memory
    result: gl.tensor  # dq itself, where there are none
    upkeep: Upkeep  # these two serve only under `T.upkeep`
    zeroed_ring: Ring  # holds no data: a tile's sums are zeroed, and later the tile has added to them


@gluon.jit
def _resident_chunk(WIDTH: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [T.resident // ROWS, ROWS, WIDTH], resident_layout(WIDTH))


@gluon.jit
def new_sums(
    DTYPE: gl.constexpr, stats: HeadStats, targets: gl.tuple, result: gl.tensor, upkeep: Upkeep, T: gl.constexpr
) -> DqSums:
    centred_k = new_stages(DTYPE, 1, KEYS, T.sums.chunks)
    if T.resident:
        on_chip = ()
        for index in gl.static_range(len(T.sums.chunks.widths)):
            on_chip += (_resident_chunk(T.sums.chunks.widths[index], T),)
    else:
        on_chip = centred_k if T.sole_tile else new_stages(gl.float32, 1, ROWS, T.sums.chunks)
    makers: gl.constexpr = 2 if T.shares_dq else 1  # of dq
    grad_scores = new_tiles(DTYPE, T.score_stages, ROWS if T.bias_grad else KEYS, KEYS if T.bias_grad else ROWS)
    ring = new_ring(T.score_stages, makers, 2)
    in_background = (upkeep, new_ring(2, makers)) if T.upkeep else (result, ring)  # unused stand-ins
    return DqSums(grad_scores, ring, centred_k, stats, on_chip, targets, result, *in_background)


@gluon.jit
def store_scores(dq: DqSums, stage: gl.tensor, grad_scores: gl.tensor, GROUP: gl.constexpr, T: gl.constexpr) -> None:
    """A key warpgroup's half of dS, which comes as `[key, query]`."""
    if T.bias_grad:
        dq.grad_scores.index(stage).slice(GROUP * ROWS, ROWS, dim=1).store(grad_scores.permute((1, 0)))
    else:
        dq.grad_scores.index(stage).slice(GROUP * ROWS, ROWS).store(grad_scores)


@gluon.jit
def _scores_by_query(dq: DqSums, stage: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return dq.grad_scores.index(stage) if T.bias_grad else dq.grad_scores.index(stage).permute((1, 0))


@gluon.jit
def _copy_channels(
    call: Call,
    tile: WorkTile,
    buffers: Buffers,
    stage: gl.tensor,
    dq: DqSums,
    COPY: gl.constexpr,
    PADDED: gl.constexpr,
    V: gl.constexpr,
) -> None:
    width: gl.constexpr = COPY.width
    rows: gl.constexpr = min(ROWS, 2048 // width)  # at a time, to spare registers
    layout: gl.constexpr = copy_layout(width)
    target = dq.centred_k[COPY.target].index(0).slice(COPY.target_offset, width, dim=1)
    if not V.scaled:
        centres = centre_at(dq.stats, tile.seq, V) + V.qk.starts[COPY.source] + COPY.source_offset
        channel = gl.arange(0, width, gl.SliceLayout(0, layout))
        centre = gl.load(centres + channel, mask=tile.flags & HAS_CENTRE != 0, other=0.0)
    for first in gl.static_range(0, KEYS, rows):
        source = buffers.k[COPY.source].index(stage * (KEYS // ROWS) + first // ROWS)
        keys = source.slice(COPY.source_offset, width, dim=1).slice(first % ROWS, rows).load(layout)
        if not V.scaled:
            keys -= centre[None, :]
        if PADDED:
            steps = gl.arange(0, rows, gl.SliceLayout(1, layout))
            seen = visible_in_tile(call.keys, tile.seq.keys, tile.start + first, steps, V.key_mask)
            keys = gl.where(seen[:, None], keys, gl.zeros_like(keys))
        target.slice(first, rows).store(keys)


@gluon.jit
def centre_keys(
    call: Call,
    tile: WorkTile,
    buffers: Buffers,
    stage: gl.tensor,
    dq: DqSums,
    SHARE: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Copy k without its hidden keys, and without its centre, which a rounded dS would let into dq."""
    for index in gl.static_range(len(T.copies)):
        if T.copies[index].target == SHARE or not T.shares_dq:
            if partly_hidden(tile.seq.keys, tile.start, KEYS):
                _copy_channels(call, tile, buffers, stage, dq, T.copies[index], True, V)
            else:
                _copy_channels(call, tile, buffers, stage, dq, T.copies[index], False, V)
    fence_async_shared()
    barrier()


@gluon.jit
def _start_chunk(dq: DqSums, grad_scores: gl.tensor, zero: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """A chunk of 64 channels is made transposed: stored that way, it meets no bank conflicts."""
    keys = dq.centred_k[INDEX].index(zero)
    total = zeros(ROWS, keys.shape[1])
    if keys.shape[1] == ROWS:
        pending = warpgroup_mma(keys.permute((1, 0)), grad_scores.permute((1, 0)), total, use_acc=False, is_async=True)
    else:
        pending = warpgroup_mma(grad_scores, keys, total, use_acc=False, is_async=True)
    return pending


@gluon.jit
def _await_last_send() -> None:
    tma_store_wait(0)
    barrier()


@gluon.jit
def _stage_chunk(chunk: gl.tensor, target: gl.tensor, seq: SeqInfo, start: gl.tensor, V: gl.constexpr) -> None:
    if chunk.shape[1] == ROWS:
        chunk = chunk.permute((1, 0))
    if V.packed:  # rows past the end are the next segment's, and 0 times an infinite key is NaN
        rows = start + gl.arange(0, ROWS, gl.SliceLayout(1, chunk.type.layout))
        chunk = gl.where(rows[:, None] < seq.queries.length, chunk, 0.0)
    target.index(0).store(chunk)


@gluon.jit
def _send(dq: DqSums, seq: SeqInfo, start: gl.tensor, FIRST: gl.constexpr, STOP: gl.constexpr, T: gl.constexpr) -> None:
    """Add the staged chunks [FIRST, STOP) to global memory."""
    fence_async_shared()
    barrier()
    for index in gl.static_range(FIRST, STOP):
        corner = [seq.batch, seq.head, seq.queries.origin + start, T.sums.offsets[index]]
        tma_add(dq.targets[index], corner, dq.on_chip[index].index(0))


@gluon.jit
def start_share(dq: DqSums, count: gl.tensor, exists: gl.tensor, SHARE: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Begin a key warpgroup's chunk of dq. Unless the step `exists`, the result is rubbish."""
    zero = opaque_zero(count + 1)
    return _start_chunk(dq, _scores_by_query(dq, receive(dq.ring, count, exists) + zero, T), zero, SHARE)


@gluon.jit
def send_share(
    share: gl.tensor,
    dq: DqSums,
    seq: SeqInfo,
    start: gl.tensor,
    count: gl.tensor,
    SHARE: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    release(dq.ring, count)
    _await_last_send()
    _stage_chunk(share, dq.on_chip[SHARE], seq, start, V)
    _send(dq, seq, start, SHARE, SHARE + 1, T)


@gluon.jit
def _send_step(
    dq: DqSums,
    grad_scores: gl.tensor,
    seq: SeqInfo,
    start: gl.tensor,
    count: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    for index in gl.static_range(len(dq.centred_k)):
        pending = _start_chunk(dq, grad_scores, opaque_zero(count), index)
        if index == 0:
            _await_last_send()
        _stage_chunk(warpgroup_mma_wait(0, deps=[pending]), dq.on_chip[index], seq, start, V)
    release(dq.ring, count)
    _send(dq, seq, start, 0, len(dq.centred_k), T)


@gluon.jit
def _add_step(dq: DqSums, grad_scores: gl.tensor, start: gl.tensor, count: gl.tensor) -> None:
    for index in gl.static_range(len(dq.centred_k)):
        sums, keys = dq.on_chip[index].index(start // ROWS), dq.centred_k[index].index(opaque_zero(count))
        sums.store(warpgroup_mma(grad_scores, keys, sums.load(product_layout(keys.shape[1]))))
    release(dq.ring, count)


@gluon.jit
def _write_step(
    dq: DqSums,
    grad_scores: gl.tensor,
    seq: SeqInfo,
    start: gl.tensor,
    count: gl.tensor,
    scales: gl.tuple,
    V: gl.constexpr,
) -> None:
    chunks = ()
    for index in gl.static_range(len(V.qk.widths)):
        keys, total = dq.centred_k[index].index(opaque_zero(count)), zeros(ROWS, V.qk.widths[index])
        chunks += (warpgroup_mma(grad_scores, keys, total, use_acc=False) * scales[0] * scales[1],)
    release(dq.ring, count)
    store_result(dq.result, seq, start, chunks, V.qk, False)


@gluon.jit
def _clear_sums(dq: DqSums, place: gl.tensor, V: gl.constexpr) -> None:
    cleared = zero_accumulator(ROWS, V.qk)
    for index in gl.static_range(len(cleared)):
        dq.on_chip[index].index(place).store(cleared[index])


@gluon.jit
def _write_sums(dq: DqSums, seq: SeqInfo, scales: gl.tuple, V: gl.constexpr) -> None:
    for place in range(gl.cdiv(seq.queries.length, ROWS)):
        chunks = ()
        for index in gl.static_range(len(V.qk.widths)):
            sums = dq.on_chip[index].index(place).load(product_layout(V.qk.widths[index]))
            chunks += (sums * scales[0] * scales[1],)
        _clear_sums(dq, place, V)
        store_result(dq.result, seq, place * ROWS, chunks, V.qk, False)


@gluon.jit
def sum_query_grad(shared: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    """The third warpgroup."""
    call, gradient, results, buffers, dq = shared
    if T.resident:
        for place in range(T.resident // ROWS):
            _clear_sums(dq, place, V)
    taken, key_count, count, tiles_summed = 0, 0, 0, 0
    while has_tile(buffers.queue, taken):
        tile = take_tile(call, buffers.queue, taken, KEYS, ROWS, True, V)
        seq = tile.seq
        scales = (scale_of(call.k, seq, True, V) * call.softmax_scale, gradient_scales(call, gradient, seq, V).logits)
        if tile.first < tile.last:
            centre_keys(call, tile, buffers, receive(buffers.key_ring, key_count), dq, 0, V, T)
            release(buffers.key_ring, key_count)
            key_count += 1
        if T.upkeep:
            await_zeroed(dq.zeroed_ring, taken, T)
        first_step, last_step = steps_of(tile, T)
        for step in range(first_step, last_step):
            member, start = queries_at(tile, step, V, T)
            grad_scores = _scores_by_query(dq, receive(dq.ring, count), T)
            if T.bias_grad:
                output_bias_grad(results[2], grad_scores, scales[1], member, start, tile.start)
            if T.sole_tile:
                _write_step(dq, grad_scores, seq, start, count, scales, V)
            elif T.resident:
                _add_step(dq, grad_scores, start, count)
            else:
                _send_step(dq, grad_scores, member, start, count, V, T)
            count += 1
        if T.sole_tile:
            unseen = gl.where((tile.route.count == 0) & (tile.split == 0), seq.queries.length, 0)
            for unseen_start in range(0, unseen, ROWS):
                nothing = [chunk * scales[1] for chunk in zero_accumulator(ROWS, V.qk)]  # NaN if the mask is wrong
                store_result(dq.result, seq, unseen_start, nothing, V.qk, False)
        if T.resident:  # a program takes all tiles of a head in a row
            tiles_summed += 1
            if tiles_summed * KEYS >= seq.keys.length:
                _write_sums(dq, seq, scales, V)
                tiles_summed = 0
        taken += 1
    if T.upkeep:
        report_added(dq.zeroed_ring, taken, T)
    tma_store_wait(0)
