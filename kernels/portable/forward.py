"""The forward pass: a tile of queries walks over the keys with a running softmax."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.dropout import drop, dropout_key
from ..parts.residual import residual_of
from ..parts.rows import store_softmax
from ..parts.scales import keep_rate, normalise, product_unit, unit_of, validity
from ..parts.scores import finite_peak, hide, load_bias, logit_rate, to_logits, weigh
from ..parts.sequences import Site, on_edge, visible, visible_in_tile, visit_start, walk
from .blocks import accumulate, contract, load_block, store_result, zero_accumulator
from .schedule import for_each_tile


@triton.jit
def _attend(
    call: Call, buffers: tl.tuple, site: Site, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, site.queries, rows, V.query_mask)
    first_channel = share * T.v_slice.widths[0]
    q = load_block(call.q, site, start, rows_seen, 0, V.qk, False, V)
    unit = product_unit(call, call.q, call.k, site, V)
    rate = logit_rate(unit, V)
    key = dropout_key(call, site, V)
    route = walk(site, start, T.own, T.other, False, V)

    peak = tl.full([T.own], float("-inf"), tl.float32)
    total = tl.zeros([T.own], tl.float32)
    out = zero_accumulator(T.own, T.v_slice)
    if route.count > 0:  # a path around the loop can make ptxas run its matmuls one at a time
        for step in tl.range(route.count, num_stages=T.pair_stages):
            key_start = visit_start(route, step, T.other, V.key_mask)
            columns = key_start + tl.arange(0, T.other)
            seen = visible_in_tile(call.keys, site.keys, key_start, tl.arange(0, T.other), V.key_mask)
            k = load_block(call.k, site, key_start, seen, 0, V.qk, True, V)
            bias = load_bias(call.bias, site, rows[:, None], columns[None, :], V)
            logits = to_logits(contract(q, k), unit, bias, call, site, rows[:, None], columns[None, :], V)[0]
            if on_edge(route, key_start, T.other):
                logits = hide(logits, seen[None, :], site, rows[:, None], columns[None, :], V)

            new_peak = tl.maximum(peak, tl.max(logits, 1))
            fade = tl.exp2((peak - finite_peak(new_peak)) * rate)
            weights = weigh(logits, finite_peak(new_peak)[:, None], rate, V.weight_shift * 1.0)
            peak = new_peak
            total = total * fade + tl.sum(weights, 1)
            weights = drop(weights, key, site, rows[:, None], columns[None, :], V)
            v = load_block(call.v, site, key_start, seen, first_channel, T.v_slice, True, V)
            out = accumulate([chunk * fade[:, None] for chunk in out], weights, v)

    live = rows_seen & (total != 0)
    share_of_total = 1.0 / (tl.where(live, total, 1.0) * keep_rate(call, V))
    out_unit = unit_of(call.v, site, True, V) * validity(site)
    out = [normalise(chunk, live[:, None], share_of_total[:, None], out_unit, V) for chunk in out]
    store_result(buffers[0], site, rows, out, first_channel, T.v_slice, False)
    if V.residual:
        residual = [residual_of(chunk, buffers[0].dtype.element_ty) for chunk in out]
        store_result(call.residual, site, rows, residual, first_channel, T.v_slice, False)
    if share == 0:
        store_softmax(call, buffers[1], site, rows, live, peak, total, rate, V)


@triton.jit(do_not_specialize=["programs"])
def attention_forward(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are out and lse."""
    for_each_tile(_attend, programs, T.slices, call, buffers, False, V, T)
