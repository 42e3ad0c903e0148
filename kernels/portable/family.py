"""The portable kernels as a family. It comes last in the list, and takes every call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from triton.runtime.errors import OutOfResources

from ..arguments import ALIGNMENT, Call, Variant, ceil_div, next_power_of_two, one_chunk
from ..family import DROPOUT, MASK_RULES, PACKING, PADDING, Backward, Family, Forward, Tangent
from ..parts.scales import Gradient
from ..plan import Plan
from ..runtime.buffers import Buffer
from . import tiles
from .bias_grad import BiasShape, attention_bias_grad
from .forward import attention_forward
from .key_grad import attention_key_grad
from .pre_and_post import SumLayout, convert_query_grad, prepare_backward
from .query_grad import attention_query_grad
from .tangent import attention_tangent
from .tiles import Pass, Tile

_KERNELS = {
    "forward": attention_forward,
    "query_grad": attention_query_grad,
    "key_grad": attention_key_grad,
    "bias_grad": attention_bias_grad,
    "tangent": attention_tangent,
}
_PROGRAMS_PER_PROCESSOR = 8  # enough for the last wave to matter little
_LEAST_STEPS = 8  # in a split, below which filling the pipeline costs more than the split gains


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
    loops = variant.auto and variant.parts == 2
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


def _forward(job: Forward, variants: Sequence[Variant]) -> None:
    for variant in variants:
        _over_queries(job.plan, "forward", variant, job.call, (job.out, job.lse))


def _tangent(job: Tangent, variants: Sequence[Variant]) -> None:
    for variant in variants:
        _over_queries(job.plan, "tangent", variant, job.call, (job.tangents, job.out, job.out_dot, job.lse_dot))


def _backward(job: Backward, variants: Sequence[Variant]) -> None:
    plan, (grad_q, grad_k, grad_v) = job.plan, job.grads

    def count(tile: Tile) -> int:
        return plan.tile_count(plan.k_len, tile.own) * tile.slices * job.splits

    for variant in variants:
        _over_queries(plan, "query_grad", variant, job.call, (job.gradient, job.out, grad_q))
        _run(plan, "key_grad", variant, job.call, (job.gradient, grad_k, grad_v, job.splits * ALIGNMENT), count)


def _query_splits(plan: Plan) -> int:
    to_fill_gpu = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // plan.tile_count(plan.k_len, 64)
    return max(1, min(to_fill_gpu, plan.most_query_splits)) if plan.short_keys else 1


def _bias_grad(job: Backward, variants: Sequence[Variant]) -> None:
    for variant in variants:
        _bias_grad_of(job.plan, variant, job.call, job.gradient, job.grad_bias)


def _bias_grad_of(plan: Plan, variant: Variant, call: Call, gradient: Gradient, grad_bias: Any) -> None:
    outer, inner, heads, height, width = (1, 1, *grad_bias.shape)[-5:]

    def tile_count(tile: Tile) -> int:
        return outer * inner * heads * ceil_div(height, tile.own) * ceil_div(width, tile.other)

    # A small bias makes too few tiles to fill the GPU, so each gets programs for several splits of the samples.
    wanted = _PROGRAMS_PER_PROCESSOR * plan.gpu.processors // tile_count(_tile(plan, "bias_grad", variant))
    splits = 1 if plan.options.deterministic else max(1, min(wanted, plan.inner // inner // _LEAST_STEPS))
    shape = BiasShape(*(size * ALIGNMENT for size in (outer, inner, heads, splits)))
    _run(plan, "bias_grad", variant, call, (gradient, grad_bias, shape), lambda tile: tile_count(tile) * splits)


PORTABLE = Family(
    name="portable",
    platform="portable",
    accepts=(MASK_RULES | PADDING | PACKING | DROPOUT).union(
        ("bias", "mask", "alibi_slopes", "softcap", "return_lse", "deterministic", "portable")
    ),
    passes={"forward": _forward, "backward": _backward, "bias_grad": _bias_grad, "tangent": _tangent},
    query_splits=_query_splits,
)


class _RowTiling(NamedTuple):
    own: int
    sums: SumLayout | None
    head_stats: bool


def _over_rows(
    plan: Plan, variant: Variant, kernel: Any, call: Call, buffers: Any, sums: SumLayout | None, head_stats: bool
) -> None:
    rows = min(128, 8192 // next_power_of_two(max(variant.qk.width, variant.v.width) * 2))
    programs = plan.tile_count(plan.q_len, rows)
    plan.script.launch(kernel, (programs,), call, buffers, programs, variant, _RowTiling(rows, sums, head_stats))


def prepare(
    plan: Plan,
    variant: Variant,
    call: Call,
    gradient: Gradient,
    out: Buffer,
    head_stats: Buffer | None = None,
    sums: tuple[Buffer, ...] | None = None,
    layout: SumLayout | None = None,
) -> None:
    """Before another family's backward: fill the deltas and, if given, `head_stats`; zero dq's accumulator `sums`."""
    variant = variant._replace(v=one_chunk(variant.v.dim))  # each chunk of a row is a request of its own to the cache
    _over_rows(plan, variant, prepare_backward, call, (gradient, out, sums, head_stats), layout, head_stats is not None)


def convert(
    plan: Plan,
    variant: Variant,
    call: Call,
    gradient: Gradient,
    sums: tuple[Buffer, ...],
    layout: SumLayout,
    grad_q: Buffer,
) -> None:
    """After another family's backward: scale dq's accumulator `sums`, and cast it to dq."""
    _over_rows(plan, variant, convert_query_grad, call, (gradient, sums, grad_q), layout, False)
