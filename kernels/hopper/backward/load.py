"""The loading warp of the backward kernel."""

from ...arguments import Call
from ...parts.scales import Gradient
from ...parts.sequences import visit_start
from ..blocks import fetch, fetch_vectors, in_slot, matrix_index
from ..dialect import gl, gluon, tma_load
from ..ring import claim
from ..schedule import Work, round_count, take_item
from .shared import KEYS, ROWS, Buffers, plan_tile


@gluon.jit
def load(call: Call, gradient: Gradient, work: Work, sources: gl.tuple, buffers: Buffers, V: gl.constexpr) -> None:
    q_source, k_source, v_source, grad_source, bias_source, vector_sources = sources
    token_bytes: gl.constexpr = (V.qk.width + V.v.width) * 2
    bias_bytes: gl.constexpr = bias_source.block_type.nbytes if V.bias.present else 0
    key_count, count = 0, 0
    for turn in range(round_count(work)):
        item = take_item(call, work, turn, KEYS, True, V)
        seq = item.seq
        for tile in range(item.first, item.last):
            start, route, first, last = plan_tile(item, work, tile, V)
            if first < last:
                slot, arrival = claim(buffers.key_ring, key_count, KEYS * token_bytes)
                k, v, token = in_slot(buffers.k, slot), in_slot(buffers.v, slot), seq.keys.origin + start
                fetch(k_source, matrix_index(call.k, seq, seq.kv_head), token, arrival, k, V.qk)
                fetch(v_source, matrix_index(call.v, seq, seq.kv_head), token, arrival, v, V.v)
                key_count += 1
            for step in range(first, last):
                row = visit_start(route, step, ROWS, V.query_mask)
                slot, arrival = claim(buffers.query_ring, count, ROWS * (token_bytes + 12) + bias_bytes)
                q, grad_out = in_slot(buffers.q, slot), in_slot(buffers.grad_out, slot)
                token = seq.queries.origin + row
                fetch(q_source, matrix_index(call.q, seq, seq.head), token, arrival, q, V.qk)
                fetch(grad_source, matrix_index(gradient.out, seq, seq.head), token, arrival, grad_out, V.v)
                fetch_vectors(vector_sources, seq, row, arrival, buffers.vectors, slot, V)
                if V.bias.present:
                    corner = matrix_index(call.bias, seq, seq.head) + (row, start)
                    tma_load(bias_source, corner, arrival, buffers.bias.index(slot))
                count += 1
