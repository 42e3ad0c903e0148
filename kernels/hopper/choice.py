"""Whether a pass of a call runs on the Hopper kernels, and with which tile."""

from typing import Any

from ..arguments import Variant, ceil_div
from ..plan import Plan
from . import tiles

_LONG_QUERIES = 512
_LEAST_QUERIES = 128
_LEAST_KEYS = 64
_LONG_SEQUENCE = 2048
_FEW_KEYS = 512
_MOST_ROWS = 2**30  # TMA addresses the softmax statistics, two to a row, by an int32


def refusal(kind: Any, plan: Plan, variant: Variant) -> str | None:
    reason = _refusal_of_call(plan, variant) or _refusal_of_pass(kind, plan)
    if reason is None and tile_of(kind, plan) is None:
        return "its table has no tile for this head dim"
    return reason


def _refusal_of_call(plan: Plan, variant: Variant) -> str | None:
    bias = plan.inputs.bias
    if plan.gpu.capability != 90:
        return "it needs sm90"
    if plan.options.portable:
        return 'backend="portable" was asked for'
    if variant.parts == 2:
        return "it has no hi + lo arithmetic"
    if bias is not None and (variant.packed or 1 in bias.shape[-2:] or bias.stride()[-2] == 0):
        return "it takes no bias that is packed, or broadcast over queries or keys"
    if plan.batches * plan.heads * (plan.q_len + 4 * plan.samples // plan.batches) >= _MOST_ROWS:
        return "the queries are too many for TMA to address"
    # Small calls are bound by the host, where descriptors only add to the cost.
    fills_gpu = plan.tile_count(plan.q_len, _LEAST_QUERIES) >= plan.gpu.processors
    least = _LEAST_QUERIES if fills_gpu and not variant.packed else _LONG_QUERIES
    return f"it needs {least} queries to be faster" if plan.q_len < least else None


def _refusal_of_pass(kind: tiles.Pass, plan: Plan) -> str | None:
    bias = plan.inputs.bias
    if kind == "bias_grad":
        if bias is None or bias.shape[:-2] != (*plan.batch_shape[:-1], 1, plan.heads):
            return "it needs a bias for each head that the last batch dimension shares"
        if plan.variant.sparse:
            return "its bias gradient takes no sparse mask"
    # With few keys the forward is bound by latency, which the portable kernel's many programs hide better.
    least_keys = 256 if max(plan.qk_dim, plan.v_dim) <= 32 else _LEAST_KEYS
    if kind == "forward" and plan.k_len < least_keys:
        return f"it needs {least_keys} keys to be faster"
    return None


def _from_table(kind: str, plan: Plan, *traits: str) -> Any:
    tile, bias = tiles.tile_for(kind, plan.variant, traits), plan.inputs.bias
    return tile if tile is None or bias is None else tiles.fitted(tile, plan.variant, bias.dtype.itemsize, plan.q_len)


def _forward_tile(plan: Plan) -> Any:
    variant = plan.variant
    # Three warpgroups have no registers to spare for masks, and their 192 queries don't fit a sparse mask's blocks.
    plain = not (variant.window or variant.sparse or variant.dropout or variant.packed)
    long = plain and not (variant.key_mask or variant.query_mask) and min(plan.q_len, plan.k_len) >= _LONG_SEQUENCE
    # The last step is half padding on average, which among few steps makes small ones pay.
    traits = {"short": plan.short_keys, "padded": variant.key_mask and plan.k_len <= _FEW_KEYS, "long": long}
    tile = _from_table("forward", plan, *(trait for trait, applies in traits.items() if applies))
    return tile._replace(groups=2) if tile and variant.sparse and tile.groups == 3 else tile


def _one_pass_tile(plan: Plan) -> Any:
    if plan.variant.lse:  # dq from centred keys would miss what the log-sum-exp adds
        return None
    items = plan.samples * plan.heads
    keeps_gpu_busy = items >= 0.7 * ceil_div(items, plan.gpu.processors) * plan.gpu.processors
    if keeps_gpu_busy and not plan.variant.packed:
        for trait in ("resident", "resident long"):
            tile = _from_table("backward", plan, trait)
            if tile is not None and plan.q_len <= tile.resident:
                return tile
    return None if plan.options.deterministic else _from_table("backward", plan)


def _two_pass_tiles(plan: Plan) -> tiles.TwoPassTiles | None:
    queries, keys = (tiles.tile_for(kind, plan.variant) for kind in ("query_grad", "key_grad"))
    return tiles.TwoPassTiles(queries, keys) if queries and keys else None


def tile_of(kind: tiles.Pass, plan: Plan) -> Any:
    """None where the table has none."""
    if kind == "forward":
        return _forward_tile(plan)
    if kind == "backward":
        return _one_pass_tile(plan) or _two_pass_tiles(plan)
    return _from_table(kind, plan)
