"""The forward pass. Each warpgroup owns 64 queries, and takes one tile's softmax while the last tile's PV runs."""

from typing import NamedTuple

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.residual import residual_of
from ..parts.rows import store_softmax
from ..parts.scales import keep_rate, normalise, product_scale, scale_of, validity
from ..parts.scores import finite_max, hide, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, Walk, on_edge, visible, visit_start, walk
from . import tiles
from .blocks import (
    as_operands,
    by_row,
    clear_hidden,
    descriptors,
    fetch,
    finish,
    in_slot,
    matrix_index,
    new_slots,
    new_tiles,
    partly_hidden,
    start_accumulate,
    start_contract,
    store_result,
    visible_columns,
    zero_accumulator,
    zeros,
)
from .dialect import gl, gluon, tma_load, warpgroup_mma_wait
from .layouts import product_layout
from .ring import Ring, claim, new_ring, receive, release, slot_of
from .schedule import Work, round_count, take_item, tile_start

ROWS = gl.constexpr(tiles.ROWS)  # of a warpgroup
SUMS = gl.constexpr(8)  # partial sums to a row, two in each of the threads that share it


class Buffers(NamedTuple):
    """q and the bias have a slot for each warpgroup within each slot of their ring. The bias travels with k."""

    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    bias: gl.tensor
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring


@gluon.jit
def _load(call: Call, work: Work, sources: gl.tuple, buffers: Buffers, V: gl.constexpr, T: gl.constexpr) -> None:
    q_source, k_source, v_source, bias_source = sources
    bias_bytes: gl.constexpr = T.groups * bias_source.block_type.nbytes if V.bias.present else 0
    q_count, count = 0, 0
    for turn in range(round_count(work)):
        item = take_item(call, work, turn, T.groups * ROWS, False, V)
        seq = item.seq
        for tile in range(item.first, item.last):
            start = tile_start(item, tile, T.groups * ROWS, V)
            route = walk(seq, start, T.groups * ROWS, T.keys, False, V)
            if route.count > 0:
                slot, arrival = claim(buffers.q_ring, q_count, T.groups * ROWS * V.qk.width * 2)
                for group in gl.static_range(T.groups):
                    row = seq.queries.origin + start + group * ROWS
                    block = in_slot(buffers.q, slot * T.groups + group)
                    fetch(q_source, matrix_index(call.q, seq, seq.head), row, arrival, block, V.qk)
                q_count += 1
            for step in range(route.count):
                column = seq.keys.origin + visit_start(route, step, T.keys, V.key_mask)
                slot, arrival = claim(buffers.k_ring, count, T.keys * V.qk.width * 2 + bias_bytes)
                block = in_slot(buffers.k, slot)
                fetch(k_source, matrix_index(call.k, seq, seq.kv_head), column, arrival, block, V.qk)
                if V.bias.present:
                    for group in gl.static_range(T.groups):
                        corner = matrix_index(call.bias, seq, seq.head) + (start + group * ROWS, column)
                        tma_load(bias_source, corner, arrival, buffers.bias.index(slot * T.groups + group))
                slot, arrival = claim(buffers.v_ring, count, T.keys * V.v.width * 2)
                block = in_slot(buffers.v, slot)
                fetch(v_source, matrix_index(call.v, seq, seq.kv_head), column, arrival, block, V.v)
                count += 1


@gluon.jit
def _row_maxes(logits: gl.tensor) -> gl.tensor:
    """In two steps, since one long chain of maxima would wait for each of its links."""
    row_maxes = gl.max(gl.max(logits.reshape((ROWS, logits.shape[1] // 16, 16)), 1), 1)
    return gl.convert_layout(row_maxes, gl.SliceLayout(1, logits.type.layout), assert_trivial=True)


@gluon.jit
def _own_sums(weights: gl.tensor) -> gl.tensor:
    """Each thread's part of the row sums. Threads add theirs up only after the last tile."""
    sums = gl.sum(weights.reshape((ROWS, weights.shape[1] // SUMS, SUMS)), 1)
    return gl.convert_layout(sums, product_layout(SUMS), assert_trivial=True)


@gluon.jit
def _softmax_step(
    products: gl.tensor,
    state: gl.tuple,
    context: gl.tuple,
    key_start: gl.tensor,
    count: gl.tensor,
    call: Call,
    buffers: Buffers,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """The tile's weights, the factor by which earlier ones fade, and the new peak and sums."""
    row_max, sums = state
    seq, route, rows, scale, rng = context
    steps = gl.arange(0, T.keys, gl.SliceLayout(0, products.type.layout))
    columns = (key_start + steps)[None, :]
    bias = gl.cast(0.0, gl.float32)
    if V.bias.present:
        bias = buffers.bias.index(slot_of(buffers.k_ring, count) * T.groups + GROUP).load(products.type.layout)
    release(buffers.k_ring, count)
    logits = to_logits(products, scale, bias.to(gl.float32), call, seq, rows[:, None], columns, V)[0]
    if on_edge(route, key_start, T.keys):
        seen = visible_columns(call.keys, seq.keys, key_start, steps, V.key_mask)
        logits = hide(logits, seen[None, :], seq, rows[:, None], columns, V)
    new_max = gl.maximum(row_max, _row_maxes(logits))
    rescale = gl.exp2((row_max - finite_max(new_max)) * log2_scale(scale, V))
    weights = weigh(logits, finite_max(new_max)[:, None], log2_scale(scale, V), V.weight_shift * 1.0)
    sums = sums * by_row(rescale, sums) + _own_sums(weights)
    return drop(weights, rng, seq, rows[:, None], columns, V), rescale, (new_max, sums)


@gluon.jit
def _values(
    call: Call, seq: SeqInfo, buffers: Buffers, key_start: gl.tensor, count: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    v = in_slot(buffers.v, slot_of(buffers.v_ring, count))
    if V.packed or (V.key_mask and not V.scaled):  # the cast has cleared what a mask hides
        if partly_hidden(seq.keys, key_start, T.keys):
            clear_hidden(v, call.keys, seq.keys, key_start, V.key_mask)
    return v


@gluon.jit
def _attend(
    call: Call,
    buffers: Buffers,
    seq: SeqInfo,
    route: Walk,
    rows: gl.tensor,
    state: gl.tuple,
    q_count: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    context = (seq, route, rows, product_scale(call, call.q, call.k, seq, V), dropout_state(call, seq, V))
    q = in_slot(buffers.q, receive(buffers.q_ring, q_count) * T.groups + GROUP)
    out = zero_accumulator(ROWS, V.v)
    key_start = visit_start(route, 0, T.keys, V.key_mask)
    products = warpgroup_mma_wait(0, deps=[start_contract(q, in_slot(buffers.k, receive(buffers.k_ring, count)))])
    weights, rescale, state = _softmax_step(products, state, context, key_start, count, call, buffers, GROUP, V, T)
    receive(buffers.v_ring, count)
    for step in range(1, route.count):
        v = _values(call, seq, buffers, key_start, count, V, T)
        key_start = visit_start(route, step, T.keys, V.key_mask)
        k = in_slot(buffers.k, receive(buffers.k_ring, count + 1))
        operands = as_operands(weights, out, q[0].dtype)
        pending_products = start_contract(q, k)
        pending_out = start_accumulate(out, operands, v)
        products = warpgroup_mma_wait(len(V.v.widths), deps=[pending_products])
        weights, rescale, state = _softmax_step(
            products, state, context, key_start, count + 1, call, buffers, GROUP, V, T
        )
        receive(buffers.v_ring, count + 1)  # here its branch also keeps ptxas from lifting the wait above the softmax
        out = finish(pending_out, operands, 0)
        release(buffers.v_ring, count)
        out = [chunk * by_row(rescale, chunk) for chunk in out]
        count += 1
    release(buffers.q_ring, q_count)
    v = _values(call, seq, buffers, key_start, count, V, T)
    operands = as_operands(weights, out, q[0].dtype)
    out = finish(start_accumulate(out, operands, v), operands, 0)
    release(buffers.v_ring, count)
    return out, state


@gluon.jit
def _compute(
    call: Call, work: Work, results: gl.tuple, buffers: Buffers, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr
) -> None:
    row_layout: gl.constexpr = gl.SliceLayout(1, product_layout(T.keys))
    q_count, count = 0, 0
    for turn in range(round_count(work)):
        item = take_item(call, work, turn, T.groups * ROWS, False, V)
        seq = item.seq
        scale_log2 = log2_scale(product_scale(call, call.q, call.k, seq, V), V)
        out_scale = scale_of(call.v, seq, True, V) * validity(seq)
        for tile in range(item.first, item.last):
            start = tile_start(item, tile, T.groups * ROWS, V)
            route = walk(seq, start, T.groups * ROWS, T.keys, False, V)
            rows = start + GROUP * ROWS + gl.arange(0, ROWS, row_layout)
            state = (gl.full([ROWS], float("-inf"), gl.float32, row_layout), zeros(ROWS, SUMS))
            out = zero_accumulator(ROWS, V.v)
            if route.count > 0:
                out, state = _attend(call, buffers, seq, route, rows, state, q_count, count, GROUP, V, T)
                q_count += 1
                count += route.count

            total = gl.convert_layout(gl.sum(state[1], 1), row_layout, assert_trivial=True)
            live = visible(call.queries, seq.queries, rows, V.query_mask) & (total != 0)
            share = 1.0 / (gl.where(live, total, 1.0) * keep_rate(call, V))
            out = [normalise(chunk, by_row(live, chunk), by_row(share, chunk), out_scale, V) for chunk in out]
            store_result(results[0], seq, start + GROUP * ROWS, out, V.v, False)
            if V.residual:
                residual = [residual_of(chunk, results[0].dtype.element_ty) for chunk in out]
                store_result(call.residual, seq, start + GROUP * ROWS, residual, V.v, False)
            store_softmax(call, results[1], seq, rows, live, state[0], total, scale_log2, V)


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
    q = new_slots(q_first.dtype, T.q_slots * T.groups, ROWS, V.qk)
    buffers = Buffers(
        q,
        new_slots(q_first.dtype, T.slots, T.keys, V.qk),
        new_slots(q_first.dtype, T.slots, T.keys, V.v),
        new_tiles(bias.dtype, T.slots * T.groups, ROWS, T.keys) if V.bias.present else q[0],
        new_ring(T.q_slots, T.groups),
        new_ring(T.slots, T.groups),
        new_ring(T.slots, T.groups),
    )
    sources = (
        descriptors(q_first, q_second, V.qk),
        descriptors(k_first, k_second, V.qk),
        descriptors(v_first, v_second, V.v),
        bias if V.bias.present else q_first,
    )
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_compute, (call, work, results, buffers, gl.constexpr(0), V, T)),
                (_load, (call, work, sources, buffers, V, T)),
            ],
            [1],
            [T.loader_registers],
        )
    elif T.groups == 2:
        gl.warp_specialize(
            [
                (_compute, (call, work, results, buffers, gl.constexpr(0), V, T)),
                (_compute, (call, work, results, buffers, gl.constexpr(1), V, T)),
                (_load, (call, work, sources, buffers, V, T)),
            ],
            [4, 1],
            [T.registers, T.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (call, work, results, buffers, gl.constexpr(0), V, T)),
                (_compute, (call, work, results, buffers, gl.constexpr(1), V, T)),
                (_compute, (call, work, results, buffers, gl.constexpr(2), V, T)),
                (_load, (call, work, sources, buffers, V, T)),
            ],
            [4, 4, 1],
            [T.registers, T.registers, T.loader_registers],
        )
