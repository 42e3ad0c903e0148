"""The forward-mode derivative: with dS the logits' tangent, dO = (P * dS) @ v + P @ dv - rowsum(P * dS) * O."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, View
from ..parts.dropout import drop, dropout_key
from ..parts.rows import load_softmax, lse_offset
from ..parts.scales import TINY, keep_rate, longest_row, product_unit, unit_of, validity
from ..parts.scores import hide, load_bias, logit_rate, to_logits, weigh
from ..parts.sequences import Site, visible, visible_in_tile, visit_start, walk
from .blocks import accumulate, chunk_channels, contract, load_block, load_output, store_result, zero_accumulator
from .schedule import for_each_tile


class Tangents(NamedTuple):
    q: View
    k: View
    v: View
    bias: View | None
    bias_peak: tl.tensor  # the largest magnitude in `bias`


@triton.jit
def _logit_bound(call: Call, tangents: Tangents, site: Site, V: tl.constexpr) -> tl.tensor:
    """What P * dS is divided by, to keep it within the range of fp16."""
    if V.scaled:
        through_q = longest_row(tangents.q, site, False, V) * longest_row(call.k, site, True, V)
        through_k = longest_row(call.q, site, False, V) * longest_row(tangents.k, site, True, V)
        bound = through_q * product_unit(call, tangents.q, call.k, site, V)
        bound += through_k * product_unit(call, call.q, tangents.k, site, V)
        if V.bias.present:
            bound += tl.load(tangents.bias_peak)
        bound = tl.maximum(bound, TINY)
    else:
        bound = tl.cast(2.0**V.weight_shift, tl.float32)
    return bound


@triton.jit
def _push_forward(
    call: Call, buffers: tl.tuple, site: Site, start: tl.tensor, share: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    rows = start + tl.arange(0, T.own)
    rows_seen = visible(call.queries, site.queries, rows, V.query_mask)
    first_channel = share * T.v_slice.widths[0]
    q = load_block(call.q, site, start, rows_seen, 0, V.qk, False, V)
    q_dot = load_block(buffers[0].q, site, start, rows_seen, 0, V.qk, False, V)
    peak, log_weight = load_softmax(call, site, rows, V)
    unit = product_unit(call, call.q, call.k, site, V)
    bound = _logit_bound(call, buffers[0], site, V)
    q_dot_unit = product_unit(call, buffers[0].q, call.k, site, V) / bound
    k_dot_unit = product_unit(call, call.q, buffers[0].k, site, V) / bound
    key = dropout_key(call, site, V)
    route = walk(site, start, T.own, T.other, False, V)

    lse_dot = tl.zeros([T.own], tl.float32)
    through_logits = zero_accumulator(T.own, T.v_slice)
    through_values = zero_accumulator(T.own, T.v_slice)
    for step in tl.range(route.count, num_stages=T.pair_stages):
        key_start = visit_start(route, step, T.other, V.key_mask)
        columns = key_start + tl.arange(0, T.other)
        seen = visible_in_tile(call.keys, site.keys, key_start, tl.arange(0, T.other), V.key_mask)
        k = load_block(call.k, site, key_start, seen, 0, V.qk, True, V)
        bias = load_bias(call.bias, site, rows[:, None], columns[None, :], V)
        logits, cap_slope = to_logits(contract(q, k), unit, bias, call, site, rows[:, None], columns[None, :], V)
        logits = hide(logits, seen[None, :], site, rows[:, None], columns[None, :], V)
        weights = weigh(logits, peak[:, None], logit_rate(unit, V), log_weight[:, None])

        logits_dot = contract(q_dot, k) * q_dot_unit
        k_dot = load_block(buffers[0].k, site, key_start, seen, 0, V.qk, True, V)
        logits_dot = (logits_dot + contract(q, k_dot) * k_dot_unit) * cap_slope
        logits_dot += load_bias(buffers[0].bias, site, rows[:, None], columns[None, :], V) * (1.0 / bound)
        weighted = tl.where(weights == 0, 0.0, weights * logits_dot)
        lse_dot += tl.sum(weighted, 1)

        v = load_block(call.v, site, key_start, seen, first_channel, T.v_slice, True, V)
        weighted = drop(weighted, key, site, rows[:, None], columns[None, :], V)
        through_logits = accumulate(through_logits, weighted, v)
        v_dot = load_block(buffers[0].v, site, key_start, seen, first_channel, T.v_slice, True, V)
        weights = drop(weights, key, site, rows[:, None], columns[None, :], V)
        through_values = accumulate(through_values, weights, v_dot)

    weight_unit: tl.constexpr = 0.5**V.weight_shift
    live = rows_seen & (log_weight != float("-inf"))
    lse_dot = tl.where(live, lse_dot * weight_unit * bound, 0.0) * validity(site)
    chunks = ()
    for index in tl.static_range(len(through_logits)):
        chunk = through_logits[index] * (weight_unit * unit_of(call.v, site, True, V)) * bound
        chunk += through_values[index] * (weight_unit * unit_of(buffers[0].v, site, True, V))
        out = load_output(call, buffers[1], site, rows, live, chunk_channels(first_channel, index, T.v_slice), V)
        chunks += (tl.where(live[:, None], chunk / keep_rate(call, V), 0.0) - lse_dot[:, None] * out,)
    store_result(buffers[2], site, rows, chunks, first_channel, T.v_slice, False)
    if share == 0:
        tl.store(buffers[3] + lse_offset(site) + rows, lse_dot, mask=rows < site.queries.length)


@triton.jit(do_not_specialize=["programs"])
def attention_tangent(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Tangents, out, and the tangents of out and lse."""
    for_each_tile(_push_forward, programs, T.slices, call, buffers, False, V, T)
