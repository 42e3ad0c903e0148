"""The wide kernels as a family: cuts the scores into regions that fit the workspace, and launches each."""

from typing import Any, NamedTuple

from ..arguments import ALIGNMENT, Variant, ceil_div, one_chunk
from ..family import PACKING, Backward, Family, Pass
from ..plan import Plan
from ..portable.family import PORTABLE
from ..portable.partial_sums import key_grad_parts
from ..portable.pre_and_post import prepare
from ..runtime.buffers import Buffer
from .gradients import wide_key_grad, wide_query_grad
from .scores import TILE, Region, WideTiling, wide_scores

_MOST_TILES = 65535  # CUDA's limit on a grid's second axis, which runs over the tiles of queries or keys


def _workspace_tiles(variant: Variant) -> int:
    """64 MiB. Cast operands take memory of their own, so they get 32, or 48 as hi + lo."""
    return 384 if variant.parts == 2 else 512 if variant.scaled else 1024


def _refusal(kind: Pass, plan: Plan, variant: Variant) -> str | None:
    if max(plan.qk_dim, plan.v_dim) <= 256:
        return "it is for head dims over 256"
    if max(plan.q_len, plan.k_len) > _MOST_TILES * TILE.value:
        return f"its grid holds lengths up to {_MOST_TILES * TILE.value:,}"
    return None


def _tiling(variant: Variant, width: int) -> WideTiling:
    qk, v = (one_chunk(head.dim, width) for head in (variant.qk, variant.v))
    return WideTiling(64 // variant.parts, qk, v)


class _Workspace(NamedTuple):
    """What the workspace holds at once: some heads' `rows` by all columns, or all rows by `columns`. In tiles."""

    heads: int
    rows: int
    columns: int
    all_rows: int
    all_columns: int
    elements: int


def _cut(plan: Plan, variant: Variant) -> _Workspace:
    all_rows, all_columns = ceil_div(plan.q_len, TILE.value), ceil_div(plan.k_len, TILE.value)
    tiles = _workspace_tiles(variant)
    heads = min(max(tiles // (all_rows * all_columns), 1), plan.samples * plan.heads)
    rows = min(max(tiles // all_columns, 1), all_rows)
    columns = all_columns if rows == all_rows else max(tiles // all_rows, 1)
    elements = heads * 2 * variant.parts * max(rows * all_columns, all_rows * columns) * TILE.value**2
    return _Workspace(heads, rows, columns, all_rows, all_columns, elements)


def _backward(job: Backward, variant: Variant) -> None:
    workspace = job.plan.script.scratch.take((_cut(job.plan, variant).elements,), job.call.q.data.dtype)
    with key_grad_parts(job, variant) as parts:
        if not (variant.auto and variant.parts == 2):  # see `portable.row_statistics`
            prepare(job, variant)
        _differentiate(job, variant, workspace, (job.grads[0], *parts))


def _differentiate(job: Backward, variant: Variant, workspace: Buffer, grads: tuple[Buffer, ...]) -> None:
    plan, call, gradient = job.plan, job.call, job.gradient
    heads, rows, columns, all_rows, all_columns, _ = _cut(plan, variant)
    for_scores, for_grads = (variant, _tiling(variant, 64)), (variant, _tiling(variant, 128))
    qk_slices, v_slices = ceil_div(plan.qk_dim, 128), ceil_div(plan.v_dim, 128)

    def launch(kernel: Any, grid: tuple[int, int], settings: tuple[Any, ...], *arguments: Any) -> None:
        plan.script.launch(kernel, (*grid, heads), call, gradient, *arguments, *settings, num_warps=8, num_stages=3)

    def fill(head: int, first_row: int, first_column: int, height: int, width: int) -> Region:
        region = Region(workspace, *(count * ALIGNMENT for count in (head, first_row, first_column, height, width)))
        launch(wide_scores, (width, height), for_scores, region)
        return region

    for head in range(0, plan.samples * plan.heads, heads):
        for first_row in range(0, all_rows, rows):
            region = fill(head, first_row, 0, rows, all_columns)
            launch(wide_query_grad, (qk_slices, rows), for_grads, region, grads[0])
        for first_column in range(0, all_columns, columns):
            if rows < all_rows:  # a head that doesn't fit is computed again by columns, so that nothing is summed twice
                region = fill(head, 0, first_column, all_rows, columns)
            launch(wide_key_grad, (qk_slices + v_slices, columns), for_grads, region, grads[1:])


WIDE = Family(
    name="wide",
    platform="portable",
    accepts=PORTABLE.accepts - PACKING - {"sparse_mask"},
    passes={"backward": _backward},
    refusal=_refusal,
)
