"""The forward-mode derivative: with dS the logits' tangent, dO = (P * dS) @ v + P @ dv - rowsum(P * dS) * O."""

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


@triton.jit
def _push_forward(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    first_channel = share * T.v_slice.widths[0]
    q = load_block(call.q, seq, start, rows_seen, 0, V.qk, False, V)
    q_dot = load_block(buffers[0].q, seq, start, rows_seen, 0, V.qk, False, V)
    row_max, log_weight = load_softmax(call, seq, rows, V)
    scale = product_scale(call, call.q, call.k, seq, V)
    bound = _logit_bound(call, buffers[0], seq, V)
    q_dot_scale = product_scale(call, buffers[0].q, call.k, seq, V) / bound
    k_dot_scale = product_scale(call, call.q, buffers[0].k, seq, V) / bound
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, False, V)

    lse_dot = tl.zeros([T.own], tl.float32)
    through_logits = zero_accumulator(T.own, T.v_slice)
    through_values = zero_accumulator(T.own, T.v_slice)
    for step in tl.range(route.count, num_stages=T.pair_stages):
        key_start = visit_start(route, step, T.other, V.key_mask)
        columns = key_start + tl.arange(0, T.other)
        seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
        k = load_block(call.k, seq, key_start, seen, 0, V.qk, True, V)
        bias = load_bias(call.bias, seq, rows[:, None], columns[None, :], V)
        logits, cap_slope = to_logits(contract(q, k), scale, bias, call, seq, rows[:, None], columns[None, :], V)
        if V.sparse:
            steps = (tl.arange(0, T.own), tl.arange(0, T.other))
            logits = hide_sparse(logits, call, seq, (start, key_start), steps, False)
        logits = hide(logits, seen[None, :], seq, rows[:, None], columns[None, :], V)
        weights = weigh(logits, row_max[:, None], log2_scale(scale, V), log_weight[:, None])

        logits_dot = contract(q_dot, k) * q_dot_scale
        k_dot = load_block(buffers[0].k, seq, key_start, seen, 0, V.qk, True, V)
        logits_dot = (logits_dot + contract(q, k_dot) * k_dot_scale) * cap_slope
        logits_dot += load_bias(buffers[0].bias, seq, rows[:, None], columns[None, :], V) * (1.0 / bound)
        weighted = tl.where(weights == 0, 0.0, weights * logits_dot)
        lse_dot += tl.sum(weighted, 1)

        v = load_block(call.v, seq, key_start, seen, first_channel, T.v_slice, True, V)
        weighted = drop(weighted, rng, seq, rows[:, None], columns[None, :], V)
        through_logits = accumulate(through_logits, weighted, v)
        v_dot = load_block(buffers[0].v, seq, key_start, seen, first_channel, T.v_slice, True, V)
        weights = drop(weights, rng, seq, rows[:, None], columns[None, :], V)
        through_values = accumulate(through_values, weights, v_dot)

    weight_scale: tl.constexpr = 0.5**V.weight_shift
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
        tl.store(buffers[3] + lse_offset(seq) + rows, lse_dot, mask=rows < seq.queries.length)


@triton.jit(do_not_specialize=["programs"])
def attention_tangent(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Tangents, out, and the tangents of out and lse."""
    for_each_tile(_push_forward, programs, T.slices, call, buffers, False, V, T)
