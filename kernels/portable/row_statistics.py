"""Each query's softmax statistics and delta, computed anew for the heads that "auto" differentiates as hi + lo.

Such a head's forward pass may have run on fp16. Its output is no use then, but delta is also the weighted mean of dP.
It is found in two parts; see `parts.score_grads`.
"""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.rows import lse_offset, row_offset, store_softmax
from ..parts.scales import gradient_scales, product_scale
from ..parts.scores import finite_max, hide, load_bias, log2_scale, to_logits, weigh_unnormalised
from ..parts.sequences import SeqInfo, visible, visible_in_tile
from ..parts.sparse import hide_sparse
from ..parts.walk import on_edge, visit_start, walk
from .blocks import contract, load_block
from .schedule import for_each_tile


@triton.jit
def _gather(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    q = load_block(call.q, seq, start, rows_seen, 0, V.qk, False, V)
    grad_out = load_block(buffers[0].out, seq, start, rows_seen, 0, V.v, False, V)
    scale = product_scale(call, call.q, call.k, seq, V)
    scale_log2 = log2_scale(scale, V)
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, False, V)

    row_max = tl.full([T.own], float("-inf"), tl.float32)
    row_sum = tl.zeros([T.own], tl.float32)
    anchor = tl.zeros([T.own], tl.float32)  # the weighted mean of dP so far
    excess = tl.zeros([T.own], tl.float32)  # the weighted sum of dP - anchor
    if route.count > 0:  # as in the forward pass
        for step in tl.range(route.count, num_stages=T.pair_stages):
            key_start = visit_start(route, step, T.other, V.key_mask)
            columns = key_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
            k = load_block(call.k, seq, key_start, seen, 0, V.qk, True, V)
            v = load_block(call.v, seq, key_start, seen, 0, V.v, True, V)
            bias = load_bias(call.bias, seq, rows[:, None], columns[None, :], V)
            products, grad_weights = contract(q, k), contract(grad_out, v)
            logits = to_logits(products, scale, bias, call, seq, rows[:, None], columns[None, :], V)[0]
            if V.sparse:
                steps = (tl.arange(0, T.own), tl.arange(0, T.other))
                logits = hide_sparse(logits, call, seq, (start, key_start), steps, False)
            if on_edge(route, key_start, T.other):
                logits = hide(logits, seen[None, :], seq, rows[:, None], columns[None, :], V)

            new_max = tl.maximum(row_max, tl.max(logits, 1))
            rescale = tl.exp2((row_max - finite_max(new_max)) * scale_log2)
            weights = weigh_unnormalised(logits, new_max, scale_log2, V)
            grad_weights = drop(grad_weights, rng, seq, rows[:, None], columns[None, :], V)
            earlier_sum = row_sum * rescale
            row_max, row_sum = new_max, earlier_sum + tl.sum(weights, 1)
            mean = (anchor * earlier_sum + tl.sum(weights * grad_weights, 1)) / tl.where(row_sum == 0, 1.0, row_sum)
            excess = excess * rescale + (anchor - mean) * earlier_sum
            excess += tl.sum(weights * (grad_weights - mean[:, None]), 1)
            anchor = mean

    live = rows_seen & (row_sum != 0)
    store_softmax(call, None, seq, rows, live, row_max, row_sum, scale_log2, V)
    scales = gradient_scales(call, buffers[0], seq, V)
    delta = excess / row_sum * scales.gain
    if V.lse:
        delta -= tl.load(buffers[0].lse + lse_offset(seq) + rows, mask=live, other=0.0) * scales.from_lse
    places, exists = row_offset(seq, 1, V) + rows, rows < seq.queries.length
    tl.store(buffers[0].anchor + places, tl.where(live, anchor, 0.0), mask=exists)
    tl.store(buffers[0].delta + places, tl.where(live, delta, 0.0), mask=exists)


@triton.jit(do_not_specialize=["programs"])
def attention_row_statistics(
    call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    """`buffers` is the Gradient alone."""
    for_each_tile(_gather, programs, 1, call, buffers, False, V, T)
