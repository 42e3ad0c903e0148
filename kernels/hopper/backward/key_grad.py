"""A warpgroup that owns 64 keys. Its score tile is turned, so that keys are the rows."""

from ...arguments import Call
from ...parts.dropout import drop, dropout_state
from ...parts.operands import split_offset
from ...parts.rows import clear_rows
from ...parts.scales import Gradient, gradient_scales, product_scale, scale_of
from ...parts.scores import hide, log2_scale, to_logits, weigh
from ...parts.sequences import SeqInfo, on_edge, visible_in_tile, visit_start
from ...portable.pre_and_post import head_stats_at
from ..blocks import (
    as_operands,
    clear_hidden,
    finish,
    in_slot,
    partly_hidden,
    start_accumulate,
    start_contract,
    store_result,
    zero_accumulator,
)
from ..dialect import barrier, fence_async_shared, gl, gluon, tma_store_wait, warpgroup_mma_wait
from ..layouts import operand_layout, product_layout
from ..ring import publish, receive, release, reserve, slot_of
from ..schedule import Work, round_count, take_item
from .query_grad import add_step, centre_keys
from .shared import KEYS, ROWS, Buffers, Results, opaque_zero, plan_tile

PEAK, LOG_WEIGHT, DELTA = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _keys_seen(call: Call, seq: SeqInfo, start: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    steps = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return visible_in_tile(call.keys, seq.keys, start, steps, V.key_mask)[:, None]


@gluon.jit
def _own_rows(slots: gl.tuple, slot: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    return [chunk.index(slot).slice(GROUP * ROWS, ROWS) for chunk in slots]


@gluon.jit
def _take_keys(
    call: Call,
    buffers: Buffers,
    seq: SeqInfo,
    start: gl.tensor,
    key_count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """k and v, in registers where they fit. A hidden k needs no clearing, since its scores are replaced."""
    slot = receive(buffers.key_ring, key_count)
    k, v = _own_rows(buffers.k, slot, GROUP), _own_rows(buffers.v, slot, GROUP)
    if V.packed or (V.key_mask and not V.scaled):
        if partly_hidden(seq.keys, start, ROWS):
            clear_hidden(v, call.keys, seq.keys, start, V.key_mask)
    if T.keys_in_registers:
        layout: gl.constexpr = operand_layout(product_layout(ROWS))
        own = ([chunk.load(layout) for chunk in k], [chunk.load(layout) for chunk in v])
        release(buffers.key_ring, key_count)
    else:
        own = (k, v)
    return own


@gluon.jit
def _clear_queries(
    call: Call, seq: SeqInfo, buffers: Buffers, query_start: gl.tensor, slot: gl.tensor, V: gl.constexpr
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    seen = visible_in_tile(call.queries, seq.queries, query_start, gl.arange(0, ROWS, layout), V.query_mask)
    vectors = [buffers.vectors.index(3 * slot + index) for index in (0, 1, 2)]
    cleared = clear_rows(seen, vectors[0].load(layout), vectors[1].load(layout), vectors[2].load(layout))
    for index in gl.static_range(3):
        vectors[index].store(cleared[index])
    if V.packed or (V.query_mask and not V.scaled):
        block = in_slot(buffers.q, slot) + in_slot(buffers.grad_out, slot)
        clear_hidden(block, call.queries, seq.queries, query_start, V.query_mask)
    else:
        fence_async_shared()
        barrier()


@gluon.jit
def _vector(buffers: Buffers, slot: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return buffers.vectors.index(3 * slot + INDEX).load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]


@gluon.jit
def _bias(buffers: Buffers, slot: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    bias = gl.cast(0.0, gl.float32)
    if V.bias.present:
        bias = buffers.bias.index(slot).slice(GROUP * ROWS, ROWS, dim=1).permute((1, 0)).load(product_layout(ROWS))
    return bias


@gluon.jit
def _weights(
    products: gl.tensor,
    bias: gl.tensor,
    log_weight: gl.tensor,
    context: gl.tuple,
    query_start: gl.tensor,
    slot: gl.tensor,
    call: Call,
    buffers: Buffers,
    V: gl.constexpr,
) -> gl.tuple:
    """The step's softmax weights, and its queries and keys."""
    seq, route, start, scale, has_maxes, keys_seen = context
    layout: gl.constexpr = products.type.layout
    steps = gl.arange(0, ROWS, gl.SliceLayout(0, layout))
    rows, columns = (query_start + steps)[None, :], (start + gl.arange(0, ROWS, gl.SliceLayout(1, layout)))[:, None]
    logits = to_logits(products, scale, bias.to(gl.float32), call, seq, rows, columns, V)[0]
    if on_edge(route, query_start, ROWS) | partly_hidden(seq.keys, start, ROWS) | has_maxes:
        if on_edge(route, query_start, ROWS):
            seen = visible_in_tile(call.queries, seq.queries, query_start, steps, V.query_mask)
            logits = hide(logits, seen[None, :], seq, rows, columns, V)
        if has_maxes:  # seldom, and shared memory is the bottleneck
            logits -= _vector(buffers, slot, PEAK)
        logits = gl.where(keys_seen, logits, float("-inf"))
    return weigh(logits, 0.0, log2_scale(scale, V), log_weight), rows, columns


@gluon.jit
def _walk_queries(
    call: Call,
    buffers: Buffers,
    sums: gl.tuple,
    own: gl.tuple,
    context: gl.tuple,
    gain: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    seq, route = context[0], context[1]
    dtype: gl.constexpr = buffers.grad_scores.dtype
    rng = dropout_state(call, seq, V)
    last_count = count + last - first - 1
    grad_k, grad_v = zero_accumulator(ROWS, V.qk), zero_accumulator(ROWS, V.v)
    upcoming = receive(buffers.query_ring, count)
    pending_products = start_contract(own[0], in_slot(buffers.q, upcoming))
    bias, log_weight = _bias(buffers, upcoming, GROUP, V), _vector(buffers, upcoming, LOG_WEIGHT)
    products = warpgroup_mma_wait(0, deps=[pending_products])
    for step in range(first, last):
        query_start, slot = visit_start(route, step, ROWS, V.query_mask), slot_of(buffers.query_ring, count)
        if partly_hidden(seq.queries, query_start, ROWS):
            _clear_queries(call, seq, buffers, query_start, slot, V)
            log_weight = _vector(buffers, slot, LOG_WEIGHT)
        k = own[0] if T.keys_in_registers else _own_rows(buffers.k, opaque_zero(count), GROUP)
        v = own[1] if T.keys_in_registers else _own_rows(buffers.v, opaque_zero(count), GROUP)
        grad_out = in_slot(buffers.grad_out, slot)
        pending_grad_weights = start_contract(v, grad_out)
        weights, rows, columns = _weights(products, bias, log_weight, context, query_start, slot, call, buffers, V)
        delta = _vector(buffers, slot, DELTA)
        if T.early_values:
            place = reserve(buffers.score_ring, count)
            kept = as_operands(drop(weights, rng, seq, rows, columns, V), grad_v, dtype)
            pending_v = start_accumulate(grad_v, kept, grad_out)
        grad_weights = warpgroup_mma_wait(len(V.v.widths) * T.early_values, deps=[pending_grad_weights])
        grad_scores = weights * (drop(grad_weights, rng, seq, rows, columns, V) * gain - delta)
        operands = as_operands(grad_scores, grad_k, dtype)
        if not T.early_values:
            place = reserve(buffers.score_ring, count)
        buffers.grad_scores.index(place).slice(GROUP * ROWS, ROWS).store(grad_scores.to(dtype))
        if not T.early_values:
            kept = as_operands(drop(weights, rng, seq, rows, columns, V), grad_v, dtype)
            pending_v = start_accumulate(grad_v, kept, grad_out)
        pending_k = start_accumulate(grad_k, operands, in_slot(buffers.q, slot))

        # The last step has no next tile, and repeats its own rather than branch around a matmul.
        upcoming = receive(buffers.query_ring, gl.minimum(count + 1, last_count))
        grad_v = finish(pending_v, kept, len(V.qk.widths))
        pending_products = start_contract(k, in_slot(buffers.q, upcoming))
        # The fence and these loads are slow, so they go where the matmuls would be waited for anyway.
        publish(buffers.score_ring, count)
        bias, log_weight = _bias(buffers, upcoming, GROUP, V), _vector(buffers, upcoming, LOG_WEIGHT)
        grad_k = finish(pending_k, operands, len(V.qk.widths))
        products = warpgroup_mma_wait(0, deps=[pending_products])
        release(buffers.query_ring, count)
        if T.wide:
            if step > first:  # a step late, so that the other warpgroup's dS needn't be waited for
                add_step(buffers, sums, seq, visit_start(route, step - 1, ROWS, V.query_mask), count - 1, GROUP, V, T)
        count += 1
    if T.wide:
        add_step(buffers, sums, seq, visit_start(route, last - 1, ROWS, V.query_mask), last_count, GROUP, V, T)
    return grad_k, grad_v


@gluon.jit
def key_grad(
    call: Call,
    gradient: Gradient,
    work: Work,
    results: Results,
    sums: gl.tuple,
    buffers: Buffers,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    key_count, count = 0, 0
    for turn in range(round_count(work)):
        item = take_item(call, work, turn, KEYS, True, V)
        seq = item.seq
        scales, scale = gradient_scales(call, gradient, seq, V), product_scale(call, call.q, call.k, seq, V)
        has_maxes = (
            gl.load(head_stats_at(results.head_stats, seq, V) + V.qk.width, mask=item.first < item.last, other=0.0) != 0
        )
        for tile in range(item.first, item.last):
            start, route, first, last = plan_tile(item, work, tile, V)
            start += GROUP * ROWS
            grad_k, grad_v = zero_accumulator(ROWS, V.qk), zero_accumulator(ROWS, V.v)
            if first < last:
                own = _take_keys(call, buffers, seq, start, key_count, GROUP, V, T)
                context = (seq, route, start, scale, has_maxes, _keys_seen(call, seq, start, product_layout(ROWS), V))
                if T.wide:
                    centre_keys(call, results, buffers, seq, start - GROUP * ROWS, GROUP, V, T)
                grad_k, grad_v = _walk_queries(
                    call, buffers, sums, own, context, scales.gain, first, last, count, GROUP, V, T
                )
                if not T.keys_in_registers:
                    release(buffers.key_ring, key_count)
                key_count += 1
                count += last - first

            query_scale = scale_of(call.q, seq, False, V) * call.softmax_scale
            grad_k = [chunk * query_scale * scales.logits for chunk in grad_k]
            grad_v = [chunk * scales.grad_v for chunk in grad_v]
            earlier = split_offset(seq, item.split, V)
            store_result(results.grad_k + earlier * V.qk.dim, seq, start, grad_k, V.qk, True)
            store_result(results.grad_v + earlier * V.v.dim, seq, start, grad_v, V.v, True)
    if T.wide:
        tma_store_wait(0)
