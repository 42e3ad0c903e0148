"""The forward pass: a tile of queries walks over the keys with a running softmax."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.dropout import drop, dropout_state
from ..parts.residual import residual_of
from ..parts.rows import store_softmax
from ..parts.scales import keep_rate, normalise, product_scale, scale_of, validity
from ..parts.scores import finite_max, hide, load_bias, log2_scale, to_logits, weigh_unnormalised
from ..parts.sequences import SeqInfo, visible, visible_in_tile
from ..parts.sparse import hide_sparse
from ..parts.walk import on_edge, visit_start, walk
from .blocks import accumulate, contract, load_block, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def _attend(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    first_channel = share * T.v_slice.widths[0]
    q = load_block(call.q, seq, start, rows_seen, 0, V.qk, False, V)
    scale = product_scale(call, call.q, call.k, seq, V)
    scale_log2 = log2_scale(scale, V)
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, False, V)

    row_max = tl.full([T.own], float("-inf"), tl.float32)
    row_sum = tl.zeros([T.own], tl.float32)
    out = zero_accumulator(T.own, T.v_slice)
    if route.count > 0:  # a path around the loop can make ptxas run its matmuls one at a time
        for step in tl.range(route.count, num_stages=T.pair_stages):
            key_start = visit_start(route, step, T.other, V.key_mask)
            columns = key_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
            k = load_block(call.k, seq, key_start, seen, 0, V.qk, True, V)
            bias = load_bias(call.bias, seq, rows[:, None], columns[None, :], V)
            logits = to_logits(contract(q, k), scale, bias, call, seq, rows[:, None], columns[None, :], V)[0]
            if V.sparse:
                steps = (tl.arange(0, T.own), tl.arange(0, T.other))
                logits = hide_sparse(logits, call, seq, (start, key_start), steps, False)
            if on_edge(route, key_start, T.other):
                logits = hide(logits, seen[None, :], seq, rows[:, None], columns[None, :], V)

            new_max = tl.maximum(row_max, tl.max(logits, 1))
            rescale = tl.exp2((row_max - finite_max(new_max)) * scale_log2)
            weights = weigh_unnormalised(logits, new_max, scale_log2, V)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            weights = drop(weights, rng, seq, rows[:, None], columns[None, :], V)
            v = load_block(call.v, seq, key_start, seen, first_channel, T.v_slice, True, V)
            out = accumulate([chunk * rescale[:, None] for chunk in out], weights, v)

    live = rows_seen & (row_sum != 0)
    inverse_sum = 1.0 / (tl.where(live, row_sum, 1.0) * keep_rate(call, V))
    out_scale = scale_of(call.v, seq, True, V) * validity(seq)
    out = [normalise(chunk, live[:, None], inverse_sum[:, None], out_scale, V) for chunk in out]
    store_result(buffers[0], seq, rows, out, first_channel, T.v_slice, False)
    if V.residual:
        residual = [residual_of(chunk, buffers[0].dtype.element_ty) for chunk in out]
        store_result(call.residual, seq, rows, residual, first_channel, T.v_slice, False)
    if share == 0:
        store_softmax(call, buffers[1], seq, rows, live, row_max, row_sum, scale_log2, V)


@triton.jit(do_not_specialize=["programs"])
def attention_forward(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are out and lse."""
    for_each_tile(_attend, programs, T.slices, call, buffers, False, V, T)
