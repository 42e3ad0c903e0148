"""The loading warp and its buffers: a tile of k and v, and the tiles of q and dO that stream past it."""

from typing import NamedTuple

from ...arguments import Call
from ...parts.operands import row_stride, token_at
from ...parts.sequences import SeqInfo
from ...parts.walk import visit_start
from .. import tiles
from ..blocks import fetch, fetch_vectors, in_stage, matrix_index, new_stages, new_tiles
from ..dialect import gl, gluon, tma_load
from ..layouts import vector_layout
from ..ptx import prefetch_rows
from ..ring import Ring, claim, new_ring
from ..schedule import for_each_tile
from ..tile_queue import TileQueue, WorkTile, new_queue

ROWS = gl.constexpr(tiles.ROWS)  # queries in a step, and keys in a block


class Buffers(NamedTuple):
    """k, v and the bias have `T.key_blocks` blocks in each stage."""

    k: gl.tuple
    v: gl.tuple
    key_ring: Ring
    q: gl.tuple
    grad_out: gl.tuple
    bias: gl.tensor
    vectors: gl.tensor  # three in each stage: the row maxima, log-weights and deltas
    query_ring: Ring
    queue: TileQueue


@gluon.jit
def new_buffers(DTYPE: gl.constexpr, bias: gl.tensor, ROLES: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> Buffers:
    """`ROLES` warpgroups follow the tiles and read k, and two of them read the queries."""
    q = new_stages(DTYPE, T.stages, ROWS, V.qk)
    return Buffers(
        new_stages(DTYPE, T.key_stages * T.key_blocks, ROWS, V.qk),
        new_stages(DTYPE, T.key_stages * T.key_blocks, ROWS, V.v),
        new_ring(T.key_stages, ROLES),
        q,
        new_stages(DTYPE, T.stages, ROWS, V.v),
        new_tiles(bias.dtype, T.stages * T.key_blocks, ROWS, ROWS) if V.bias.present else q[0],
        gl.allocate_shared_memory(gl.float32, [3 * T.stages, ROWS], vector_layout()),
        new_ring(T.stages, 2),
        new_queue(ROLES + T.upkeep, V),
    )


@gluon.jit
def steps_of(tile: WorkTile, T: gl.constexpr) -> gl.tuple:
    """The range of a tile's steps, over all the query heads that it serves."""
    return tile.first * T.members, tile.last * T.members


@gluon.jit
def queries_at(tile: WorkTile, step: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """A step's query head, and its first query.

    The order keeps a head's programs on the same queries at the same time, so that they find them and their sums in the
    L2 cache. The heads of a group take turns at each step. Under a causal mask all walks end on the last query, so the
    long tile of a pair walks backwards from there, and the short one then sets out where the others are.
    """
    seq, step = tile.seq, step.to(gl.uint32)
    place, head = (step // T.members).to(gl.int32), seq.head + (step % T.members).to(gl.int32)
    if T.paired:
        is_long = 2 * tile.route.count * ROWS > seq.queries.length
        place = gl.where(is_long, tile.first + tile.last - 1 - place, place)
    seq = SeqInfo(
        seq.sizes, seq.sample, seq.batch, seq.outer, seq.inner, head, seq.kv_head, seq.queries, seq.keys, seq.diagonal
    )
    return seq, visit_start(tile.route, place, ROWS, V.query_mask)


@gluon.jit
def opaque_zero(count: gl.tensor) -> gl.tensor:
    """A compiler that knew the stage was always 0 would hold each matmul's addresses in registers over the loop."""
    return count >> 30


@gluon.jit
def _load_tile(
    call: Call,
    tile: WorkTile,
    context: gl.tuple,
    key_count: gl.tensor,
    count: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    sources, gradient, buffers = context
    q_source, k_source, v_source, grad_source, bias_source, vector_sources = sources
    token_bytes: gl.constexpr = (V.qk.width + V.v.width) * 2
    bias_bytes: gl.constexpr = T.key_blocks * bias_source.block_type.nbytes if V.bias.present else 0
    if T.key_stages == 1 and not T.keys_in_registers:  # the load below has to wait for the last tile's end
        count_of_keys = gl.minimum(T.key_blocks * ROWS, tile.seq.keys.length - tile.start)
        prefetch_rows(token_at(call.k, tile.seq, tile.start, True), row_stride(call.k), count_of_keys, V.qk.dim)
        prefetch_rows(token_at(call.v, tile.seq, tile.start, True), row_stride(call.v), count_of_keys, V.v.dim)
    stage, arrival = claim(buffers.key_ring, key_count, T.key_blocks * ROWS * token_bytes)
    for block in gl.static_range(T.key_blocks):
        token, place = tile.seq.keys.origin + tile.start + block * ROWS, stage * T.key_blocks + block
        k, v = in_stage(buffers.k, place), in_stage(buffers.v, place)
        fetch(k_source, matrix_index(call.k, tile.seq, tile.seq.kv_head), token, arrival, k, V.qk)
        fetch(v_source, matrix_index(call.v, tile.seq, tile.seq.kv_head), token, arrival, v, V.v)
    first_step, last_step = steps_of(tile, T)
    for step in range(first_step, last_step):
        seq, row = queries_at(tile, step, V, T)
        stage, arrival = claim(buffers.query_ring, count, ROWS * (token_bytes + 3 * 4) + bias_bytes)
        q, grad_out = in_stage(buffers.q, stage), in_stage(buffers.grad_out, stage)
        fetch(q_source, matrix_index(call.q, seq, seq.head), seq.queries.origin + row, arrival, q, V.qk)
        grad_matrix = matrix_index(gradient.out, seq, seq.head)
        fetch(grad_source, grad_matrix, seq.queries.origin + row, arrival, grad_out, V.v)
        fetch_vectors(vector_sources, seq, row, arrival, buffers.vectors, stage, V)
        if V.bias.present:
            for block in gl.static_range(T.key_blocks):
                corner = matrix_index(call.bias, seq, seq.head) + (row, tile.start + block * ROWS)
                tma_load(bias_source, corner, arrival, buffers.bias.index(stage * T.key_blocks + block))
        count += 1
    return count


@gluon.jit
def load(shared: gl.tuple, own: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    call, gradient, _, buffers, _ = shared
    work, sources = own
    context = (sources, gradient, buffers)
    for_each_tile(_load_tile, call, work, buffers.queue, context, T.key_blocks * ROWS, ROWS, True, T.members, V, T)
