"""Launches of the Hopper kernels. A tiling is what a kernel is compiled for beside its variant, and reads as `T`."""

from typing import Any, NamedTuple

from ..arguments import ALIGNMENT, ceil_div
from ..family import Backward, Forward
from ..parts.head_stats import HeadStats
from ..plan import Plan
from ..portable.partial_sums import bias_grad_sums
from ..portable.pre_and_post import measure_heads
from . import balance, descriptors
from .backward import launch as over_keys
from .bias_grad import hopper_bias_grad
from .forward import hopper_forward
from .query_grad import hopper_query_grad
from .schedule import new_work
from .tiles import KEY_TILE, ROWS, BiasGradTile, KeyTile, QueryTile, TwoPassTiles, registers


class _QueryTiling(NamedTuple):
    groups: int
    keys: int
    stages: int
    q_stages: int
    registers: int
    loader_registers: int


class _BiasGradTiling(NamedTuple):
    stages: int
    registers: int
    loader_registers: int


def _over_queries(kernel: Any, plan: Plan, tile: QueryTile, stats: HeadStats | None, *arguments: Any) -> None:
    cut, budget = balance.cut_queries(plan, tile), registers(tile.groups, tile.occupancy)
    tiling = _QueryTiling(tile.groups, tile.keys, tile.stages, tile.q_stages, budget.computing, budget.loading)
    settings = (new_work(plan, cut, stats), plan.variant, tiling)
    plan.script.launch(kernel, (cut.programs,), *arguments, *settings, num_warps=4, maxnreg=budget.at_launch)


def forward(job: Forward, tile: QueryTile) -> None:
    plan, call = job.plan, job.call
    sources = (
        *descriptors.operands(plan, plan.variant, call, ROWS, tile.keys),
        descriptors.bias(plan, call, tile.keys),
    )
    _over_queries(hopper_forward, plan, tile, None, call, (job.out, job.lse), *sources)


def backward(job: Backward, tile: KeyTile | TwoPassTiles) -> set[str]:
    if isinstance(tile, KeyTile):
        return over_keys.one_pass(job, tile)
    plan, stats = job.plan, over_keys.new_stats(job, job.plan.variant)
    plan.script.launch(measure_heads, (plan.samples * plan.heads,), job.call, stats, plan.variant)
    sources = descriptors.backward_operands(job, plan.variant, ROWS, tile.queries.keys)
    sources.append(descriptors.bias(plan, job.call, tile.queries.keys))
    arguments = (job.call, job.gradient, job.out, stats, job.grads[0], *sources)
    _over_queries(hopper_query_grad, plan, tile.queries, stats, *arguments)
    return over_keys.second_pass(job, tile.keys, stats)


def bias_grad(job: Backward, tile: BiasGradTile) -> None:
    plan = job.plan
    sources = descriptors.backward_operands(job, plan.variant, KEY_TILE, KEY_TILE) + descriptors.vectors(job, KEY_TILE)
    items = plan.batches // plan.inner * plan.heads * ceil_div(plan.q_len, KEY_TILE) * ceil_div(plan.k_len, KEY_TILE)
    splits = 1 if plan.options.deterministic else balance.best_splits(plan, items, plan.inner)
    budget = registers(groups=2)
    settings = (splits * ALIGNMENT, plan.variant, _BiasGradTiling(*tile, budget.computing, budget.loading))
    with bias_grad_sums(job, has_parts=True) as sums:
        arguments = (job.call, job.gradient, sums, *sources, *settings)
        plan.script.launch(hopper_bias_grad, (items * splits,), *arguments, num_warps=4, maxnreg=budget.at_launch)
