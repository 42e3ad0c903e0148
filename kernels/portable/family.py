"""Launches of the portable kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from triton.runtime.errors import OutOfResources

from ..arguments import ALIGNMENT, Call, Variant, ceil_div, next_power_of_two, one_chunk
from ..parts.scales import Gradient
from ..plan import Plan
from ..runtime.buffers import Buffer
from . import tiles
from .bias_grad import BiasShape, attention_bias_grad
from .forward import attention_forward
from .key_grad import attention_key_grad
from .pre_and_post import SumLayout, convert_query_grad, prepare_backward
from .query_grad import attention_query_grad
from .tangent import Tangents, attention_tangent
from .tiles import Pass, Tile

_KERNELS = {
    "forward": attention_forward,
    "query_grad": attention_query_grad,
    "key_grad": attention_key_grad,
    "bias_grad": attention_bias_grad,
    "tangent": attention_tangent,
}
_PROGRAMS_PER_PROCESSOR = 8  # enough for the last wave to matter little
_LEAST_STEPS = 8  # in a stretch, below which filling the pipeline costs more than the split gains


def _tile(plan: Plan, kind: Pass, variant: Variant) -> Tile:
    return tiles.tile_for(kind, variant, plan.gpu, plan.short_keys)


def _run(
    plan: Plan,
    kind: Pass,
    variant: Variant,
    call: Call,
    buffers: tuple[Any, ...],
    count: Callable[[Tile], int],
    tile: Tile | None = None,
) -> None:
    tile = tile or _tile(plan, kind, variant)
    programs = count(tile)
    loops = variant.gated and variant.parts == 2
    grid = (min(programs, 2 * plan.gpu.processors) if loops else programs,)
    arguments = (call, buffers, programs, variant, tiles.tiling_of(tile, variant))
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers or None}
    try:
        plan.script.launch(_KERNELS[kind], grid, *arguments, **options)
    except OutOfResources:
        if tiles.smaller(tile) is None:
            raise
        _run(plan, kind, variant, call, buffers, count, tiles.smaller(tile))


def _over_queries(plan: Plan, kind: Pass, variant: Variant, call: Call, buffers: tuple[Any, ...]) -> None:
    _run(plan, kind, variant, call, buffers, lambda tile: plan.tile_count(plan.q_len, tile.own) * tile.slices)


def forward(plan: Plan, variant: Variant, call: Call, out: Buffer, lse: Buffer | None) -> None:
    _over_queries(plan, "forward", variant, call, (out, lse))


def tangent(plan: Plan, variant: Variant, call: Call, tangents: Tangents, *results: Buffer) -> None:
    _over_queries(plan, "tangent", variant, call, (tangents, *results))


def query_grad(plan: Plan, variant: Variant, call: Call, gradient: Gradient, out: Buffer, grad_q: Buffer) -> None:
    _over_queries(plan, "query_grad", variant, call, (gradient, out, grad_q))


def key_grad(
    plan: Plan, variant: Variant, call: Call, gradient: Gradient, grad_k: Buffer, grad_v: Buffer, stretches: int
) -> None:
    def count(tile: Tile) -> int:
        return plan.tile_count(plan.k_len, tile.own) * tile.slices * stretches

    _run(plan, "key_grad", variant, call, (gradient, grad_k, grad_v, stretches * ALIGNMENT), count)


def bias_grad(plan: Plan, variant: Variant, call: Call, gradient: Gradient, grad_bias: Buffer) -> None:
    outer, inner, heads, height, width = (1, 1, *grad_bias.shape)[-5:]

    def tile_count(tile: Tile) -> int:
        return outer * inner * heads * ceil_div(height, tile.own) * ceil_div(width, tile.other)

    # A small bias makes too few tiles to fill the GPU, so each gets programs for several stretches of the samples.
    wanted = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // tile_count(_tile(plan, "bias_grad", variant))
    stretches = 1 if plan.options.deterministic else max(1, min(wanted, plan.inner // inner // _LEAST_STEPS))
    shape = BiasShape(*(size * ALIGNMENT for size in (outer, inner, heads, stretches)))
    _run(plan, "bias_grad", variant, call, (gradient, grad_bias, shape), lambda tile: tile_count(tile) * stretches)


class _RowTiling(NamedTuple):
    own: int
    sums: SumLayout | None
    notes: bool


def _over_rows(
    plan: Plan, variant: Variant, kernel: Any, call: Call, buffers: Any, sums: SumLayout | None, notes: bool
) -> None:
    rows = min(128, 8192 // next_power_of_two(max(variant.qk.width, variant.v.width) * 2))
    programs = plan.tile_count(plan.q_len, rows)
    plan.script.launch(kernel, (programs,), call, buffers, programs, variant, _RowTiling(rows, sums, notes))


def prepare(
    plan: Plan,
    variant: Variant,
    call: Call,
    gradient: Gradient,
    out: Buffer,
    notes: Buffer | None = None,
    sums: tuple[Buffer, ...] | None = None,
    layout: SumLayout | None = None,
) -> None:
    """Fill the gradient's deltas. If given, write each head's `notes` and clear the `sums` of dq."""
    variant = variant._replace(v=one_chunk(variant.v.dim))  # each chunk of a row is a request of its own to the cache
    _over_rows(plan, variant, prepare_backward, call, (gradient, out, sums, notes), layout, notes is not None)


def convert(
    plan: Plan,
    variant: Variant,
    call: Call,
    gradient: Gradient,
    sums: tuple[Buffer, ...],
    layout: SumLayout,
    grad_q: Buffer,
) -> None:
    _over_rows(plan, variant, convert_query_grad, call, (gradient, sums, grad_q), layout, False)
