"""dk and dv: a tile of keys walks over the queries, with the score tile turned so that keys are its rows."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.dropout import drop, dropout_key
from ..parts.operands import stretch_offset
from ..parts.rows import clear_rows, load_softmax, row_offset
from ..parts.scales import gradient_units, product_unit, unit_of
from ..parts.scores import hide, load_bias, logit_rate, to_logits, weigh
from ..parts.sequences import Site, on_edge, read_size, stretch_of, visible, visible_in_tile, visit_start, walk
from .blocks import accumulate, contract_turned, load_block, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def _differentiate(
    call: Call, buffers: tl.tuple, site: Site, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    stretch, stretches = share // T.slices, read_size(buffers[3])
    first_k_channel = share % T.slices * T.qk_slice.widths[0]
    first_v_channel = share % T.slices * T.v_slice.widths[0]
    columns = start + tl.arange(0, T.own)
    columns_seen = visible(call.keys, site.keys, columns, V.key_mask)
    k = load_block(call.k, site, start, columns_seen, 0, V.qk, True, V)
    v = load_block(call.v, site, start, columns_seen, 0, V.v, True, V)
    units = gradient_units(call, buffers[0], site, V)
    unit = product_unit(call, call.q, call.k, site, V)
    rate = logit_rate(unit, V)
    key = dropout_key(call, site, V)
    route = walk(site, start, T.own, T.other, True, V)

    grad_k = zero_accumulator(T.own, T.qk_slice)
    grad_v = zero_accumulator(T.own, T.v_slice)
    first_step, last_step = stretch_of(route, stretch, stretches)
    if first_step < last_step:  # as in the forward pass
        for step in tl.range(first_step, last_step, num_stages=T.pair_stages):
            query_start = visit_start(route, step, T.other, V.query_mask)
            rows = query_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.queries, site.queries, query_start, tl.arange(0, T.other), V.query_mask)
            q = load_block(call.q, site, query_start, seen, 0, V.qk, False, V)
            grad_out = load_block(buffers[0].out, site, query_start, seen, 0, V.v, False, V)
            peak, log_weight = load_softmax(call, site, rows, V)
            delta = tl.load(buffers[0].delta + row_offset(site, 1, V) + rows)
            bias = load_bias(call.bias, site, rows[None, :], columns[:, None], V)
            products, grad_weights = contract_turned(k, q), contract_turned(v, grad_out)
            logits, cap_slope = to_logits(products, unit, bias, call, site, rows[None, :], columns[:, None], V)
            if on_edge(route, query_start, T.other):
                logits = hide(logits, seen[None, :], site, rows[None, :], columns[:, None], V)
                peak, log_weight, delta = clear_rows(seen, peak, log_weight, delta)

            weights = weigh(logits, peak[None, :], rate, log_weight[None, :])
            grad_weights = drop(grad_weights, key, site, rows[None, :], columns[:, None], V)
            grad_scores = weights * (grad_weights * units.gain - delta[None, :]) * cap_slope
            if T.slices > 1:
                q = load_block(call.q, site, query_start, seen, first_k_channel, T.qk_slice, False, V)
                grad_out = load_block(buffers[0].out, site, query_start, seen, first_v_channel, T.v_slice, False, V)
            grad_v = accumulate(grad_v, drop(weights, key, site, rows[None, :], columns[:, None], V), grad_out)
            grad_k = accumulate(grad_k, grad_scores, q)

    query_unit = unit_of(call.q, site, False, V) * call.scale
    grad_k = [tl.where(columns_seen[:, None], chunk, 0.0) * query_unit * units.logits for chunk in grad_k]
    grad_v = [tl.where(columns_seen[:, None], chunk, 0.0) * units.grad_v for chunk in grad_v]
    earlier_rows = stretch_offset(site, stretch, V)
    store_result(buffers[1] + earlier_rows * V.qk.dim, site, columns, grad_k, first_k_channel, T.qk_slice, True)
    store_result(buffers[2] + earlier_rows * V.v.dim, site, columns, grad_v, first_v_channel, T.v_slice, True)


@triton.jit(do_not_specialize=["programs"])
def attention_key_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, dk, dv and a number of stretches.

    Where keys are too few to fill the GPU, each stretch of the queries gets its own programs and its own dk and dv.
    """
    for_each_tile(_differentiate, programs, read_size(buffers[3]) * T.slices, call, buffers, True, V, T)
