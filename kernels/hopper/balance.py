"""How a pass is cut into items, so that the processors finish together. Importing this file needs no Gluon."""

from typing import NamedTuple

from fa_modules.core.problem import UNBOUNDED

from ..arguments import ceil_div
from ..plan import SPARE_SEGMENTS, Plan
from .tiles import KEY_TILE, ROWS, QueryTile

_ITEM_COST = 2  # of starting an item, in steps of its inner loop
_SPLIT_COST = 4  # of writing a split's sums, and adding them up later
_WORTH_OF_WHOLE_GROUPS = 1.12  # what fp32 sums for each query head cost, as a factor on the backward's time


class Cut(NamedTuple):
    """Runs are short: with long ones so many heads are in use at once that they fall out of the L2 cache."""

    run: int  # tiles to an item
    items: int
    programs: int
    dynamic: bool  # items differ in length, and go to whichever program is free
    splits: int = 1  # of the queries, for a tile of keys
    members: int = 1  # the query heads that an item takes past its keys: one, or a whole group


def _makespan(items: int, steps: float, programs: int) -> float:
    return ceil_div(items, programs) * (steps + _ITEM_COST)


def best_splits(plan: Plan, items: int, steps: int, most: int = 64) -> int:
    """Into how many splits to cut each item's loop, so that the last round of programs is nearly full."""
    counts = range(1, max(1, min(steps, most)) + 1)
    return min(counts, key=lambda count: _makespan(items * count, _SPLIT_COST + steps / count, plan.gpu.processors))


def _is_band(plan: Plan) -> bool:
    """Whether a window gives all tiles the same work, but for those at the ends."""
    sides = (plan.options.window_left, plan.options.window_right)
    return all(side != UNBOUNDED and 4 * side < plan.k_len for side in sides)


def _run(plan: Plan, tiles: int, programs: int) -> int:
    """Where work grows along the sequence, as under a causal mask, a long tile is paired with a short one."""
    return 2 if plan.variant.window and not (_is_band(plan) or plan.variant.sparse) and tiles > programs else 1


def cut_queries(plan: Plan, tile: QueryTile) -> Cut:
    """Key padding is the same for a sample's neighbouring tiles, so dealing them out in turn is even enough."""
    rows, programs = tile.groups * ROWS, plan.gpu.processors * tile.occupancy
    run = _run(plan, plan.tile_count(plan.q_len, rows), programs)
    items = plan.tile_count(plan.q_len, rows * run)
    dynamic = plan.variant.sparse or plan.variant.packed or plan.variant.query_mask or _is_band(plan)
    return Cut(run, items, min(items, programs), dynamic)


def _query_splits(plan: Plan, keys: int) -> int:
    if not plan.short_keys:
        return 1
    if plan.variant.key_mask or plan.variant.packed:  # padding may leave each head no more than its first tile
        items = plan.heads * (plan.samples - SPARE_SEGMENTS if plan.variant.packed else plan.samples)
    else:
        items = plan.tile_count(plan.k_len, keys)
    return best_splits(plan, items, plan.mean_q_len // ROWS, plan.most_query_splits)


def cut_keys(plan: Plan, keys: int, may_join_heads: bool) -> Cut:
    """Into tiles of so many `keys`."""
    variant, programs, group = plan.variant, plan.gpu.processors, plan.heads // plan.kv_heads
    splits = _query_splits(plan, keys)
    run = _run(plan, plan.tile_count(plan.k_len, keys) * splits, programs)
    items = plan.tile_count(plan.k_len, keys * run) * splits
    # Heads that were cast have scales of their own, and a sparse mask may give each a walk of its own.
    mask = plan.inputs.sparse_mask
    alike = not variant.scaled and (mask is None or mask.shape[-3] == 1)
    fills_gpu = ceil_div(items // group, programs) * group <= _WORTH_OF_WHOLE_GROUPS * ceil_div(items, programs)
    members = group if may_join_heads and splits == 1 and alike and fills_gpu else 1
    items //= members
    dynamic = variant.sparse or variant.packed or variant.query_mask or variant.key_mask or _is_band(plan)
    return Cut(run, items, min(items, programs), dynamic, splits, members)


def whole_heads(plan: Plan) -> Cut:
    items = plan.samples * plan.heads
    return Cut(ceil_div(plan.k_len, KEY_TILE), items, min(items, plan.gpu.processors), dynamic=False)
