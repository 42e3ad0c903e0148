"""The forward pass. Each warpgroup owns 64 queries, and finds one step's row maxima while the last step's PV runs.

The loop is bound by the latency of a warp's own instructions, not by the matmuls. So the exponentials, their sums,
the rounding and the rescaling stand in one block without a branch, where the others fill the exponentials' shadow.
"""

from typing import NamedTuple

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.rows import SMALL_ROW_MAX, store_softmax
from ..parts.scales import keep_rate, normalise, product_scale, scale_of, validity
from ..parts.scores import log2_scale
from ..parts.sequences import visible
from ..parts.walk import visit_start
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
from .layouts import product_layout
from .ptx import subtract_unless_zero
from .results import store_result, store_with_residual
from .ring import Ring, claim, new_ring, receive, release, stage_of
from .roles import run_roles
from .schedule import Work, for_each_tile
from .tile_queue import TileQueue, WorkTile, has_tile, new_queue, take_tile

_LOWEST = gl.constexpr(-3.4028234663852886e38)  # the maximum of a row that has seen nothing; -inf - -inf would be NaN


class ForwardBuffers(NamedTuple):
    q: gl.tuple  # a block for each warpgroup in each stage
    q_ring: Ring
    stream: KeyStream
    queue: TileQueue


class Scores(NamedTuple):
    """One step's, whose weights are `exp2(logits * scale_log2 + shift)`."""

    logits: gl.tensor
    shift: gl.tensor
    row_max: gl.tensor
    rescale: gl.tensor  # for the sums of the earlier steps
    key_start: gl.tensor


class Queries(NamedTuple):
    """A warpgroup's part of a tile."""

    tile: WorkTile
    start: gl.tensor
    scale: gl.tensor  # of the products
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
    q_source, key_sources, buffers = context
    stage, arrival = claim(buffers.q_ring, q_count, T.groups * ROWS * V.qk.width * 2)
    for group in gl.static_range(T.groups):
        row, block = tile.seq.queries.origin + tile.start + group * ROWS, in_stage(buffers.q, stage * T.groups + group)
        fetch(q_source, matrix_index(call.q, tile.seq, tile.seq.head), row, arrival, block, V.qk)
    return load_keys(call, tile, key_sources, buffers.stream, count, V, T)


@gluon.jit
def _load(shared: gl.tuple, own: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    call, _, buffers = shared
    work, q_source, key_sources = own
    context = (q_source, key_sources, buffers)
    for_each_tile(_load_tile, call, work, buffers.queue, context, T.groups * ROWS, T.keys, False, 1, V, T)


@gluon.jit
def _row_maxes(logits: gl.tensor) -> gl.tensor:
    """In two steps, since one long chain of maxima would wait for each of its links."""
    maxes = gl.max(gl.max(logits.reshape((ROWS, logits.shape[1] // 16, 16)), 1), 1)
    return gl.convert_layout(maxes, gl.SliceLayout(1, logits.type.layout), assert_trivial=True)


@gluon.jit
def _score(
    pending: gl.tensor,
    row_max: gl.tensor,
    call: Call,
    queries: Queries,
    stream: KeyStream,
    step: gl.tensor,
    count: gl.tensor,
    LATER: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> Scores:
    """Wait for a step's q.k, with `LATER` groups of matmuls still running, and raise the row maxima."""
    key_start = visit_start(queries.tile.route, step, T.keys, V.key_mask)
    bias = bias_tile(stream, count, GROUP, V, T)
    products = warpgroup_mma_wait(LATER, deps=[pending])
    release(stream.k_ring, count)
    logits = masked_logits(products, queries.scale, bias, call, queries.tile, (queries.start, key_start), V)
    scale_log2 = log2_scale(queries.scale, V)
    new_max = gl.maximum(row_max, _row_maxes(logits))
    # A small maximum goes into the exponent's fma. A large one would be rounded there, so it is subtracted first.
    small = gl.abs(new_max * scale_log2) < SMALL_ROW_MAX
    logits = subtract_unless_zero(logits, gl.where(small, 0.0, new_max)[:, None])
    shift = gl.fma(gl.where(small, new_max, 0.0), -scale_log2, V.weight_shift * 1.0)
    return Scores(logits, shift, new_max, gl.exp2((row_max - new_max) * scale_log2), key_start)


@gluon.jit
def _weigh(
    scores: Scores, out: gl.tuple, sums: gl.tensor, queries: Queries, DTYPE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """The step's weights as operands for PV, the output so far rescaled, and the new sums."""
    weights = gl.exp2(gl.fma(scores.logits, log2_scale(queries.scale, V), scores.shift[:, None]))
    sums = sums * by_row(scores.rescale, sums) + thread_sums(weights)
    rows, columns = positions(weights, queries.start, scores.key_start)
    operands = as_operands(drop(weights, queries.rng, queries.tile.seq, rows, columns, V), out, DTYPE)
    return operands, [chunk * by_row(scores.rescale, chunk) for chunk in out], sums


@gluon.jit
def _await_operands(
    call: Call, queries: Queries, stream: KeyStream, scores: Scores, count: gl.tensor, last: gl.tensor, V: gl.constexpr
) -> None:
    """The v that goes with `scores`, and the next step's k."""
    receive(stream.k_ring, count + 1, count < last)
    clear_padding(in_stage(stream.v, receive(stream.v_ring, count)), call, queries.tile.seq, scores.key_start, V)


@gluon.jit
def _attend(
    call: Call,
    buffers: ForwardBuffers,
    queries: Queries,
    row_max: gl.tensor,
    q_count: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """The output before it is normalised, the row maxima and the threads' sums."""
    stream, steps = buffers.stream, queries.tile.route.count
    q = in_stage(buffers.q, receive(buffers.q_ring, q_count) * T.groups + GROUP)
    out, sums, last = zero_accumulator(ROWS, V.v), zero_sums(), count + steps - 1
    pending_products = start_contract(q, in_stage(stream.k, receive(stream.k_ring, count)))
    scores = _score(pending_products, row_max, call, queries, stream, gl.cast(0, gl.int32), count, 0, GROUP, V, T)
    _await_operands(call, queries, stream, scores, count, last, V)
    for step in range(1, steps):
        operands, out, sums = _weigh(scores, out, sums, queries, q[0].dtype, V)
        pending_products = start_contract(q, in_stage(stream.k, stage_of(stream.k_ring, count + 1)))
        pending_out = start_accumulate(out, operands, in_stage(stream.v, stage_of(stream.v_ring, count)))
        count += 1
        scores = _score(pending_products, scores.row_max, call, queries, stream, step, count, len(out), GROUP, V, T)
        _await_operands(call, queries, stream, scores, count, last, V)
        out = finish(pending_out, operands, 0)
        release(stream.v_ring, count - 1)
    release(buffers.q_ring, q_count)
    operands, out, sums = _weigh(scores, out, sums, queries, q[0].dtype, V)
    out = finish(start_accumulate(out, operands, in_stage(stream.v, stage_of(stream.v_ring, count))), operands, 0)
    release(stream.v_ring, count)
    return out, scores.row_max, sums


@gluon.jit
def _compute(shared: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    call, results, buffers = shared
    row_layout: gl.constexpr = gl.SliceLayout(1, product_layout(T.keys))
    taken, q_count, count = 0, 0, 0
    while has_tile(buffers.queue, taken):
        tile = take_tile(call, buffers.queue, taken, T.groups * ROWS, T.keys, False, V)
        seq, start = tile.seq, tile.start + GROUP * ROWS
        queries = Queries(tile, start, product_scale(call, call.q, call.k, seq, V), dropout_state(call, seq, V))
        out_scale = scale_of(call.v, seq, True, V) * validity(seq)
        out, row_max, sums = zero_accumulator(ROWS, V.v), gl.full([ROWS], _LOWEST, gl.float32, row_layout), zero_sums()
        if tile.route.count > 0:
            out, row_max, sums = _attend(call, buffers, queries, row_max, q_count, count, GROUP, V, T)
            q_count += 1
            count += tile.route.count

        rows, total = start + gl.arange(0, ROWS, row_layout), row_sums(sums, row_layout)
        live = visible(call.queries, seq.queries, rows, V.query_mask) & (total != 0)
        share = 1.0 / (gl.where(live, total, 1.0) * keep_rate(call, V))
        out = [normalise(chunk, by_row(live, chunk), by_row(share, chunk), out_scale, V) for chunk in out]
        store_softmax(call, results[1], seq, rows, live, row_max, total, log2_scale(queries.scale, V), V)
        if V.residual:
            store_with_residual(results[0], call.residual, seq, start, out, V.v)
        else:
            store_result(results[0], seq, start, out, V.v, False)
        taken += 1


@gluon.jit
def hopper_forward(
    call: Call,
    results: gl.tuple,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    bias: gl.tensor,
    work: Work,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`results` are out and lse."""
    buffers = ForwardBuffers(
        new_stages(q_first.dtype, T.q_stages * T.groups, ROWS, V.qk),
        new_ring(T.q_stages, T.groups),
        new_stream(q_first.dtype, bias, V, T),
        new_queue(T.groups, V),
    )
    k, v = descriptors(k_first, k_second, V.qk), descriptors(v_first, v_second, V.v)
    own = (work, descriptors(q_first, q_second, V.qk), (k, v, bias if V.bias.present else q_first))
    run_roles(_compute, _load, (call, results, buffers), own, V, T)
