"""A warpgroup that makes dk and dv for a block of 64 keys. In the one-pass kernel it also passes dS on for dq."""

from ...arguments import Call
from ...parts.dropout import drop
from ...parts.scales import gradient_scales
from ..blocks import as_operands, finish, in_stage, partly_hidden, start_accumulate, start_contract, zero_accumulator
from ..dialect import gl, gluon, tma_store_wait, warpgroup_mma_wait
from ..layouts import operand_layout, product_layout
from ..ring import publish, receive, release, reserve, stage_of
from ..tile_queue import has_tile, take_tile
from .dq_sums import DqSums, centre_keys, send_share, start_share, store_scores
from .key_results import await_all_but_last_send, send_gradient, store_gradient, true_values
from .query_stream import ROWS, Buffers, opaque_zero, queries_at, steps_of
from .steps import (
    DELTA,
    LOG_WEIGHT,
    Keys,
    bias_tile,
    clear_queries,
    clear_values,
    keys_at,
    keys_for,
    softmax_weights,
    vector,
)
from .upkeep import await_zeroed, report_added


@gluon.jit
def _operands(own: gl.tuple, buffers: Buffers, count: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """k and v. `own` is the two in registers, or else the place of their block."""
    if T.keys_in_registers:
        operands = own
    else:
        place = own[0] + opaque_zero(count)
        operands = (in_stage(buffers.k, place), in_stage(buffers.v, place))
    return operands


@gluon.jit
def _walk_queries(
    call: Call,
    first_keys: Keys,
    own: gl.tuple,
    grads: gl.tuple,
    gain: gl.tensor,
    buffers: Buffers,
    dq: DqSums,
    count: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """Add a tile's steps to `grads`, which are dk and dv. Each step ends by computing the next one's k.q."""
    tile = first_keys.tile
    first_step, last_step = steps_of(tile, T)
    dtype: gl.constexpr = buffers.q[0].dtype
    last_count = count + last_step - first_step - 1
    grad_k, grad_v = grads
    upcoming = receive(buffers.query_ring, count)
    pending_products = start_contract(_operands(own, buffers, count, T)[0], in_stage(buffers.q, upcoming))
    bias, log_weight = bias_tile(buffers, upcoming, GROUP, V, T), vector(buffers, upcoming, LOG_WEIGHT)
    products = warpgroup_mma_wait(0, deps=[pending_products])
    for step in range(first_step, last_step):
        keys, query_start = keys_at(call, first_keys, step, V, T)
        seq, stage = keys.seq, stage_of(buffers.query_ring, count)
        if partly_hidden(seq.queries, query_start, ROWS):
            clear_queries(call, seq, buffers, query_start, stage, V)
            log_weight = vector(buffers, stage, LOG_WEIGHT)
        k, v = _operands(own, buffers, count, T)
        grad_out = in_stage(buffers.grad_out, stage)
        pending_grad_weights = start_contract(v, grad_out)
        weights, rows, columns = softmax_weights(products, bias, log_weight, call, keys, buffers, query_start, stage, V)
        delta = vector(buffers, stage, DELTA)
        if T.early_values:
            if T.one_pass:
                place = reserve(dq.ring, count)
            kept = as_operands(drop(weights, keys.rng, seq, rows, columns, V), grad_v, dtype)
            pending_v = start_accumulate(grad_v, kept, grad_out)
        grad_weights = warpgroup_mma_wait(len(V.v.widths) * T.early_values, deps=[pending_grad_weights])
        grad_scores = weights * (drop(grad_weights, keys.rng, seq, rows, columns, V) * gain - delta)
        operands = as_operands(grad_scores, grad_k, dtype)
        if T.one_pass:
            if not T.early_values:
                place = reserve(dq.ring, count)
            store_scores(dq, place, grad_scores.to(dtype), GROUP, T)
        if not T.early_values:
            kept = as_operands(drop(weights, keys.rng, seq, rows, columns, V), grad_v, dtype)
            pending_v = start_accumulate(grad_v, kept, grad_out)
        pending_k = start_accumulate(grad_k, operands, in_stage(buffers.q, stage))

        # The last step has no next tile, and repeats its own rather than branch around a matmul.
        next_count = gl.minimum(count + 1, last_count)
        if T.shares_dq:
            # With a lag, this step makes the last one's dq, and needn't wait for the other warpgroup's dS.
            has_share = step >= first_step + T.lag
            if not T.lag:
                publish(dq.ring, count)
            grad_v = finish(pending_v, kept, len(grad_k))
            pending_q = start_share(dq, count - T.lag, has_share, GROUP, T)
            if T.lag:
                publish(dq.ring, count)
            grad_k = finish(pending_k, operands, 1)
            if count < last_count:
                release(buffers.query_ring, count)
            elif T.frees_keys_early:
                # The next tile may overwrite k now: its only later read is a k.q whose result is dropped.
                release(buffers.key_ring, gl.cast(0, gl.int32))
            upcoming = receive(buffers.query_ring, next_count)
            pending_products = start_contract(k, in_stage(buffers.q, upcoming))
            share = warpgroup_mma_wait(len(grad_k), deps=[pending_q])
            if has_share:
                share_seq, share_start = queries_at(tile, step - T.lag, V, T)
                send_share(share, dq, share_seq, share_start, count - T.lag, GROUP, V, T)
            bias, log_weight = bias_tile(buffers, upcoming, GROUP, V, T), vector(buffers, upcoming, LOG_WEIGHT)
            products = warpgroup_mma_wait(0, deps=[pending_products])
        else:
            upcoming = receive(buffers.query_ring, next_count)
            grad_v = finish(pending_v, kept, len(grad_k))
            pending_products = start_contract(k, in_stage(buffers.q, upcoming))
            # The fence and these loads are slow, so they go where the matmuls would be waited for anyway.
            if T.one_pass:
                publish(dq.ring, count)
            bias, log_weight = bias_tile(buffers, upcoming, GROUP, V, T), vector(buffers, upcoming, LOG_WEIGHT)
            grad_k = finish(pending_k, operands, len(grad_k))
            products = warpgroup_mma_wait(0, deps=[pending_products])
            release(buffers.query_ring, count)
        count += 1
    if T.shares_dq:
        release(buffers.query_ring, last_count)
        if T.lag:
            share = warpgroup_mma_wait(0, deps=[start_share(dq, last_count, True, GROUP, T)])
            share_seq, share_start = queries_at(tile, last_step - 1, V, T)
            send_share(share, dq, share_seq, share_start, last_count, GROUP, V, T)
    return grad_k, grad_v


@gluon.jit
def key_grad(shared: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    call, gradient, results, buffers, dq = shared
    taken, key_count, count = 0, 0, 0
    while has_tile(buffers.queue, taken):
        tile = take_tile(call, buffers.queue, taken, T.key_blocks * ROWS, ROWS, True, V)
        start, scales = tile.start + GROUP * ROWS, gradient_scales(call, gradient, tile.seq, V)
        grads = (zero_accumulator(ROWS, V.qk), zero_accumulator(ROWS, V.v))
        if T.shares_dq and T.upkeep:
            await_zeroed(dq.zeroed_ring, taken, T)
        if tile.first < tile.last:
            stage = receive(buffers.key_ring, key_count)
            place = stage * T.key_blocks + GROUP
            k, v = in_stage(buffers.k, place), in_stage(buffers.v, place)
            clear_values(call, tile.seq, v, start, V)
            if T.sends_results:
                await_all_but_last_send()  # the last tile's dk has left the place of the centred keys
            if T.shares_dq:
                centre_keys(call, tile, buffers, stage, dq, GROUP, V, T)
            if T.keys_in_registers:
                layout: gl.constexpr = operand_layout(product_layout(ROWS))
                own = ([block.load(layout) for block in k], [block.load(layout) for block in v])
                release(buffers.key_ring, key_count)
            else:
                own = (place,)
            keys = keys_for(call, tile, start, V)
            grads = _walk_queries(call, keys, own, grads, scales.gain, buffers, dq, count, GROUP, V, T)
            count += (tile.last - tile.first) * T.members
            if not (T.keys_in_registers or T.frees_keys_early):
                release(buffers.key_ring, key_count)
            key_count += 1
        grad_k = true_values(grads[0], call, gradient, tile.seq, start, scales, True, V)
        grad_v = true_values(grads[1], call, gradient, tile.seq, start, scales, False, V)
        if T.sends_results:
            send_gradient(results[0], grad_k[0], dq.centred_k[GROUP], tile.seq, start)
            send_gradient(results[1], grad_v[0], dq.on_chip[GROUP], tile.seq, start)
        else:
            store_gradient(results[0], grad_k, tile, start, V.qk, V, T)
            store_gradient(results[1], grad_v, tile, start, V.v, V, T)
        taken += 1
    if T.shares_dq:
        if T.upkeep:
            report_added(dq.zeroed_ring, taken, T)
        tma_store_wait(0)
