"""What the forward and the dq kernel share: tiles of k and v, and of the bias, that stream past a tile of queries."""

from typing import NamedTuple

from ..arguments import Call
from ..parts.mask_rules import allows
from ..parts.scores import to_logits
from ..parts.sequences import SeqInfo
from ..parts.sparse import hide_sparse
from ..parts.walk import on_edge, visit_start
from . import tiles
from .blocks import clear_hidden, fetch, in_stage, matrix_index, new_stages, new_tiles, partly_hidden, visible_columns
from .dialect import gl, gluon, tma_load
from .layouts import product_layout
from .ptx import to_fp32
from .ring import Ring, claim, new_ring, stage_of
from .tile_queue import WorkTile

ROWS = gl.constexpr(tiles.ROWS)  # queries to a warpgroup
_SUMS = gl.constexpr(8)  # partial sums to a row: two in each of the threads that share it


class KeyStream(NamedTuple):
    k: gl.tuple
    v: gl.tuple
    bias: gl.tensor  # travels with k, and has a tile for each warpgroup in each stage
    k_ring: Ring
    v_ring: Ring


@gluon.jit
def new_stream(DTYPE: gl.constexpr, bias: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> KeyStream:
    k, v = new_stages(DTYPE, T.stages, T.keys, V.qk), new_stages(DTYPE, T.stages, T.keys, V.v)
    biases = new_tiles(bias.dtype, T.stages * T.groups, ROWS, T.keys) if V.bias.present else k[0]
    return KeyStream(k, v, biases, new_ring(T.stages, T.groups), new_ring(T.stages, T.groups))


@gluon.jit
def load_keys(
    call: Call, tile: WorkTile, sources: gl.tuple, stream: KeyStream, count: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Load every step of a tile of queries, and give the new count of steps. `sources` describe k, v and the bias."""
    k_source, v_source, bias_source = sources
    bias_bytes: gl.constexpr = T.groups * bias_source.block_type.nbytes if V.bias.present else 0
    seq = tile.seq
    for step in range(tile.route.count):
        column = seq.keys.origin + visit_start(tile.route, step, T.keys, V.key_mask)
        stage, arrival = claim(stream.k_ring, count, T.keys * V.qk.width * 2 + bias_bytes)
        fetch(k_source, matrix_index(call.k, seq, seq.kv_head), column, arrival, in_stage(stream.k, stage), V.qk)
        if V.bias.present:
            for group in gl.static_range(T.groups):
                corner = matrix_index(call.bias, seq, seq.head) + (tile.start + group * ROWS, column)
                tma_load(bias_source, corner, arrival, stream.bias.index(stage * T.groups + group))
        stage, arrival = claim(stream.v_ring, count, T.keys * V.v.width * 2)
        fetch(v_source, matrix_index(call.v, seq, seq.kv_head), column, arrival, in_stage(stream.v, stage), V.v)
        count += 1
    return count


@gluon.jit
def clear_padding(block: gl.tuple, call: Call, seq: SeqInfo, key_start: gl.tensor, V: gl.constexpr) -> None:
    """Zero the hidden keys of a block that weights will multiply. In a cast operand, the cast has done that."""
    if V.packed or (V.key_mask and not V.scaled):
        if partly_hidden(seq.keys, key_start, block[0].shape[0]):
            clear_hidden(block, call.keys, seq.keys, key_start, V.key_mask)


@gluon.jit
def bias_tile(stream: KeyStream, count: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    bias = gl.cast(0.0, gl.float32)
    if V.bias.present:
        bias = stream.bias.index(stage_of(stream.k_ring, count) * T.groups + GROUP).load(product_layout(T.keys))
    return bias


@gluon.jit
def positions(product: gl.tensor, query_start: gl.tensor, key_start: gl.tensor) -> gl.tuple:
    """Of its rows and columns, shaped to broadcast over it."""
    rows = query_start + gl.arange(0, ROWS, gl.SliceLayout(1, product.type.layout))
    columns = key_start + gl.arange(0, product.shape[1], gl.SliceLayout(0, product.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def masked_logits(
    products: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    call: Call,
    tile: WorkTile,
    starts: gl.tuple,
    V: gl.constexpr,
) -> gl.tensor:
    """`starts` are the first query and the first key."""
    seq, key_start = tile.seq, starts[1]
    rows, columns = positions(products, starts[0], key_start)
    steps = gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
    logits = to_logits(products, scale, to_fp32(bias), call, seq, rows, columns, V)[0]
    if V.sparse:
        row_steps = gl.arange(0, ROWS, gl.SliceLayout(1, products.type.layout))
        logits = hide_sparse(logits, call, seq, starts, (row_steps, steps), False)
    # Apart, since ptxas would compute both for the whole tile first, and spill the predicates.
    if V.window:
        if on_edge(tile.route, key_start, products.shape[1]):
            logits = gl.where(allows(seq.sizes.rules, seq.diagonal, rows, columns), logits, float("-inf"))
    if partly_hidden(seq.keys, key_start, products.shape[1]):
        seen = visible_columns(call.keys, seq.keys, key_start, steps, V.key_mask)
        logits = gl.where(seen[None, :], logits, float("-inf"))
    return logits


@gluon.jit
def zero_sums() -> gl.tensor:
    return gl.zeros([ROWS, _SUMS], gl.float32, product_layout(_SUMS))


@gluon.jit
def thread_sums(product: gl.tensor) -> gl.tensor:
    """Each thread's part of the row sums, which takes no shuffle. `row_sums` adds them up after the last step."""
    sums = gl.sum(product.reshape((ROWS, product.shape[1] // _SUMS, _SUMS)), 1)
    return gl.convert_layout(sums, product_layout(_SUMS), assert_trivial=True)


@gluon.jit
def row_sums(sums: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 1), LAYOUT, assert_trivial=True)
