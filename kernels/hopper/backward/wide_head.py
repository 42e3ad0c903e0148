"""dk and dv of a head so wide that the two don't fit in one warpgroup's registers.

Two warpgroups share a block of 64 keys, with two matmuls each. The first makes the weights and dv. It hands the weights
over through shared memory, and the second makes dP, dS and dk.
"""

from typing import NamedTuple

from ...arguments import Call
from ...parts.dropout import survives
from ...parts.scales import gradient_scales
from ..blocks import as_operands, finish, in_stage, partly_hidden, start_accumulate, start_contract, zero_accumulator
from ..dialect import gl, gluon, warpgroup_mma_wait
from ..layouts import handover_layout
from ..ring import Ring, new_ring, publish, receive, release, reserve, stage_of
from ..tile_queue import has_tile, take_tile
from .key_results import store_gradient, true_values
from .query_stream import ROWS, Buffers, opaque_zero, steps_of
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


class Handover(NamedTuple):
    weights: gl.shared_memory_descriptor  # fp32; those that dropout removes are negated
    ring: Ring


@gluon.jit
def new_handover() -> Handover:
    return Handover(gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], handover_layout()), new_ring(1, 1))


@gluon.jit
def _value_step(
    grad_v: gl.tuple,
    k: gl.tuple,
    call: Call,
    keys: Keys,
    buffers: Buffers,
    handover: Handover,
    query_start: gl.tensor,
    count: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    stage = stage_of(buffers.query_ring, count)
    pending_products = start_contract(k, in_stage(buffers.q, stage))
    bias, log_weight = bias_tile(buffers, stage, 0, V, T), vector(buffers, stage, LOG_WEIGHT)
    products = warpgroup_mma_wait(0, deps=[pending_products])
    weights, rows, columns = softmax_weights(products, bias, log_weight, call, keys, buffers, query_start, stage, V)
    kept = weights
    if V.dropout:
        weights = gl.where(survives(keys.rng, keys.seq, rows, columns), weights, -weights)
        kept = gl.where(weights < 0, 0.0, weights)
    operands = as_operands(kept, grad_v, k[0].dtype)
    pending_v = start_accumulate(grad_v, operands, in_stage(buffers.grad_out, stage))
    reserve(handover.ring, count)
    handover.weights.store(weights)
    publish(handover.ring, count)
    return finish(pending_v, operands, 0)


@gluon.jit
def _key_step(
    grad_k: gl.tuple,
    v: gl.tuple,
    gain: gl.tensor,
    buffers: Buffers,
    handover: Handover,
    count: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    stage = stage_of(buffers.query_ring, count)
    pending_grad_weights = start_contract(v, in_stage(buffers.grad_out, stage))
    delta = vector(buffers, stage, DELTA)
    grad_weights = warpgroup_mma_wait(0, deps=[pending_grad_weights])
    receive(handover.ring, count)
    weights = handover.weights.load(grad_weights.type.layout)
    if V.dropout:
        grad_weights, weights = gl.where(weights < 0, 0.0, grad_weights), gl.abs(weights)
    operands = as_operands(weights * (grad_weights * gain - delta), grad_k, v[0].dtype)
    pending_k = start_accumulate(grad_k, operands, in_stage(buffers.q, stage))
    release(handover.ring, count)
    return finish(pending_k, operands, 0)


@gluon.jit
def one_gradient(shared: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    call, gradient, results, buffers, handover = shared
    makes_dk: gl.constexpr = GROUP == 1
    taken, key_count, count = 0, 0, 0
    while has_tile(buffers.queue, taken):
        tile = take_tile(call, buffers.queue, taken, ROWS, ROWS, True, V)
        scales = gradient_scales(call, gradient, tile.seq, V)
        grad = zero_accumulator(ROWS, V.qk if makes_dk else V.v)
        if tile.first < tile.last:
            place = receive(buffers.key_ring, key_count)
            if makes_dk:
                clear_values(call, tile.seq, in_stage(buffers.v, place), tile.start, V)
            first_keys = keys_for(call, tile, tile.start, V)
            first_step, last_step = steps_of(tile, T)
            for step in range(first_step, last_step):
                keys, query_start = keys_at(call, first_keys, step, V, T)
                stage = receive(buffers.query_ring, count)
                if partly_hidden(keys.seq.queries, query_start, ROWS):
                    clear_queries(call, keys.seq, buffers, query_start, stage, V)
                own = in_stage(buffers.v if makes_dk else buffers.k, place + opaque_zero(count))
                if makes_dk:
                    grad = _key_step(grad, own, scales.gain, buffers, handover, count, V)
                else:
                    grad = _value_step(grad, own, call, keys, buffers, handover, query_start, count, V, T)
                release(buffers.query_ring, count)
                count += 1
            release(buffers.key_ring, key_count)
            key_count += 1
        grad = true_values(grad, call, gradient, tile.seq, tile.start, scales, makes_dk, V)
        store_gradient(results[0 if makes_dk else 1], grad, tile, tile.start, V.qk if makes_dk else V.v, V, T)
        taken += 1
