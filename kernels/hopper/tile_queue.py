"""The queue in shared memory through which the loading warp tells the warpgroups their next tile.

Finding a tile's sample, head and padding takes integer divisions and loads from global memory. The loading warp does
that ahead of time, so the warpgroups only read a few words.
"""

from typing import NamedTuple

from ..arguments import Call
from ..parts.sequences import SeqInfo, Span, read_sizes, read_span
from ..parts.walk import Walk, walk
from .dialect import barrier, gl, gluon, mbarrier
from .layouts import plain_layout
from .ring import Ring, new_ring, receive, release, reserve, stage_of

_STAGES = gl.constexpr(2)
_TILE_WORDS = gl.constexpr(8)  # then come the queries' span and the keys', where they are not the whole length
_SPAN_WORDS = gl.constexpr(7)


class WorkTile(NamedTuple):
    seq: SeqInfo
    start: gl.tensor  # its first token
    route: Walk
    split: gl.tensor
    first: gl.tensor  # this program takes the steps [first, last) of the route
    last: gl.tensor
    flags: gl.tensor  # the head's; see `parts.head_stats`


class TileQueue(NamedTuple):
    words: gl.shared_memory_descriptor
    ring: Ring


@gluon.jit
def new_queue(READERS: gl.constexpr, V: gl.constexpr) -> TileQueue:
    both: gl.constexpr = V.packed or (V.query_mask and V.key_mask)
    words: gl.constexpr = 32 if both else 16 if V.query_mask or V.key_mask else 8
    return TileQueue(gl.allocate_shared_memory(gl.int32, [_STAGES, words], plain_layout()), new_ring(_STAGES, READERS))


@gluon.jit
def _post(queue: TileQueue, count: gl.tensor, fields: gl.tuple) -> None:
    lanes = gl.arange(0, queue.words.shape[1], gl.BlockedLayout([1], [32], [1], [0]))
    words = lanes * 0
    for index in gl.static_range(len(fields)):
        words = gl.where(lanes == index, fields[index].to(gl.int32, bitcast=True), words)
    stage = reserve(queue.ring, count)
    queue.words.index(stage).store(words)
    barrier()
    mbarrier.arrive(queue.ring.filled.index(stage))


@gluon.jit
def _span_fields(span: Span) -> gl.tuple:
    return span.origin, span.length, span.first, span.gap_start, span.gap_end, span.end, span.validity


@gluon.jit
def post_tile(queue: TileQueue, count: gl.tensor, tile: WorkTile, V: gl.constexpr) -> None:
    seq = tile.seq
    fields = (tile.start, seq.sample, seq.head, seq.kv_head, tile.split, tile.first, tile.last, tile.flags)
    if V.packed or V.query_mask:
        fields += _span_fields(seq.queries)
    if V.packed or V.key_mask:
        fields += _span_fields(seq.keys)
    _post(queue, count, fields)


@gluon.jit
def post_end(queue: TileQueue, count: gl.tensor) -> None:
    _post(queue, count, (gl.cast(-1, gl.int32),))


@gluon.jit
def _read(queue: TileQueue, stage: gl.tensor) -> gl.tensor:
    return queue.words.index(stage).load(gl.BlockedLayout([queue.words.shape[1]], [32], [gl.num_warps()], [0]))


@gluon.jit
def _fields(words: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """As scalars. Every thread holds every word, so the sums cost nothing."""
    fields = ()
    for index in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(gl.arange(0, words.shape[0], words.type.layout) == FIRST + index, words, 0), 0),)
    return fields


@gluon.jit
def _posted_span(words: gl.tensor, FIRST: gl.constexpr, whole: Span, V: gl.constexpr) -> Span:
    origin, length, first, gap_start, gap_end, end, validity = _fields(words, FIRST, _SPAN_WORDS)
    if not V.packed:  # constants, which take no registers
        origin, length = whole.origin, whole.length
    return Span(
        origin, length, first, gap_start, gap_end, end, validity.to(gl.float32, bitcast=True), whole.keep_offset
    )


@gluon.jit
def has_tile(queue: TileQueue, count: gl.tensor) -> gl.tensor:
    """Wait until the loading warp has found the next tile, or that there is none."""
    return _fields(_read(queue, receive(queue.ring, count)), 0, 1)[0] >= 0


@gluon.jit
def take_tile(
    call: Call,
    queue: TileQueue,
    count: gl.tensor,
    OWN: gl.constexpr,
    OTHER: gl.constexpr,
    OF_KEYS: gl.constexpr,
    V: gl.constexpr,
) -> WorkTile:
    """The tile that `has_tile` announced. The sizes are those of `walk`."""
    words = _read(queue, stage_of(queue.ring, count))
    release(queue.ring, count)
    start, sample, head, kv_head, split, first, last, flags = _fields(words, 0, _TILE_WORDS)
    sizes = read_sizes(call.sizes)
    queries = read_span(call.queries, sample, sizes.q_len, False, False)
    keys = read_span(call.keys, sample, sizes.k_len, False, False)
    if V.packed or V.query_mask:
        queries = _posted_span(words, _TILE_WORDS, queries, V)
    if V.packed or V.key_mask:
        keys = _posted_span(words, _TILE_WORDS + (_SPAN_WORDS if V.packed or V.query_mask else 0), keys, V)
    batch = gl.cast(0, gl.int32) if V.packed else sample
    diagonal = (keys.length - queries.length) * sizes.rules.bottom_right
    outer, inner = batch // sizes.inner, batch % sizes.inner
    seq = SeqInfo(sizes, sample, batch, outer, inner, head, kv_head, queries, keys, diagonal)
    return WorkTile(seq, start, walk(call, seq, start, OWN, OTHER, OF_KEYS, V), split, first, last, flags)
