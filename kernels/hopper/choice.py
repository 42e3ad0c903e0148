"""Whether a pass of a call runs on the Hopper kernels."""

from typing import Any

from fa_modules.core.problem import Inputs

from ..arguments import ceil_div
from ..plan import Plan
from . import tiles
from .tiles import Pass

_LONG_QUERIES = 512
_LEAST_QUERIES = 128
_MOST_ROWS = 2**30  # TMA addresses the softmax statistics, two to a row, by an int32


def _suits(plan: Plan, inputs: Inputs) -> bool:
    variant = plan.variant
    if plan.gpu.capability != 90 or plan.options.portable or variant.parts == 2:
        return False
    if variant.mask.present or variant.alibi or variant.softcap:
        return False
    if inputs.bias is not None and (variant.packed or 1 in inputs.bias.shape[-2:] or inputs.bias.stride()[-2] == 0):
        return False
    if plan.batches * plan.heads * (plan.q_len + 4 * plan.samples // plan.batches) >= _MOST_ROWS:
        return False
    # Small calls are bound by the host, where descriptors only add to the cost.
    q_len = plan.q_len * plan.batches // plan.samples
    fills_gpu = plan.tile_count(plan.q_len, _LEAST_QUERIES) >= plan.gpu.processors
    return plan.q_len >= _LONG_QUERIES if variant.packed else q_len >= (_LEAST_QUERIES if fills_gpu else _LONG_QUERIES)


def _backward_tile(plan: Plan) -> Any | None:
    if plan.variant.lse:  # dq from centred keys would miss what the log-sum-exp adds
        return None
    tile = tiles.tile_for("backward", plan.variant, ["resident"])
    if tile is not None and tile.resident:
        items = plan.samples * plan.heads
        keeps_gpu_busy = items >= 0.7 * ceil_div(items, plan.gpu.processors) * plan.gpu.processors
        if plan.q_len <= tile.resident and not plan.variant.packed and (keeps_gpu_busy or plan.options.deterministic):
            return tile
    return None if plan.options.deterministic else tiles.tile_for("backward", plan.variant, [])


def choose(kind: Pass, plan: Plan, inputs: Inputs) -> Any | None:
    """The pass's tile, or None where the portable kernel runs."""
    tile = _from_table(kind, plan, inputs)
    if tile is None or inputs.bias is None:
        return tile
    return tiles.fitted(tile, plan.variant, inputs.bias.dtype.itemsize, plan.q_len)


def _from_table(kind: Pass, plan: Plan, inputs: Inputs) -> Any | None:
    if not _suits(plan, inputs):
        return None
    if kind == "backward":
        return _backward_tile(plan)
    if kind == "bias_grad":
        shared_by_inner = (*plan.batch_shape[:-1], 1, plan.heads)
        if inputs.bias is None or inputs.bias.shape[:-2] != shared_by_inner:
            return None
    # With few keys the forward is bound by latency, which the portable kernel's many programs hide better.
    if kind == "forward" and plan.k_len < (256 if max(plan.qk_dim, plan.v_dim) <= 32 else 384):
        return None
    if plan.variant.dropout and plan.v_dim > 128:  # the hash and such a head don't fit in a warpgroup's registers
        return None
    return tiles.tile_for(kind, plan.variant, ["short"] * plan.short_keys)
