"""dq: a tile of queries walks over the keys. It also leaves each row's delta for the other backward kernels."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.centre import key_centre
from ..parts.dropout import drop, dropout_state
from ..parts.rows import load_softmax, lse_offset, row_offset
from ..parts.scales import Gradient, GradientScales, gradient_scales, product_scale, scale_of
from ..parts.score_grads import load_anchor, score_grads
from ..parts.scores import hide, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, visible, visible_in_tile
from ..parts.sparse import hide_sparse
from ..parts.walk import on_edge, visit_start, walk
from .blocks import accumulate, chunk_channels, contract, load_block, load_output, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def row_deltas(
    call: Call,
    gradient: Gradient,
    grad_out: tl.tuple,
    out: tl.tensor,
    seq: SeqInfo,
    rows: tl.tensor,
    seen: tl.tensor,
    scales: GradientScales,
    V: tl.constexpr,
) -> tl.tuple:
    """Delta and dLSE. Delta uses dO as it was rounded, so that it cancels against dP where attention is sharp."""
    product = tl.zeros(rows.shape, tl.float32)
    for index in tl.static_range(len(V.v.widths)):
        chunk = grad_out[0][index].to(tl.float32)
        if len(grad_out) == 2:
            chunk += grad_out[1][index].to(tl.float32)
        product += tl.sum(chunk * load_output(call, out, seq, rows, seen, chunk_channels(0, index, V.v), V), 1)
    grad_lse = tl.zeros(rows.shape, tl.float32)
    if V.lse:
        grad_lse = tl.load(gradient.lse + lse_offset(seq) + rows, mask=seen, other=0.0)
    return product * scales.from_product - grad_lse * scales.from_lse, grad_lse


@triton.jit
def _differentiate(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    # Cast keys were centred. Others may share an offset, which a rounded dS would let into dq.
    cancel_offset: tl.constexpr = not V.scaled and not V.softcap
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    first_channel = share * T.qk_slice.widths[0]
    q = load_block(call.q, seq, start, rows_seen, 0, V.qk, False, V)
    grad_out = load_block(buffers[0].out, seq, start, rows_seen, 0, V.v, False, V)
    row_max, log_weight = load_softmax(call, seq, rows, V)
    live = rows_seen & (log_weight != float("-inf"))
    scales = gradient_scales(call, buffers[0], seq, V)
    deltas, exists = buffers[0].delta + row_offset(seq, 1, V) + rows, rows < seq.queries.length
    if V.auto and V.parts == 2:  # see `row_statistics`
        delta, grad_lse = tl.load(deltas, mask=exists, other=0.0), 0.0
    else:
        delta, grad_lse = row_deltas(call, buffers[0], grad_out, buffers[1], seq, rows, rows_seen, scales, V)
        if share == 0:
            tl.store(deltas, tl.where(live, delta, 0.0), mask=exists)
    anchor = load_anchor(buffers[0], seq, rows, V)
    scale = product_scale(call, call.q, call.k, seq, V)
    scale_log2 = log2_scale(scale, V)
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, False, V)

    grad_q = zero_accumulator(T.own, T.qk_slice)
    row_sums = tl.zeros([T.own, 16], tl.float32)
    ones = tl.full([T.other, 16], 1.0, tl.float32).to(q[0][0].dtype)
    if route.count > 0:  # as in the forward pass
        for step in tl.range(route.count, num_stages=T.pair_stages):
            key_start = visit_start(route, step, T.other, V.key_mask)
            columns = key_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
            k = load_block(call.k, seq, key_start, seen, 0, V.qk, True, V)
            v = load_block(call.v, seq, key_start, seen, 0, V.v, True, V)
            bias = load_bias(call.bias, seq, rows[:, None], columns[None, :], V)
            products, grad_weights = contract(q, k), contract(grad_out, v)
            logits, cap_slope = to_logits(products, scale, bias, call, seq, rows[:, None], columns[None, :], V)
            if V.sparse:
                steps = (tl.arange(0, T.own), tl.arange(0, T.other))
                logits = hide_sparse(logits, call, seq, (start, key_start), steps, False)
            if on_edge(route, key_start, T.other):
                logits = hide(logits, seen[None, :], seq, rows[:, None], columns[None, :], V)

            weights = weigh(logits, row_max[:, None], scale_log2, log_weight[:, None], V)
            grad_weights = drop(grad_weights, rng, seq, rows[:, None], columns[None, :], V)
            grad_scores = (
                score_grads(weights, grad_weights, scales.gain, anchor[:, None], delta[:, None], V) * cap_slope
            )
            if T.slices > 1:
                k = load_block(call.k, seq, key_start, seen, first_channel, T.qk_slice, True, V)
            grad_q = accumulate(grad_q, grad_scores, k)
            if cancel_offset:
                row_sums = tl.dot(grad_scores.to(ones.dtype), ones, row_sums)

    key_scale = scale_of(call.k, seq, True, V) * call.softmax_scale
    excess = tl.sum(row_sums, 1) / 16 - grad_lse / scales.logits
    chunks = ()
    for index in tl.static_range(len(grad_q)):
        chunk = grad_q[index]
        if cancel_offset:
            centre = key_centre(call, seq, chunk_channels(first_channel, index, T.qk_slice), V)
            chunk -= excess[:, None] * centre[None, :]
        chunks += (tl.where(live[:, None], chunk, 0.0) * key_scale * scales.logits,)
    store_result(buffers[2], seq, rows, chunks, first_channel, T.qk_slice, False)


@triton.jit(do_not_specialize=["programs"])
def attention_query_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, out and dq."""
    for_each_tile(_differentiate, programs, T.slices, call, buffers, False, V, T)
