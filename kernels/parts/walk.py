"""Which tiles of the other side a tile of queries or keys has to visit, and which of those need masking."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call
from .mask_rules import reach
from .sequences import SeqInfo
from .sparse import BLOCK, listed_before, table_row


class Walk(NamedTuple):
    """The loop of a tile of queries over the tiles of keys that it can see, or of a tile of keys over the queries."""

    first: tl.tensor  # in tiles, like the next three
    count: tl.tensor
    skip_from: tl.tensor  # `skip` tiles from here on lie wholly in a gap of padding, and are not counted
    skip: tl.tensor
    solid_start: tl.tensor  # every token of the tile sees all of [solid_start, solid_end), unless `has_holes`
    solid_end: tl.tensor
    has_holes: tl.tensor  # whether the other side has padding between its visible tokens
    blocks: tl.tensor  # under a sparse mask, a pointer to the blocks to visit, which replace `first` and the skip


@triton.jit
def walk(
    call: Call,
    seq: SeqInfo,
    start: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    OF_KEYS: tl.constexpr,
    V: tl.constexpr,
) -> Walk:
    """For the tile of `OWN` queries (keys if `OF_KEYS`) at `start`, over the other side's tiles of `OTHER` tokens."""
    own = seq.keys if OF_KEYS else seq.queries
    other = seq.queries if OF_KEYS else seq.keys
    own_start, own_end = tl.maximum(start, own.first), tl.minimum(start + OWN, own.end)
    low, high, solid_start, solid_end = other.first, other.end, other.first, other.end
    if V.window:
        own_tokens = (own_start, own_end)
        low, high, solid_start, solid_end = reach(seq.sizes.rules, seq.diagonal, own_tokens, (low, high), OF_KEYS)
    in_gap = (own_start >= own.gap_start) & (own_end <= own.gap_end)
    first, last = low // OTHER, (high + (OTHER - 1)) // OTHER
    skip_from = tl.maximum((other.gap_start + (OTHER - 1)) // OTHER, first)
    skip = tl.maximum(tl.minimum(other.gap_end // OTHER, last) - skip_from, 0)
    count = tl.where((own_start >= own_end) | in_gap | (low >= high), 0, last - first - skip)
    if V.sparse:
        row = table_row(call, seq, start, OF_KEYS)
        blocks, listed = row + 1, tl.load(row)
        if V.window or (V.query_mask if OF_KEYS else V.key_mask):
            too_early = listed_before(blocks, listed, low // BLOCK)
            listed = listed_before(blocks, listed, (high + (BLOCK - 1)) // BLOCK) - too_early
            blocks += too_early
        count = tl.where(count > 0, listed * (BLOCK // OTHER), 0)
    else:
        blocks = first  # never read
    return Walk(first, count, skip_from, skip, solid_start, solid_end, other.gap_start < other.end, blocks)


@triton.jit
def split_of(route: Walk, split: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """The steps [first, last) of a walk that fall to one of the `splits` programs that share it."""
    steps = (route.count + splits - 1) // splits
    return split * steps, tl.minimum(split * steps + steps, route.count)


@triton.jit
def visit_start(route: Walk, step: tl.tensor, TILE: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    if route.blocks.dtype.is_ptr():
        tiles_per_block: tl.constexpr = BLOCK // TILE
        slot = step // tiles_per_block
        tile = (tl.load(route.blocks + slot) - slot) * tiles_per_block + step
    else:
        tile = route.first + step
        if MASKED:
            tile += tl.where(tile >= route.skip_from, route.skip, 0)
    return tile * TILE


@triton.jit
def on_edge(route: Walk, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether padding or a mask rule may hide some pair in the tile."""
    return (start < route.solid_start) | (start + TILE > route.solid_end) | route.has_holes
