"""dk and dv: a tile of keys walks over the queries, with the score tile transposed so that keys are its rows."""

import triton
import triton.language as tl

from ..arguments import Call, read_size
from ..parts.dropout import drop, dropout_state
from ..parts.operands import split_offset
from ..parts.rows import clear_rows, load_softmax, row_offset
from ..parts.scales import gradient_scales, product_scale, scale_of
from ..parts.score_grads import load_anchor, score_grads
from ..parts.scores import hide, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, visible, visible_in_tile
from ..parts.sparse import hide_sparse
from ..parts.walk import on_edge, split_of, visit_start, walk
from .blocks import accumulate, contract_transposed, load_block, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def _differentiate(
    call: Call, buffers: tl.tuple, seq: SeqInfo, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    split, splits = share // T.slices, read_size(buffers[3])
    first_k_channel = share % T.slices * T.qk_slice.widths[0]
    first_v_channel = share % T.slices * T.v_slice.widths[0]
    columns = start + tl.arange(0, T.own)
    columns_seen = visible(call.keys, seq.keys, columns, V.key_mask)
    k = load_block(call.k, seq, start, columns_seen, 0, V.qk, True, V)
    v = load_block(call.v, seq, start, columns_seen, 0, V.v, True, V)
    scales = gradient_scales(call, buffers[0], seq, V)
    scale = product_scale(call, call.q, call.k, seq, V)
    scale_log2 = log2_scale(scale, V)
    rng = dropout_state(call, seq, V)
    route = walk(call, seq, start, T.own, T.other, True, V)

    grad_k = zero_accumulator(T.own, T.qk_slice)
    grad_v = zero_accumulator(T.own, T.v_slice)
    first_step, last_step = split_of(route, split, splits)
    if first_step < last_step:  # as in the forward pass
        for step in tl.range(first_step, last_step, num_stages=T.pair_stages):
            query_start = visit_start(route, step, T.other, V.query_mask)
            rows = query_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.queries, seq.queries, query_start, tl.arange(0, T.other), V.query_mask)
            q = load_block(call.q, seq, query_start, seen, 0, V.qk, False, V)
            grad_out = load_block(buffers[0].out, seq, query_start, seen, 0, V.v, False, V)
            row_max, log_weight = load_softmax(call, seq, rows, V)
            delta = tl.load(buffers[0].delta + row_offset(seq, 1, V) + rows)
            anchor = load_anchor(buffers[0], seq, rows, V)
            bias = load_bias(call.bias, seq, rows[None, :], columns[:, None], V)
            products, grad_weights = contract_transposed(k, q), contract_transposed(v, grad_out)
            logits, cap_slope = to_logits(products, scale, bias, call, seq, rows[None, :], columns[:, None], V)
            if V.sparse:
                steps = (tl.arange(0, T.own), tl.arange(0, T.other))
                logits = hide_sparse(logits, call, seq, (start, query_start), steps, True)
            if on_edge(route, query_start, T.other):
                logits = hide(logits, seen[None, :], seq, rows[None, :], columns[:, None], V)
                row_max, log_weight, delta = clear_rows(seen, row_max, log_weight, delta)

            weights = weigh(logits, row_max[None, :], scale_log2, log_weight[None, :], V)
            grad_weights = drop(grad_weights, rng, seq, rows[None, :], columns[:, None], V)
            grad_scores = (
                score_grads(weights, grad_weights, scales.gain, anchor[None, :], delta[None, :], V) * cap_slope
            )
            if T.slices > 1:
                q = load_block(call.q, seq, query_start, seen, first_k_channel, T.qk_slice, False, V)
                grad_out = load_block(buffers[0].out, seq, query_start, seen, first_v_channel, T.v_slice, False, V)
            grad_v = accumulate(grad_v, drop(weights, rng, seq, rows[None, :], columns[:, None], V), grad_out)
            grad_k = accumulate(grad_k, grad_scores, q)

    query_scale = scale_of(call.q, seq, False, V) * call.softmax_scale
    grad_k = [tl.where(columns_seen[:, None], chunk, 0.0) * query_scale * scales.logits for chunk in grad_k]
    grad_v = [tl.where(columns_seen[:, None], chunk, 0.0) * scales.grad_v for chunk in grad_v]
    earlier_rows = split_offset(seq, split, V)
    store_result(buffers[1] + earlier_rows * V.qk.dim, seq, columns, grad_k, first_k_channel, T.qk_slice, True)
    store_result(buffers[2] + earlier_rows * V.v.dim, seq, columns, grad_v, first_v_channel, T.v_slice, True)


@triton.jit(do_not_specialize=["programs"])
def attention_key_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, dk, dv and the number of splits.

    Where keys are too few to fill the GPU, each split of the queries gets its own programs and its own dk and dv.
    """
    for_each_tile(_differentiate, programs, read_size(buffers[3]) * T.slices, call, buffers, True, V, T)
