"""How a pass is cut into items, so that the processors finish together. Importing this file needs no Gluon."""

import math
from typing import NamedTuple

from ..arguments import ceil_div
from ..plan import Plan
from .tiles import KEY_TILE

_ITEM_COST = 2  # of starting an item, in steps of its inner loop
_SPLIT_COST = 4  # of writing a stretch's sums, and adding them up later
_LONGEST_EVEN_RUN = 4  # with longer ones, so many heads are in use at once that they fall out of the L2 cache
_LONG_ITEM = 64  # steps, beside which starting a whole program costs little


class Cut(NamedTuple):
    run: int  # tiles to an item
    items: int
    programs: int


def _makespan(items: int, steps: float, programs: int) -> float:
    return ceil_div(items, programs) * (steps + _ITEM_COST)


def best_splits(plan: Plan, items: int, steps: int, most: int = 64) -> int:
    """Into how many stretches to cut each item's loop, so that the last round of programs is nearly full."""
    counts = range(1, max(1, min(steps, most)) + 1)
    return min(counts, key=lambda count: _makespan(items * count, _SPLIT_COST + steps / count, plan.gpu.processors))


def _in_runs(plan: Plan, length: int, tile: int, run: int, splits: int, programs: int) -> Cut:
    items = plan.tile_count(length, tile * run) * splits
    return Cut(run, items, min(items, programs))


def whole_heads(plan: Plan) -> Cut:
    return _in_runs(plan, plan.k_len, KEY_TILE, ceil_div(plan.k_len, KEY_TILE), 1, plan.gpu.processors)


def best_cut(plan: Plan, length: int, tile: int, steps: float, splits: int, programs: int) -> Cut:
    """A tile takes `steps` if nothing is hidden. Causal tiles go in pairs, and padded ones in short runs."""
    variant, tiles = plan.variant, plan.tile_count(length, tile) * splits
    uneven = variant.key_mask or variant.query_mask or variant.packed
    if variant.window:
        return _in_runs(plan, length, tile, 2 if tiles > programs else 1, splits, programs)
    if uneven and (2 * steps >= _LONG_ITEM or (splits > 1 and length > tile)):
        # Some items are empty. With a program for each, the GPU hands the others to whichever processor is free.
        run = 2 if splits == 1 and steps < _LONG_ITEM and tiles >= 8 * programs else 1
        return _in_runs(plan, length, tile, run, splits, tiles)
    longest = min(math.ceil(6 * _ITEM_COST / steps) if uneven else _LONGEST_EVEN_RUN, ceil_div(length, tile))
    cuts = [_in_runs(plan, length, tile, run, splits, programs) for run in range(1, longest + 1)]
    return min(cuts, key=lambda cut: _makespan(cut.items, cut.run * steps, programs))
