"""dbias: a program keeps one tile of the bias and its gradient on chip, and loops over all that share it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, read_size
from ..parts.dropout import drop, dropout_state
from ..parts.rows import load_softmax, row_offset
from ..parts.scales import Gradient, gradient_scales, product_scale
from ..parts.score_grads import load_anchor, score_grads
from ..parts.scores import hide, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import (
    SeqInfo,
    last_segment,
    later_seq,
    read_sizes,
    runs_here,
    seq_info,
    visible_in_tile,
)
from ..parts.sparse import hide_sparse
from .blocks import contract, load_block


class BiasShape(NamedTuple):
    """The bias's own sizes, and the programs that share each of its tiles. Each multiplied by ALIGNMENT."""

    outer: int
    inner: int
    heads: int
    splits: int


@triton.jit
def _add_sample(
    total: tl.tensor,
    bias: tl.tensor,
    call: Call,
    gradient: Gradient,
    seq: SeqInfo,
    query_start: tl.tensor,
    key_start: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    query_start, key_start = query_start - seq.queries.origin, key_start - seq.keys.origin
    rows, columns = query_start + tl.arange(0, T.own), key_start + tl.arange(0, T.other)
    # No matmul follows dS here, so hidden tokens may be loaded as they are, and the loads needn't wait for masks.
    rows_exist = (rows >= 0) & (rows < seq.queries.length)
    columns_exist = (columns >= 0) & (columns < seq.keys.length)
    q = load_block(call.q, seq, query_start, rows_exist, 0, V.qk, False, V)
    k = load_block(call.k, seq, key_start, columns_exist, 0, V.qk, True, V)
    grad_out = load_block(gradient.out, seq, query_start, rows_exist, 0, V.v, False, V)
    v = load_block(call.v, seq, key_start, columns_exist, 0, V.v, True, V)
    stored_rows = tl.maximum(rows, 0) if V.packed else rows
    row_max, log_weight = load_softmax(call, seq, stored_rows, V)
    delta = tl.load(gradient.delta + row_offset(seq, 1, V) + stored_rows)
    anchor = load_anchor(gradient, seq, stored_rows, V)
    seen = visible_in_tile(call.keys, seq.keys, key_start, tl.arange(0, T.other), V.key_mask)
    live = rows_exist & (log_weight != float("-inf")) & runs_here(call, seq, V)

    scale = product_scale(call, call.q, call.k, seq, V)
    scales = gradient_scales(call, gradient, seq, V)
    products, grad_weights = contract(q, k), contract(grad_out, v)
    logits = to_logits(products, scale, bias, call, seq, rows[:, None], columns[None, :], V)[0]
    if V.sparse:
        steps = (tl.arange(0, T.own), tl.arange(0, T.other))
        logits = hide_sparse(logits, call, seq, (query_start, key_start), steps, False)
    if V.window:
        logits = hide(logits, seen[None, :], seq, rows[:, None], columns[None, :], V)
    weights = weigh(logits, row_max[:, None], log2_scale(scale, V), log_weight[:, None], V)
    grad_weights = drop(grad_weights, dropout_state(call, seq, V), seq, rows[:, None], columns[None, :], V)
    gain, delta = scales.gain * scales.logits, delta * scales.logits
    grad_logits = score_grads(weights, grad_weights, gain, anchor[:, None], delta[:, None], V)
    return tl.where(live[:, None] & seen[None, :], total + grad_logits, total)


@triton.jit
def _pick(index: tl.tensor, count: tl.tensor) -> tl.tuple:
    return index % count, index // count


@triton.jit
def _differentiate(
    program: tl.tensor,
    call: Call,
    gradient: Gradient,
    grad_bias: tl.tensor,
    shape: BiasShape,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    sizes = read_sizes(call.sizes)
    query_tiles, key_tiles = tl.cdiv(sizes.q_len, T.own), tl.cdiv(sizes.k_len, T.other)
    outers = tl.cast(1, tl.int32) if V.packed else sizes.samples // sizes.inner
    own_outers, own_inners, own_heads = read_size(shape.outer), read_size(shape.inner), read_size(shape.heads)
    own_query_tiles = query_tiles if V.bias.by_query else tl.cast(1, tl.int32)
    own_key_tiles = key_tiles if V.bias.by_key else tl.cast(1, tl.int32)

    # Along each axis either the program's index or the loop's is always 0, so their sum is the coordinate.
    key_tile, program = _pick(program, own_key_tiles)
    query_tile, program = _pick(program, own_query_tiles)
    head, program = _pick(program, own_heads)
    inner, program = _pick(program, own_inners)
    outer, split = _pick(program, own_outers)
    steps = tl.cdiv(sizes.inner // own_inners, read_size(shape.splits))
    first_inner = inner + split * steps
    last_inner = tl.minimum(first_inner + steps, sizes.inner)
    shared_key_tiles, shared_query_tiles = key_tiles // own_key_tiles, query_tiles // own_query_tiles
    shared_heads = sizes.heads // own_heads

    total = tl.zeros([T.own, T.other], tl.float32)
    for shared in range(shared_key_tiles * shared_query_tiles * shared_heads * (outers // own_outers)):
        more_key_tiles, rest = _pick(tl.cast(shared, tl.int32), shared_key_tiles)
        more_query_tiles, rest = _pick(rest, shared_query_tiles)
        more_heads, more_outers = _pick(rest, shared_heads)
        query_start, key_start = (query_tile + more_query_tiles) * T.own, (key_tile + more_key_tiles) * T.other
        if V.packed:
            first = last_segment(call.queries, sizes.samples, query_start, 1, 0)
            last = last_segment(call.queries, sizes.samples, query_start + (T.own - 1), 1, 0) + 1
        else:
            first = (outer + more_outers) * sizes.inner + first_inner
            last = first + last_inner - first_inner
        anchor = seq_info(call, sizes, tl.minimum(first, sizes.samples - 1), head + more_heads, V)
        bias_rows = query_start - anchor.queries.origin + tl.arange(0, T.own)[:, None]
        bias_columns = key_start - anchor.keys.origin + tl.arange(0, T.other)[None, :]
        bias = load_bias(call.bias, anchor, bias_rows, bias_columns, V)
        for sample in tl.range(first, last, num_stages=T.pair_stages):
            seq = later_seq(call, anchor, tl.cast(sample, tl.int32), V)
            total = _add_sample(total, bias, call, gradient, seq, query_start, key_start, V, T)

    rows, columns = query_tile * T.own + tl.arange(0, T.own), key_tile * T.other + tl.arange(0, T.other)
    height = sizes.q_len if V.bias.by_query else 1
    width = sizes.k_len if V.bias.by_key else 1
    if not V.bias.by_query:
        total, rows = tl.sum(total, 0, keep_dims=True), tl.arange(0, 1)
    if not V.bias.by_key:
        total, columns = tl.sum(total, 1, keep_dims=True), tl.arange(0, 1)
    matrix = (outer.to(tl.int64) * own_inners + inner) * own_heads + head
    pointers = grad_bias + (matrix * height + rows[:, None]) * width + columns[None, :]
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    if grad_bias.dtype.element_ty.is_fp32():
        tl.atomic_add(pointers, total, mask=inside, sem="relaxed")
    else:
        tl.store(pointers, total, mask=inside)


@triton.jit(do_not_specialize=["programs"])
def attention_bias_grad(call: Call, buffers: tl.tuple, programs: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> None:
    """`buffers` are the Gradient, the target of `bias_grad_sums` and the BiasShape. One split is bit-exact."""
    if V.auto and V.parts == 2:
        wanted = tl.where(tl.load(call.hi_lo) != 0, programs, 0)
        for program in range(tl.program_id(0), wanted, tl.num_programs(0)):
            _differentiate(tl.cast(program, tl.int32), call, buffers[0], buffers[1], buffers[2], V, T)
    else:
        _differentiate(tl.program_id(0), call, buffers[0], buffers[1], buffers[2], V, T)
