"""The forward-mode derivative: with dS the logits' tangent, dO = (P * dS) @ v + P @ dv - rowsum(P * dS) * O."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.rows import load_softmax, lse_offset
from ..parts.scales import TINY, Tangents, keep_rate, longest_row, product_scale, scale_of, validity
from ..parts.scores import hide, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, visible, visible_in_tile
from ..parts.sparse import hide_sparse
from ..parts.walk import visit_start, walk
from .blocks import accumulate, chunk_channels, contract, load_block, load_output, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def _logit_bound(call: Call, tangents: Tangents, seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    """What P * dS is divided by, to keep it within the range of fp16."""
    if V.scaled:
        through_q = longest_row(tangents.q, seq, False, V) * longest_row(call.k, seq, True, V)
        through_k = longest_row(call.q, seq, False, V) * longest_row(tangents.k, seq, True, V)
        bound = through_q * product_scale(call, tangents.q, call.k, seq, V)
        bound += through_k * product_scale(call, call.q, tangents.k, seq, V)
        if V.bias.present:
            bound += tl.load(tangents.bias_absmax)
        bound = tl.maximum(bound, TINY)
    else:
        bound = tl.cast(2.0**V.weight_shift, tl.float32)
    return bound


class _Queries(NamedTuple):
    """A program's tile."""

    start: tl.tensor
    q: tl.tuple
    q_dot: tl.tuple
    row_max: tl.tensor
    log_weight: tl.tensor
    scale: tl.tensor  # of the products
    bound: tl.tensor  # the next two, and so dS, are divided by it
    q_dot_scale: tl.tensor
    k_dot_scale: tl.tensor


@triton.jit
def _weigh_keys(
    call: Call,
    tangents: Tangents,
    seq: SeqInfo,
    tile: _Queries,
    key_start: tl.tensor,
    seen: tl.tensor,
    offset: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """P and P * (dS - offset), for a tile of keys."""
    rows, columns = tile.start + tl.arange(0, T.own)[:, None], key_start + tl.arange(0, T.other)[None, :]
    k = load_block(call.k, seq, key_start, seen, 0, V.qk, True, V)
    bias = load_bias(call.bias, seq, rows, columns, V)
    logits, cap_slope = to_logits(contract(tile.q, k), tile.scale, bias, call, seq, rows, columns, V)
    if V.sparse:
        steps = (tl.arange(0, T.own), tl.arange(0, T.other))
        logits = hide_sparse(logits, call, seq, (tile.start, key_start), steps, False)
    logits = hide(logits, seen[None, :], seq, rows, columns, V)
    weights = weigh(logits, tile.row_max[:, None], log2_scale(tile.scale, V), tile.log_weight[:, None], V)

    logits_dot = contract(tile.q_dot, k) * tile.q_dot_scale
    k_dot = load_block(tangents.k, seq, key_start, seen, 0, V.qk, True, V)
    logits_dot = (logits_dot + contract(tile.q, k_dot) * tile.k_dot_scale) * cap_slope
    logits_dot += load_bias(tangents.bias, seq, rows, columns, V) * (1.0 / tile.bound)
    return weights, tl.where(weights == 0, 0.0, weights * (logits_dot - offset[:, None]))


@triton.jit
def _push_forward(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    weight_scale: tl.constexpr = 0.5**V.weight_shift
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    first_channel = share * T.v_slice.widths[0]
    row_max, log_weight = load_softmax(call, seq, rows, V)
    bound = _logit_bound(call, buffers[0], seq, V)
    tile = _Queries(
        start,
        load_block(call.q, seq, start, rows_seen, 0, V.qk, False, V),
        load_block(buffers[0].q, seq, start, rows_seen, 0, V.qk, False, V),
        row_max,
        log_weight,
        product_scale(call, call.q, call.k, seq, V),
        bound,
        product_scale(call, buffers[0].q, call.k, seq, V) / bound,
        product_scale(call, call.q, buffers[0].k, seq, V) / bound,
    )
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, False, V)

    # A row's mean dS drops out of dO, but its rounding would stay. So hi + lo walks twice, to take it out first.
    offset, lse_dot = tl.zeros([T.own], tl.float32), tl.zeros([T.own], tl.float32)
    if V.parts == 2:
        for step in tl.range(route.count, num_stages=T.pair_stages):
            key_start = visit_start(route, step, T.other, V.key_mask)
            seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
            weighted = _weigh_keys(call, buffers[0], seq, tile, key_start, seen, tl.zeros_like(offset), V, T)[1]
            offset += tl.sum(weighted, 1) * weight_scale

    through_logits = zero_accumulator(T.own, T.v_slice)
    through_values = zero_accumulator(T.own, T.v_slice)
    for step in tl.range(route.count, num_stages=T.pair_stages):
        key_start = visit_start(route, step, T.other, V.key_mask)
        columns = key_start + tl.arange(0, T.other)
        seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
        weights, weighted = _weigh_keys(call, buffers[0], seq, tile, key_start, seen, offset, V, T)
        lse_dot += tl.sum(weighted, 1)

        v = load_block(call.v, seq, key_start, seen, first_channel, T.v_slice, True, V)
        weighted = drop(weighted, rng, seq, rows[:, None], columns[None, :], V)
        through_logits = accumulate(through_logits, weighted, v)
        v_dot = load_block(buffers[0].v, seq, key_start, seen, first_channel, T.v_slice, True, V)
        weights = drop(weights, rng, seq, rows[:, None], columns[None, :], V)
        through_values = accumulate(through_values, weights, v_dot)

    live = rows_seen & (log_weight != float("-inf"))
    lse_dot = tl.where(live, lse_dot * weight_scale * bound, 0.0) * validity(seq)
    chunks = ()
    for index in tl.static_range(len(through_logits)):
        chunk = through_logits[index] * (weight_scale * scale_of(call.v, seq, True, V)) * bound
        chunk += through_values[index] * (weight_scale * scale_of(buffers[0].v, seq, True, V))
        out = load_output(call, buffers[1], seq, rows, live, chunk_channels(first_channel, index, T.v_slice), V)
        chunks += (tl.where(live[:, None], chunk / keep_rate(call, V), 0.0) - lse_dot[:, None] * out,)
    tl.debug_barrier()  # the tangent may take the place of an output that another thread reads
    store_result(buffers[2], seq, rows, chunks, first_channel, T.v_slice, False)
    if share == 0:
        tl.store(
            buffers[3] + lse_offset(seq) + rows,
            lse_dot + tl.where(live, offset * bound, 0.0),
            mask=rows < seq.queries.length,
        )


@triton.jit(do_not_specialize=["programs"])
def attention_tangent(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Tangents, out, and the tangents of out and lse."""
    for_each_tile(_push_forward, programs, T.slices, call, buffers, False, V, T)
