"""dq, dk and dv as matmuls over the workspace. A program makes some channels of a tile of one of them."""

import triton
import triton.language as tl

from ..arguments import Call, View, read_size
from ..parts.centre import key_centre
from ..parts.rows import lse_offset
from ..parts.scales import Gradient, gradient_scales, scale_of
from ..parts.sequences import SeqInfo, visible
from ..parts.walk import visit_start, walk
from ..portable.blocks import accumulate_parts, chunk_channels, load_block, store_result, zero_accumulator
from .scores import TILE, Region, region_seq, scores_at


@triton.jit
def _multiply(
    call: Call,
    region: Region,
    seq: SeqInfo,
    start: tl.tensor,
    operand: View,
    first_channel: tl.tensor,
    PLANE: tl.constexpr,
    CHANNELS: tl.constexpr,
    OF_KEYS: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """P (`PLANE` 0) or dS (1), transposed if `OF_KEYS`, times `operand`. Also the sum of each of its rows."""
    masked: tl.constexpr = V.query_mask if OF_KEYS else V.key_mask
    own = start + tl.arange(0, TILE)
    route = walk(call, seq, start, TILE, T.step, OF_KEYS, V)
    total = zero_accumulator(TILE, CHANNELS)
    row_sums = tl.zeros([TILE, 16], tl.float32)
    ones = tl.full([T.step, 16], 1.0, tl.float32).to(region.workspace.dtype.element_ty)
    if route.count > 0:  # as in the portable forward pass
        for step in range(route.count):
            other_start = visit_start(route, step, T.step, masked)
            other = other_start + tl.arange(0, T.step)
            weights = ()
            for part in tl.static_range(V.parts):
                if OF_KEYS:
                    weights += (tl.trans(tl.load(scores_at(region, other[:, None], own[None, :], PLANE, part, V))),)
                else:
                    weights += (tl.load(scores_at(region, own[:, None], other[None, :], PLANE, part, V)),)
            seen = visible(call.queries if OF_KEYS else call.keys, seq.queries if OF_KEYS else seq.keys, other, masked)
            block = load_block(operand, seq, other_start, seen, first_channel, CHANNELS, not OF_KEYS, V)
            total = accumulate_parts(total, weights, block)
            if not (OF_KEYS or V.scaled):
                row_sums = tl.dot(weights[0], ones, row_sums)
    return total[0], tl.sum(row_sums, 1) / 16


@triton.jit
def wide_query_grad(
    call: Call, gradient: Gradient, region: Region, grad_q: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    seq, wanted = region_seq(call, region, V)
    start, first_channel = (read_size(region.first_row) + tl.program_id(1)) * TILE, tl.program_id(0) * T.qk.width
    if wanted:
        rows = start + tl.arange(0, TILE)
        seen = visible(call.queries, seq.queries, rows, V.query_mask)
        logit_scale = gradient_scales(call, gradient, seq, V).logits
        chunk, excess = _multiply(call, region, seq, start, call.k, first_channel, 1, T.qk, False, V, T)
        if not (V.scaled or V.softcap):  # as in the portable kernel
            if V.lse:
                excess -= tl.load(gradient.lse + lse_offset(seq) + rows, mask=seen, other=0.0) / logit_scale
            chunk -= excess[:, None] * key_centre(call, seq, chunk_channels(first_channel, 0, T.qk), V)[None, :]
        chunk = (
            tl.where(seen[:, None], chunk, 0.0) * (scale_of(call.k, seq, True, V) * call.softmax_scale) * logit_scale
        )
        store_result(grad_q, seq, rows, (chunk,), first_channel, T.qk, False)


@triton.jit
def wide_key_grad(
    call: Call, gradient: Gradient, region: Region, grads: tl.tuple, V: tl.constexpr, T: tl.constexpr
) -> None:
    """`grads` are dk and dv. The grid's first axis runs over the channels of one, then of the other."""
    k_slices: tl.constexpr = (T.qk.dim + T.qk.width - 1) // T.qk.width
    seq, wanted = region_seq(call, region, V)
    start = (read_size(region.first_column) + tl.program_id(1)) * TILE
    if wanted:
        columns = start + tl.arange(0, TILE)
        seen = visible(call.keys, seq.keys, columns, V.key_mask)[:, None]
        scales = gradient_scales(call, gradient, seq, V)
        if tl.program_id(0) < k_slices:
            k_channel = tl.program_id(0) * T.qk.width
            grad_k = _multiply(call, region, seq, start, call.q, k_channel, 1, T.qk, True, V, T)[0]
            grad_k = (
                tl.where(seen, grad_k, 0.0) * (scale_of(call.q, seq, False, V) * call.softmax_scale) * scales.logits
            )
            store_result(grads[0], seq, columns, (grad_k,), k_channel, T.qk, True)
        else:
            v_channel = (tl.program_id(0) - k_slices) * T.v.width
            grad_v = _multiply(call, region, seq, start, gradient.out, v_channel, 0, T.v, True, V, T)[0]
            store_result(grads[1], seq, columns, (tl.where(seen, grad_v, 0.0) * scales.grad_v,), v_channel, T.v, True)
