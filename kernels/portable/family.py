"""The portable kernels as a family. It comes last in the list, and takes every call."""

from collections.abc import Callable
from typing import Any

from triton.runtime.errors import OutOfResources

from ..arguments import ALIGNMENT, Call, Variant, ceil_div
from ..family import DROPOUT, MASK_RULES, PACKING, PADDING, Backward, Family, Forward, Tangent
from ..plan import Plan
from . import tiles
from .bias_grad import BiasShape, attention_bias_grad
from .forward import attention_forward
from .key_grad import attention_key_grad
from .partial_sums import bias_grad_sums, key_grad_parts
from .query_grad import attention_query_grad
from .row_statistics import attention_row_statistics
from .schedule import grid_for
from .tangent import attention_tangent
from .tiles import Pass, Tile

_KERNELS = {
    "forward": attention_forward,
    "query_grad": attention_query_grad,
    "row_statistics": attention_row_statistics,
    "key_grad": attention_key_grad,
    "bias_grad": attention_bias_grad,
    "tangent": attention_tangent,
}
_PROGRAMS_PER_PROCESSOR = 8  # enough for the last wave to matter little
_LEAST_STEPS = 8  # in a split, below which filling the pipeline costs more than the split gains


def _tile(plan: Plan, kind: Pass, variant: Variant) -> Tile:
    many_heads = plan.samples * plan.heads >= _PROGRAMS_PER_PROCESSOR * plan.gpu.processors
    whole = tiles.whole_sequence(kind, variant, max(plan.q_len, plan.k_len)) if many_heads else None
    return whole or tiles.tile_for(kind, variant, plan.gpu, plan.short_keys)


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
    arguments = (call, buffers, programs, variant, tiles.tiling_of(tile, variant))
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers or None}
    try:
        plan.script.launch(_KERNELS[kind], grid_for(programs, variant, plan.gpu), *arguments, **options)
    except OutOfResources:
        if tiles.smaller(tile) is None:
            raise
        _run(plan, kind, variant, call, buffers, count, tiles.smaller(tile))


def _over_queries(plan: Plan, kind: Pass, variant: Variant, call: Call, buffers: tuple[Any, ...]) -> None:
    _run(plan, kind, variant, call, buffers, lambda tile: plan.tile_count(plan.q_len, tile.own) * tile.slices)


def _forward(job: Forward, variant: Variant) -> None:
    _over_queries(job.plan, "forward", variant, job.call, (job.out, job.lse))


def _tangent(job: Tangent, variant: Variant) -> None:
    _over_queries(job.plan, "tangent", variant, job.call, (job.tangents, job.out, job.out_dot, job.lse_dot))


def gather_row_statistics(job: Backward, variant: Variant) -> None:
    """Fill `call.softmax` and the deltas, before any family's second backward under "auto"."""
    plan = job.plan
    _run(plan, "row_statistics", variant, job.call, (job.gradient,), lambda tile: plan.tile_count(plan.q_len, tile.own))


def _backward(job: Backward, variant: Variant) -> None:
    plan, splits = job.plan, _query_splits(job.plan)

    def count(tile: Tile) -> int:
        return plan.tile_count(plan.k_len, tile.own) * tile.slices * splits

    with key_grad_parts(job, variant, splits) as parts:
        _over_queries(plan, "query_grad", variant, job.call, (job.gradient, job.out, job.grads[0]))
        _run(plan, "key_grad", variant, job.call, (job.gradient, *parts, splits * ALIGNMENT), count)


def _query_splits(plan: Plan) -> int:
    to_fill_gpu = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // plan.tile_count(plan.k_len, 64)
    return max(1, min(to_fill_gpu, plan.most_query_splits)) if plan.short_keys else 1


def _bias_grad(job: Backward, variant: Variant) -> None:
    plan, call, gradient, grad_bias = job.plan, job.call, job.gradient, job.grad_bias
    assert grad_bias is not None
    outer, inner, heads, height, width = (1, 1, *grad_bias.shape)[-5:]

    def tile_count(tile: Tile) -> int:
        return outer * inner * heads * ceil_div(height, tile.own) * ceil_div(width, tile.other)

    # A small bias makes too few tiles to fill the GPU, so each gets programs for several splits of the samples.
    wanted = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // tile_count(_tile(plan, "bias_grad", variant))
    splits = 1 if plan.options.deterministic else max(1, min(wanted, plan.inner // inner // _LEAST_STEPS))
    shape = BiasShape(*(size * ALIGNMENT for size in (outer, inner, heads, splits)))
    with bias_grad_sums(job, has_parts=splits > 1) as target:
        _run(plan, "bias_grad", variant, call, (gradient, target, shape), lambda tile: tile_count(tile) * splits)


PORTABLE = Family(
    name="portable",
    platform="portable",
    accepts=(MASK_RULES | PADDING | PACKING | DROPOUT).union(
        ("bias", "mask", "sparse_mask", "alibi_slopes", "softcap", "return_lse", "deterministic", "portable")
    ),
    passes={"forward": _forward, "backward": _backward, "bias_grad": _bias_grad, "tangent": _tangent},
)
