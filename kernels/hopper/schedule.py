"""How persistent programs share the work. The loading warp and the warpgroups each follow the same schedule.

An item is a run of tiles of one sample and head, so that finding those is paid for once.
"""

from typing import NamedTuple

from ..arguments import Call, read_size
from ..parts.sequences import SeqInfo, locate, runs_here
from .dialect import gl, gluon


class Work(NamedTuple):
    """Each multiplied by ALIGNMENT."""

    items: int
    run: int  # tiles to an item
    splits: int  # items that share a run, each for a stretch of the other side


class Item(NamedTuple):
    seq: SeqInfo
    split: gl.tensor
    first: gl.tensor  # turns, which `tile_start` maps to tiles
    last: gl.tensor
    tiles: gl.tensor  # in the whole sample


@gluon.jit
def round_count(work: Work) -> gl.tensor:
    return gl.cdiv(read_size(work.items), gl.num_programs(0))


@gluon.jit
def take_item(
    call: Call, work: Work, turn: gl.tensor, TILE: gl.constexpr, OF_KEYS: gl.constexpr, V: gl.constexpr
) -> Item:
    # Programs shift by one each round, or a pattern of long and short items could always meet the same ones.
    index = turn * gl.num_programs(0) + (gl.program_id(0) + turn) % gl.num_programs(0)
    items, run, splits = read_size(work.items), read_size(work.run), read_size(work.splits)
    seq, start = locate(call, gl.minimum(index, items - 1) // splits, run * TILE, OF_KEYS, V)
    tiles = gl.cdiv(seq.keys.length if OF_KEYS else seq.queries.length, TILE)
    first = start // TILE
    last = gl.where((index < items) & runs_here(call, seq, V), gl.minimum(first + run, tiles), first)
    return Item(seq, index % splits, first, last, tiles)


@gluon.jit
def tile_start(item: Item, turn: gl.tensor, TILE: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Under a window, tiles come from the two ends in turn, so that every causal pair has the same work."""
    if V.window:
        turn = gl.where(turn & 1 == 0, turn >> 1, item.tiles - 1 - (turn >> 1))
    return turn * TILE
