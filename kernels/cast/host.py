"""Buffers for cast operands, and the launches that fill them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..arguments import ALIGNMENT, Call, Statistics, Strides, View, ceil_div, next_power_of_two, view_of
from ..plan import Plan
from ..runtime.buffers import Buffer
from .jobs import HEADER_FIELDS, MOST_CHUNKS, CastJob, Role
from .measure import measure_operands
from .recast import recast_operands

_ELEMENTS_PER_WARP = 512  # in a tile
_LEAST_TILES_IN_CHUNK = 8
_PROGRAMS_PER_PROCESSOR = 16
_FEW_HEADS = 32  # over all samples


class CastOperand(NamedTuple):
    """A tensor to cast, and where the result goes."""

    source: Any
    target: View
    of_keys: bool
    centred: bool = False


def cast_view(plan: Plan, data: Buffer, scales: Buffer, statistics: Statistics | None) -> View:
    _, batches, heads, length, width = data.shape
    head = 2 * length * width
    strides = Strides(plan.inner * heads * head, heads * head, head, 2 * width, batches * heads * head)
    return View(data, strides, scales, statistics)


def _warps(plan: Plan) -> int:
    """A lone warp needs no barriers for its statistics, but it takes many heads of one length to fill the GPU."""
    many_heads = plan.samples * plan.kv_heads > _FEW_HEADS
    return 1 if many_heads and max(plan.qk_dim, plan.v_dim) <= 256 and not plan.variant.packed else 4


def _layout(plan: Plan, operand: CastOperand, warps: int) -> tuple[Role, int, int]:
    """The role, the number of heads over all samples, and the chunks to a head."""
    length, heads, dim = operand.source.shape[-3:]
    width = max(8, next_power_of_two(dim))
    may_hide_keys = operand.centred and (plan.variant.mask.present or plan.variant.sparse or plan.variant.bias.present)
    rows, moments = warps * _ELEMENTS_PER_WARP // width, plan.variant.auto
    record_length = HEADER_FIELDS.value + (3 * width if moments else 0)
    role = Role(operand.of_keys, dim, width, rows, operand.centred, may_hide_keys, moments, record_length)
    typical_length = length * plan.batches // plan.samples
    to_fill_gpu = ceil_div(_PROGRAMS_PER_PROCESSOR * plan.gpu.processors, plan.samples * heads)
    chunks = min(MOST_CHUNKS.value, to_fill_gpu, typical_length // (role.rows * _LEAST_TILES_IN_CHUNK))
    return role, plan.samples * heads, max(chunks, 1)


def cast_operands(plan: Plan, call: Call, operands: Sequence[CastOperand]) -> None:
    """Under "auto" this also clears `call.hi_lo`."""
    script = plan.script
    warps = _warps(plan)
    layouts = [_layout(plan, operand, warps) for operand in operands]
    jobs = []
    for operand, (role, heads, chunks) in zip(operands, layouts, strict=True):
        records = script.scratch.take((heads, chunks, role.record_length), torch.float32)
        jobs.append(CastJob(view_of(operand.source), operand.target, records, chunks * ALIGNMENT))
    # The cast reads no scores, so leaving out their options lets many variants share these kernels.
    arguments = (
        call.without_scores(),
        tuple(jobs),
        tuple(role for role, _, _ in layouts),
        plan.variant.without_scores(),
    )
    grid = (max(heads * chunks for _, heads, chunks in layouts), len(jobs))
    script.launch(measure_operands, grid, *arguments, num_warps=warps)
    script.launch(recast_operands, grid, *arguments, num_warps=warps)
