"""dq alone, as the first pass of a two-pass backward. Each warpgroup owns 64 queries, and also stores their deltas."""

from typing import NamedTuple

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.head_stats import HAS_CENTRE, HeadStats, centre_at
from ..parts.operands import result_at
from ..parts.rows import load_softmax, lse_offset, row_offset
from ..parts.scales import Gradient, gradient_scales, product_scale, scale_of
from ..parts.scores import log2_scale, weigh
from ..parts.sequences import SeqInfo, visible
from ..parts.walk import visit_start
from ..portable.blocks import load_output
from .blocks import (
    as_operands,
    by_row,
    descriptors,
    fetch,
    finish,
    in_stage,
    matrix_index,
    new_stages,
    start_accumulate,
    start_contract,
    zero_accumulator,
)
from .dialect import gl, gluon, warpgroup_mma_wait
from .key_stream import (
    ROWS,
    KeyStream,
    bias_tile,
    clear_padding,
    load_keys,
    masked_logits,
    new_stream,
    positions,
    row_sums,
    thread_sums,
    zero_sums,
)
from .layouts import product_layout, row_run_layout
from .ptx import prefetch_rows, subtract_unless_zero
from .results import store_result
from .ring import Ring, claim, new_ring, receive, release, stage_of
from .roles import run_roles
from .schedule import Work, for_each_tile
from .tile_queue import TileQueue, WorkTile, has_tile, new_queue, take_tile


class QueryGradBuffers(NamedTuple):
    q: gl.tuple  # a block for each warpgroup in each stage
    grad_out: gl.tuple
    q_ring: Ring
    stream: KeyStream
    queue: TileQueue


class SavedQueries(NamedTuple):
    """A warpgroup's part of a tile."""

    tile: WorkTile
    start: gl.tensor
    q: gl.tuple
    grad_out: gl.tuple
    row_max: gl.tensor
    log_weight: gl.tensor
    delta: gl.tensor
    scale: gl.tensor  # of the products
    gain: gl.tensor  # of dP
    rng: gl.tuple


@gluon.jit
def _load_tile(
    call: Call,
    tile: WorkTile,
    context: gl.tuple,
    q_count: gl.tensor,
    count: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    query_sources, key_sources, gradient, out, buffers = context
    seq = tile.seq
    # The warpgroups read these rows straight from global memory, since TMA can't address the residual's.
    rows, stride = gl.minimum(T.groups * ROWS, seq.queries.length - tile.start), seq.sizes.heads * V.v.dim
    prefetch_rows(result_at(out, seq, tile.start, V.v.dim, False), stride, rows, V.v.dim)
    if V.residual:
        prefetch_rows(result_at(call.residual, seq, tile.start, V.v.dim, False), stride, rows, V.v.dim)
    stage, arrival = claim(buffers.q_ring, q_count, T.groups * ROWS * (V.qk.width + V.v.width) * 2)
    for group in gl.static_range(T.groups):
        row, place = seq.queries.origin + tile.start + group * ROWS, stage * T.groups + group
        q, grad_out = in_stage(buffers.q, place), in_stage(buffers.grad_out, place)
        fetch(query_sources[0], matrix_index(call.q, seq, seq.head), row, arrival, q, V.qk)
        fetch(query_sources[1], matrix_index(gradient.out, seq, seq.head), row, arrival, grad_out, V.v)
    return load_keys(call, tile, key_sources, buffers.stream, count, V, T)


@gluon.jit
def _load(shared: gl.tuple, own: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    call, gradient, out, _, _, buffers = shared
    work, query_sources, key_sources = own
    context = (query_sources, key_sources, gradient, out, buffers)
    for_each_tile(_load_tile, call, work, buffers.queue, context, T.groups * ROWS, T.keys, False, 1, V, T)


@gluon.jit
def _output_chunk(
    call: Call, out: gl.tensor, seq: SeqInfo, start: gl.tensor, INDEX: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = row_run_layout(V.v.widths[INDEX])
    rows = start + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    channel = V.v.starts[INDEX] + gl.arange(0, V.v.widths[INDEX], gl.SliceLayout(0, layout))
    return load_output(call, out, seq, rows, rows < seq.queries.length, channel, V)


@gluon.jit
def _row_products(grad_out: gl.tuple, out: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """rowsum(dO * O)."""
    total = gl.zeros([ROWS], gl.float32, LAYOUT)
    for index in gl.static_range(len(out)):
        chunk = grad_out[index].load(out[index].type.layout).to(gl.float32)
        total += gl.convert_layout(gl.sum(chunk * out[index], 1), LAYOUT)
    return total


@gluon.jit
def _start_step(
    call: Call, queries: SavedQueries, stream: KeyStream, key_start: gl.tensor, count: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """Begin q.k and dP."""
    k, v = in_stage(stream.k, receive(stream.k_ring, count)), in_stage(stream.v, receive(stream.v_ring, count))
    clear_padding(k + v, call, queries.tile.seq, key_start, V)
    return start_contract(queries.q, k), start_contract(queries.grad_out, v)


@gluon.jit
def _score_grads(
    pending: gl.tuple,
    call: Call,
    queries: SavedQueries,
    stream: KeyStream,
    key_start: gl.tensor,
    count: gl.tensor,
    LATER: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """dS, from what `_start_step` began. `LATER` groups of matmuls go on running."""
    bias = bias_tile(stream, count, GROUP, V, T)
    products = warpgroup_mma_wait(len(V.v.widths) + LATER, deps=[pending[0]])
    logits = masked_logits(products, queries.scale, bias, call, queries.tile, (queries.start, key_start), V)
    logits = subtract_unless_zero(logits, queries.row_max[:, None])
    weights = weigh(logits, 0.0, log2_scale(queries.scale, V), queries.log_weight[:, None], V)
    receive(stream.k_ring, count)  # it has come, but this branch keeps ptxas from waiting for dP before the weights
    grad_weights = warpgroup_mma_wait(LATER, deps=[pending[1]])
    release(stream.v_ring, count)
    rows, columns = positions(weights, queries.start, key_start)
    grad_weights = drop(grad_weights, queries.rng, queries.tile.seq, rows, columns, V)
    return weights * (grad_weights * queries.gain - queries.delta[:, None])


@gluon.jit
def _add_rounded(sums: gl.tensor, grad_scores: gl.tensor, tile: WorkTile, V: gl.constexpr) -> gl.tensor:
    """Only keys with a centre need the row sums of dS as it was rounded. Cast keys have none."""
    if not V.scaled:
        if tile.flags & HAS_CENTRE != 0:
            sums += thread_sums(grad_scores.to(gl.float32))
    return sums


@gluon.jit
def _walk_keys(
    call: Call,
    queries: SavedQueries,
    stream: KeyStream,
    count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """dq, and the sums of `_add_rounded`."""
    route = queries.tile.route
    dtype: gl.constexpr = queries.q[0].dtype
    grad_q, sums = zero_accumulator(ROWS, V.qk), zero_sums()
    key_start = visit_start(route, gl.cast(0, gl.int32), T.keys, V.key_mask)
    pending = _start_step(call, queries, stream, key_start, count, V)
    grad_scores = _score_grads(pending, call, queries, stream, key_start, count, 0, GROUP, V, T).to(dtype)
    for step in range(1, route.count):
        sums = _add_rounded(sums, grad_scores, queries.tile, V)
        key_start = visit_start(route, step, T.keys, V.key_mask)
        operands = as_operands(grad_scores, grad_q, dtype)
        pending = _start_step(call, queries, stream, key_start, count + 1, V)
        pending_q = start_accumulate(grad_q, operands, in_stage(stream.k, stage_of(stream.k_ring, count)))
        upcoming = _score_grads(pending, call, queries, stream, key_start, count + 1, len(grad_q), GROUP, V, T)
        grad_q = finish(pending_q, operands, 0)
        release(stream.k_ring, count)
        grad_scores = upcoming.to(dtype)
        count += 1
    sums = _add_rounded(sums, grad_scores, queries.tile, V)
    operands = as_operands(grad_scores, grad_q, dtype)
    grad_q = finish(start_accumulate(grad_q, operands, in_stage(stream.k, stage_of(stream.k_ring, count))), operands, 0)
    release(stream.k_ring, count)
    return grad_q, sums


@gluon.jit
def _without_centre(grad_q: gl.tuple, excess: gl.tensor, centre: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A rounded row of dS misses its true sum by `excess`, and lets that much of the keys' centre into dq."""
    chunks = ()
    for index in gl.static_range(len(grad_q)):
        chunk = grad_q[index]
        channel = V.qk.starts[index] + gl.arange(0, V.qk.widths[index], gl.SliceLayout(0, chunk.type.layout))
        chunks += (chunk - by_row(excess, chunk) * gl.load(centre + channel).to(gl.float32)[None, :],)
    return chunks


@gluon.jit
def _compute(shared: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    call, gradient, out, stats, result, buffers = shared
    row_layout: gl.constexpr = gl.SliceLayout(1, product_layout(T.keys))
    taken, q_count, count = 0, 0, 0
    while has_tile(buffers.queue, taken):
        tile = take_tile(call, buffers.queue, taken, T.groups * ROWS, T.keys, False, V)
        seq, start = tile.seq, tile.start + GROUP * ROWS
        rows = start + gl.arange(0, ROWS, row_layout)
        deltas, exists = gradient.delta + row_offset(seq, 1, V) + rows, rows < seq.queries.length
        row_max, log_weight = load_softmax(call, seq, rows, V)
        seen = visible(call.queries, seq.queries, rows, V.query_mask)
        live = seen & (log_weight != float("-inf"))
        scales = gradient_scales(call, gradient, seq, V)
        if V.lse:
            grad_lse = gl.load(gradient.lse + lse_offset(seq) + rows, mask=seen, other=0.0)
        grad_q, sums = zero_accumulator(ROWS, V.qk), zero_sums()
        if tile.route.count > 0:
            out_rows = ()
            for index in gl.static_range(len(V.v.widths)):
                out_rows += (_output_chunk(call, out, seq, start, index, V),)
            place = receive(buffers.q_ring, q_count) * T.groups + GROUP
            q, grad_out = in_stage(buffers.q, place), in_stage(buffers.grad_out, place)
            delta = _row_products(grad_out, out_rows, row_layout) * scales.from_product
            if V.lse:
                delta -= grad_lse * scales.from_lse
            gl.store(deltas, gl.where(live, delta, 0.0), mask=exists)
            scale, rng = product_scale(call, call.q, call.k, seq, V), dropout_state(call, seq, V)
            queries = SavedQueries(tile, start, q, grad_out, row_max, log_weight, delta, scale, scales.gain, rng)
            grad_q, sums = _walk_keys(call, queries, buffers.stream, count, GROUP, V, T)
            release(buffers.q_ring, q_count)
            q_count += 1
            count += tile.route.count
        else:
            gl.store(deltas, 0.0, mask=exists)

        if not V.scaled:
            if tile.flags & HAS_CENTRE != 0:
                excess = row_sums(sums, row_layout)
                if V.lse:
                    excess -= grad_lse / scales.logits
                grad_q = _without_centre(grad_q, excess, centre_at(stats, seq, V), V)
        key_scale = scale_of(call.k, seq, True, V) * call.softmax_scale
        grad_q = [gl.where(by_row(live, chunk), chunk, 0.0) * key_scale * scales.logits for chunk in grad_q]
        store_result(result, seq, start, grad_q, V.qk, False)
        taken += 1


@gluon.jit
def hopper_query_grad(
    call: Call,
    gradient: Gradient,
    out: gl.tensor,
    stats: HeadStats,
    grad_q: gl.tensor,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    grad_first: gl.tensor,
    grad_second: gl.tensor,
    bias: gl.tensor,
    work: Work,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    buffers = QueryGradBuffers(
        new_stages(q_first.dtype, T.q_stages * T.groups, ROWS, V.qk),
        new_stages(q_first.dtype, T.q_stages * T.groups, ROWS, V.v),
        new_ring(T.q_stages, T.groups),
        new_stream(q_first.dtype, bias, V, T),
        new_queue(T.groups, V),
    )
    q, grad_out = descriptors(q_first, q_second, V.qk), descriptors(grad_first, grad_second, V.v)
    k, v = descriptors(k_first, k_second, V.qk), descriptors(v_first, v_second, V.v)
    own = (work, (q, grad_out), (k, v, bias if V.bias.present else q_first))
    run_roles(_compute, _load, (call, gradient, out, stats, grad_q, buffers), own, V, T)
