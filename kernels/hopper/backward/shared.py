"""What the roles of the backward kernel agree on."""

from typing import NamedTuple

from ...arguments import read_size
from ...parts.sequences import split_of, walk
from .. import tiles
from ..dialect import gl, gluon
from ..ring import Ring
from ..schedule import Item, Work, tile_start

KEYS = gl.constexpr(tiles.KEY_TILE)
ROWS = gl.constexpr(tiles.ROWS)  # queries in a step, and keys to a warpgroup


class Results(NamedTuple):
    grad_q: gl.tensor  # not written where dq is summed in global memory
    grad_k: gl.tensor
    grad_v: gl.tensor
    head_stats: gl.tensor  # an input: see `note_at`


class Buffers(NamedTuple):
    k: gl.tuple
    v: gl.tuple
    key_ring: Ring
    q: gl.tuple
    grad_out: gl.tuple
    bias: gl.tensor
    vectors: gl.tensor  # three to a slot: peak, log-weight and delta
    query_ring: Ring
    grad_scores: gl.tensor
    score_ring: Ring
    centred_k: gl.tuple
    grad_q: gl.tuple


@gluon.jit
def plan_tile(item: Item, work: Work, turn: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The tile's first key, its walk over the queries, and this item's first and last step on that walk."""
    start = tile_start(item, turn, KEYS, V)
    route = walk(item.seq, start, KEYS, ROWS, True, V)
    first, last = split_of(route, item.split, read_size(work.splits))
    return start, route, first, last


@gluon.jit
def opaque_zero(count: gl.tensor) -> gl.tensor:
    """A compiler that knew the slot was always 0 would hold each matmul's addresses in registers over the loop."""
    return count >> 30
