"""From a warpgroup's sums to dk and dv."""

from ...arguments import Call
from ...parts.operands import key_norms_at, split_offset
from ...parts.scales import Gradient, GradientScales, scale_of
from ...parts.sequences import SeqInfo, with_key_heads
from ..dialect import barrier, fence_async_shared, gl, gluon, reinterpret, tma_store, tma_store_wait
from ..layouts import shared_layout
from ..results import store_result
from ..tile_queue import WorkTile


@gluon.jit
def _row_norms(chunks: gl.tuple) -> gl.tensor:
    squares = gl.sum(chunks[0] * chunks[0], 1)
    for index in gl.static_range(1, len(chunks)):
        squares += gl.convert_layout(gl.sum(chunks[index] * chunks[index], 1), squares.type.layout, assert_trivial=True)
    return gl.sqrt(squares)


@gluon.jit
def true_values(
    chunks: gl.tuple,
    call: Call,
    gradient: Gradient,
    seq: SeqInfo,
    start: gl.tensor,
    scales: GradientScales,
    OF_K: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Scale dk, or dv. If the gradient has `key_norms`, this fills them."""
    query_scale = scale_of(call.q, seq, False, V) * call.softmax_scale
    if gradient.key_norms is not None:
        norms = _row_norms(chunks) * query_scale * scales.logits if OF_K else _row_norms(chunks) * scales.grad_v
        keys = start + gl.arange(0, norms.shape[0], norms.type.layout)
        gl.store(key_norms_at(gradient.key_norms, seq, OF_K) + keys, norms, mask=keys < seq.keys.length)
    if not OF_K:
        chunks = [chunk * scales.grad_v for chunk in chunks]
    elif V.scaled:  # the product of these two may underflow
        chunks = [chunk * query_scale * scales.logits for chunk in chunks]
    else:
        chunks = [chunk * (query_scale * scales.logits) for chunk in chunks]
    return chunks


@gluon.jit
def store_gradient(
    result: gl.tensor,
    chunks: gl.tuple,
    tile: WorkTile,
    start: gl.tensor,
    CHANNELS: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    seq = with_key_heads(tile.seq) if T.members > 1 else tile.seq
    store_result(result + split_offset(seq, tile.split, V) * CHANNELS.dim, seq, start, chunks, CHANNELS, True)


@gluon.jit
def await_all_but_last_send() -> None:
    tma_store_wait(1)
    barrier()


@gluon.jit
def send_gradient(target: gl.tensor, chunk: gl.tensor, spare: gl.tensor, seq: SeqInfo, start: gl.tensor) -> None:
    """By TMA, through `spare` shared memory of the same size, which this warpgroup's last send must not be reading.

    A warpgroup's own stores would hold up the loads with which its next tile begins.
    """
    staging = reinterpret(spare, target.dtype, chunk.shape, shared_layout(chunk.shape[1], 16))
    await_all_but_last_send()
    staging.store(chunk.to(target.dtype))
    fence_async_shared()
    barrier()
    tma_store(target, [seq.batch, seq.kv_head, start, 0], staging)
