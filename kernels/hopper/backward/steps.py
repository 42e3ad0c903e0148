"""The steps of a warpgroup that owns a block of 64 keys. Its score tile is transposed, so that keys are the rows."""

from typing import NamedTuple

from ...arguments import Call
from ...parts.dropout import dropout_state
from ...parts.head_stats import HAS_ROW_MAXES
from ...parts.mask_rules import allows
from ...parts.rows import clear_rows
from ...parts.scales import product_scale
from ...parts.scores import log2_scale, to_logits, weigh
from ...parts.sequences import SeqInfo, visible_in_tile
from ...parts.sparse import hide_sparse
from ...parts.walk import on_edge
from ..blocks import clear_hidden, in_stage, partly_hidden, visible_columns
from ..dialect import barrier, fence_async_shared, gl, gluon
from ..layouts import product_layout
from ..ptx import column_positions, to_fp32
from ..tile_queue import WorkTile
from .query_stream import ROWS, Buffers, queries_at

ROW_MAX, LOG_WEIGHT, DELTA = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # the vectors of a stage


class Keys(NamedTuple):
    """A warpgroup's part of a tile, as one query head sees it."""

    tile: WorkTile
    seq: SeqInfo  # with that query head
    start: gl.tensor
    seen: gl.tensor
    scale: gl.tensor  # of the products
    rng: gl.tuple


@gluon.jit
def keys_for(call: Call, tile: WorkTile, start: gl.tensor, V: gl.constexpr) -> Keys:
    """As the tile's first query head sees them."""
    seq, steps = tile.seq, gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(ROWS)))
    seen = visible_in_tile(call.keys, seq.keys, start, steps, V.key_mask)[:, None]
    return Keys(tile, seq, start, seen, product_scale(call, call.q, call.k, seq, V), dropout_state(call, seq, V))


@gluon.jit
def keys_at(call: Call, keys: Keys, step: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """`keys` as a step's query head sees them, and its first query. Heads that share a tile share their scale."""
    seq, query_start = queries_at(keys.tile, step, V, T)
    rng = dropout_state(call, seq, V) if T.members > 1 else keys.rng
    return Keys(keys.tile, seq, keys.start, keys.seen, keys.scale, rng), query_start


@gluon.jit
def clear_values(call: Call, seq: SeqInfo, v: gl.tuple, start: gl.tensor, V: gl.constexpr) -> None:
    """A hidden k needs no clearing, since its scores are replaced."""
    if V.packed or (V.key_mask and not V.scaled):
        if partly_hidden(seq.keys, start, ROWS):
            clear_hidden(v, call.keys, seq.keys, start, V.key_mask)


@gluon.jit
def clear_queries(
    call: Call, seq: SeqInfo, buffers: Buffers, query_start: gl.tensor, stage: gl.tensor, V: gl.constexpr
) -> None:
    """Give the hidden queries of a stage no weight and no delta, and zero their q and dO."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    seen = visible_in_tile(call.queries, seq.queries, query_start, gl.arange(0, ROWS, layout), V.query_mask)
    vectors = [buffers.vectors.index(3 * stage + index) for index in (0, 1, 2)]
    cleared = clear_rows(seen, vectors[0].load(layout), vectors[1].load(layout), vectors[2].load(layout))
    for index in gl.static_range(3):
        vectors[index].store(cleared[index])
    if V.packed or (V.query_mask and not V.scaled):
        block = in_stage(buffers.q, stage) + in_stage(buffers.grad_out, stage)
        clear_hidden(block, call.queries, seq.queries, query_start, V.query_mask)
    else:
        fence_async_shared()
        barrier()


@gluon.jit
def vector(buffers: Buffers, stage: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return buffers.vectors.index(3 * stage + INDEX).load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]


@gluon.jit
def bias_tile(buffers: Buffers, stage: gl.tensor, BLOCK: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    bias = gl.cast(0.0, gl.float32)
    if V.bias.present:
        bias = buffers.bias.index(stage * T.key_blocks + BLOCK).permute((1, 0)).load(product_layout(ROWS))
    return bias


@gluon.jit
def softmax_weights(
    products: gl.tensor,
    bias: gl.tensor,
    log_weight: gl.tensor,
    call: Call,
    keys: Keys,
    buffers: Buffers,
    query_start: gl.tensor,
    stage: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """The step's weights, and the positions of its queries and keys."""
    seq, route = keys.seq, keys.tile.route
    steps = gl.arange(0, ROWS, gl.SliceLayout(0, products.type.layout))
    key_steps = gl.arange(0, ROWS, gl.SliceLayout(1, products.type.layout))
    rows, columns = column_positions(query_start, steps)[None, :], (keys.start + key_steps)[:, None]
    logits = to_logits(products, keys.scale, to_fp32(bias), call, seq, rows, columns, V)[0]
    if V.sparse:
        logits = hide_sparse(logits, call, seq, (keys.start, query_start), (key_steps, steps), True)
    has_row_maxes = keys.tile.flags & HAS_ROW_MAXES != 0
    if on_edge(route, query_start, ROWS) | partly_hidden(seq.keys, keys.start, ROWS) | has_row_maxes:
        if V.window:
            logits = gl.where(allows(seq.sizes.rules, seq.diagonal, rows, columns), logits, float("-inf"))
        if partly_hidden(seq.queries, query_start, ROWS):
            seen = visible_columns(call.queries, seq.queries, query_start, steps, V.query_mask)
            logits = gl.where(seen[None, :], logits, float("-inf"))
        if has_row_maxes:  # seldom, and shared memory is the bottleneck
            logits -= vector(buffers, stage, ROW_MAX)
        if partly_hidden(seq.keys, keys.start, ROWS):
            logits = gl.where(keys.seen, logits, float("-inf"))
    return weigh(logits, 0.0, log2_scale(keys.scale, V), log_weight, V), rows, columns
