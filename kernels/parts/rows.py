"""What is kept for each query between the passes: its softmax statistics, and its delta in the backward pass.

Where FlashAttention keeps one log-sum-exp, we keep a row maximum and a log-weight, so that a normalised weight is
`exp2((logit - row_max) * scale_log2 + log_weight)`. Each is a plane of a buffer `[batch, heads, planes, rows]`.
A sum in the exponent would cost hi + lo three bits, so it keeps `2**log_weight` instead, and -inf for an empty row.

Each sample's rows start on a multiple of ROW_STEP, and each buffer ends in ROW_SLACK spare entries. So whole tiles
load as unmasked vectors, and what lies past a sample's end is cleared afterwards, in edge tiles alone.
"""

import triton
import triton.language as tl

from ..arguments import Call
from .scales import LN_2, validity
from .sequences import SeqInfo, tiles_per_head

ROW_STEP = tl.constexpr(4)
ROW_SLACK = tl.constexpr(256)
SMALL_ROW_MAX = tl.constexpr(128.0)  # in powers of two; fp32 then holds a log-weight to 2**-17


@triton.jit
def plane_length(seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    return tiles_per_head(seq.sizes, seq.sizes.q_len, ROW_STEP, V) * ROW_STEP


@triton.jit
def row_offset(seq: SeqInfo, PLANES: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Of this sample's and head's first query in a `[batch, heads, PLANES, plane_length]` buffer."""
    offset = (seq.batch.to(tl.int64) * seq.sizes.heads + seq.head) * PLANES * plane_length(seq, V)
    if V.packed:
        offset += (seq.queries.origin // ROW_STEP + seq.sample) * ROW_STEP
    return offset


@triton.jit
def lse_offset(seq: SeqInfo) -> tl.tensor:
    """Of this sample's and head's first query in a plain `[batch, heads, q_len]`."""
    return (seq.batch.to(tl.int64) * seq.sizes.heads + seq.head) * seq.sizes.q_len + seq.queries.origin


@triton.jit
def store_softmax(
    call: Call,
    lse: tl.tensor,
    seq: SeqInfo,
    rows: tl.tensor,
    live: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scale_log2: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A large row maximum is stored apart from the sum: one log-sum-exp near -1e9 would lose the sum.

    Except in hi + lo, a small one is folded into the log-weight and stored as 0, so a backward may skip the maxima.
    """
    exists = rows < seq.queries.length
    log_sum = tl.log2(tl.where(live, row_sum * 0.5**V.weight_shift, 1.0))
    row_max = tl.where(live, row_max, 0.0)
    if V.parts == 2:
        stored_max = row_max
        log_weight = tl.div_rn(tl.full(rows.shape, 4.0**V.weight_shift, tl.float32), tl.where(live, row_sum, 1.0))
    else:
        is_small = tl.abs(row_max * scale_log2) < SMALL_ROW_MAX
        stored_max = tl.where(is_small, 0.0, row_max)
        log_weight = V.weight_shift - log_sum - tl.where(is_small, row_max * scale_log2, 0.0)
    pointers = call.softmax + row_offset(seq, 2, V) + rows
    tl.store(pointers, stored_max, mask=exists)
    tl.store(pointers + plane_length(seq, V), tl.where(live, log_weight, float("-inf")), mask=exists)
    if V.auto and V.parts == 1:
        largest = tl.where(live, tl.minimum(2.0**V.weight_shift / row_sum, 1.0), 0.0)
        tl.store(call.largest_weights + row_offset(seq, 1, V) + rows, largest, mask=exists)
    if lse is not None:
        value = tl.where(live, row_max * (scale_log2 * LN_2) + log_sum * LN_2, float("-inf"))
        tl.store(lse + lse_offset(seq) + rows, value * validity(seq), mask=exists)


@triton.jit
def load_softmax(call: Call, seq: SeqInfo, rows: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The row maximum and log-weight with which `weigh` gives normalised weights. An empty row's log-weight is -inf."""
    pointers = call.softmax + row_offset(seq, 2, V) + rows
    return tl.load(pointers), tl.load(pointers + plane_length(seq, V))


@triton.jit
def clear_rows(seen: tl.tensor, row_max: tl.tensor, log_weight: tl.tensor, delta: tl.tensor) -> tl.tuple:
    return tl.where(seen, row_max, 0.0), tl.where(seen, log_weight, float("-inf")), tl.where(seen, delta, 0.0)
