"""How persistent programs share the tiles. Only the loading warp follows the schedule; see `tile_queue`.

An item is a run of tiles of one head, which one program takes. `balance.py` chooses the runs.
"""

from typing import Any, NamedTuple

from ..arguments import ALIGNMENT, Call, read_size
from ..parts.head_stats import HeadStats, flags_at
from ..parts.sequences import SeqInfo, locate, read_sizes, runs_here, tiles_per_head
from ..parts.walk import split_of, walk
from ..plan import Plan
from ..runtime.flat import new_counters
from .balance import Cut
from .dialect import gl, gluon
from .tile_queue import TileQueue, WorkTile, post_end, post_tile

_ROUNDS_SORTED = gl.constexpr(3)  # more would bring so many heads into use at once that they leave the L2 cache


class Work(NamedTuple):
    """The numbers are multiplied by ALIGNMENT."""

    items: int
    run: int  # tiles to an item
    splits: int  # items that share a run, each for a split of the other side
    counter: Any  # a zeroed int32 that deals out the items as programs become free, or None to deal them in turn
    flags: Any  # `HeadStats.flags`, or None


def new_work(plan: Plan, cut: Cut, stats: HeadStats | None) -> Work:
    counter = new_counters(plan.script, 1)[0] if cut.dynamic else None
    return Work(cut.items * ALIGNMENT, cut.run * ALIGNMENT, cut.splits * ALIGNMENT, counter, stats and stats.flags)


@gluon.jit
def _next_item(work: Work, rounds_done: gl.tensor) -> gl.tensor:
    programs = gl.num_programs(0)
    if work.counter is not None:
        item = programs + gl.atomic_add(work.counter, 1, sem="relaxed")
    else:
        # Programs shift by one each round, or a pattern of long and short items could always meet the same ones.
        item = rounds_done * programs + (gl.program_id(0) + rounds_done) % programs
    return item


@gluon.jit
def _interleave_heads(index: gl.tensor, per_head: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Take a few heads' first items, then their second ones, and so on.

    Where work grows along the sequence, `locate` numbers the longest item first. This way the last ones are all short.
    """
    together = gl.cdiv(_ROUNDS_SORTED * gl.num_programs(0), per_head)
    first_head = index // (together * per_head) * together
    heads, rest = gl.minimum(together, total // per_head - first_head), index - first_head * per_head
    return (first_head + rest % heads) * per_head + rest // heads


@gluon.jit
def _head_flags(work: Work, seq: SeqInfo, MEMBERS: gl.constexpr) -> gl.tensor:
    flags = gl.cast(0, gl.int32)
    if work.flags is not None:
        for member in range(MEMBERS):
            flags |= gl.load(flags_at(work.flags, seq) + member)
    return flags


@gluon.jit
def for_each_tile(
    LOAD: gl.constexpr,
    call: Call,
    work: Work,
    queue: TileQueue,
    context: gl.tuple,
    OWN: gl.constexpr,
    OTHER: gl.constexpr,
    OF_KEYS: gl.constexpr,
    MEMBERS: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Post each of this program's tiles, and call `LOAD` for those that have a step to take.

    A tile of keys serves `MEMBERS` query heads of its group, and names the first of them.
    """
    posted, loaded_tiles, loaded_steps = 0, 0, 0
    items, run, splits = read_size(work.items), read_size(work.run), read_size(work.splits)
    item, rounds_done = gl.program_id(0), 0
    while item < items:
        index, split, sizes = item // splits, item % splits, read_sizes(call.sizes)
        per_head = tiles_per_head(sizes, sizes.k_len if OF_KEYS else sizes.q_len, run * OWN, V)
        if V.sparse:
            index = _interleave_heads(index, per_head, items // splits)
        index += index // per_head * per_head * (MEMBERS - 1)
        seq, run_start = locate(call, index, run * OWN, OF_KEYS, V)
        flags = _head_flags(work, seq, MEMBERS)
        tiles = gl.cdiv(seq.keys.length if OF_KEYS else seq.queries.length, OWN)
        first = run_start // OWN
        for place in range(first, gl.where(runs_here(call, seq, V), gl.minimum(first + run, tiles), 0)):
            start = place * OWN
            if V.window:  # a pair is one tile from each end, so that under a causal mask all pairs have the same work
                from_ends = gl.where(place & 1 == 0, place >> 1, tiles - 1 - (place >> 1))
                start = gl.where(run == 2, from_ends * OWN, start)
            route = walk(call, seq, start, OWN, OTHER, OF_KEYS, V)
            first_step, last_step = split_of(route, split, splits)
            tile = WorkTile(seq, start, route, split, first_step, last_step, flags)
            post_tile(queue, posted, tile, V)
            posted += 1
            if first_step < last_step:
                loaded_steps = LOAD(call, tile, context, loaded_tiles, loaded_steps, V, T)
                loaded_tiles += 1
        rounds_done += 1
        item = _next_item(work, rounds_done)
    post_end(queue, posted)
