"""From the products q.k to softmax weights, the same way in every pass.

`rows` and `columns` are query and key positions, shaped to broadcast to the tile, which may be transposed.
"""

import triton
import triton.language as tl

from ..arguments import Call, View
from .mask_rules import allows
from .operands import matrix_at, row_stride
from .scales import LOG2_E
from .sequences import SeqInfo


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32 near 0 too, where a softcap spends its time and the exponential form cancels."""
    square = x * x
    near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + square * 15.0))
    return tl.where(square < 1.0, near, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def load_pairs(view: View, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    """A tile of a bias or mask, or only a row or column of it where it is broadcast."""
    step: tl.constexpr = 128 // view.data.dtype.element_ty.primitive_bitwidth
    pointers = matrix_at(view, seq, seq.head)
    inside = tl.cast(True, tl.int1)
    if EXTENT.by_query:
        rows += seq.queries.origin
        pointers += rows.to(tl.int64) * row_stride(view)
        inside &= rows < seq.sizes.q_len
    if EXTENT.by_key:
        columns += seq.keys.origin
        pointers += columns
        inside &= columns < (seq.sizes.k_len + (step - 1)) // step * step  # whole 16-byte loads
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def log2_scale(scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The factor on `logits - row_max` inside exp2. It includes `scale`, unless `to_logits` had to apply that."""
    return tl.cast(LOG2_E, tl.float32) if V.bias.present or V.alibi or V.softcap else scale * LOG2_E


@triton.jit
def load_bias(view: View, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return load_pairs(view, seq, rows, columns, V.bias).to(tl.float32) if V.bias.present else tl.cast(0.0, tl.float32)


@triton.jit
def to_logits(
    products: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    call: Call,
    seq: SeqInfo,
    rows: tl.tensor,
    columns: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Apply the scale, softcap, bias and dense mask to q.k. Also gives the softcap's derivative.

    With nothing to add or cap, the products stay unscaled, and `log2_scale` applies the scale later at no cost.

    Each rounding is spelled out as an fma: the passes must agree to the bit, or huge scores would overflow in one.
    """
    logits = products
    cap_slope = tl.cast(1.0, tl.float32)
    if V.softcap:
        logits = tanh(products * (scale / call.softcap))
        cap_slope = tl.fma(-logits, logits, 1.0)
        scale = tl.cast(call.softcap, tl.float32)
    if V.bias.present or V.alibi or V.softcap:
        logits = tl.fma(logits, scale, bias)
    if V.alibi:
        slope = tl.load(call.slopes + seq.sample * seq.sizes.heads + seq.head)
        logits = tl.fma(tl.abs(rows + seq.diagonal - columns).to(tl.float32), -slope, logits)
    if V.mask.present:
        logits = tl.where(load_pairs(call.mask, seq, rows, columns, V.mask) != 0, logits, float("-inf"))
    return logits, cap_slope


@triton.jit
def in_window(seen: tl.tensor, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.window:
        seen = seen & allows(seq.sizes.rules, seq.diagonal, rows, columns)
    return seen


@triton.jit
def hide(
    logits: tl.tensor, seen: tl.tensor, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """-inf where padding (`seen` is false) or a mask rule hides the pair."""
    return tl.where(in_window(seen, seq, rows, columns, V), logits, float("-inf"))


@triton.jit
def weigh(
    logits: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor, log_weight: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Softmax weights. Subtracting the row maximum before scaling is exact for the largest logit, however large."""
    if V.parts == 2:  # the log-weight is no logarithm then; see `parts.rows`
        is_empty = log_weight == float("-inf")
        exponents = tl.fma(logits - row_max, scale_log2, tl.where(is_empty, log_weight, 0.0))
        return tl.exp2(exponents) * tl.where(is_empty, 0.0, log_weight)
    else:
        return tl.exp2(tl.fma(logits - row_max, scale_log2, log_weight))


@triton.jit
def weigh_unnormalised(logits: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For a running softmax. The largest logit so far gets 2**weight_shift."""
    log_weight = tl.cast(2.0**V.weight_shift if V.parts == 2 else V.weight_shift, tl.float32)
    return weigh(logits, finite_max(row_max)[:, None], scale_log2, log_weight, V)


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen nothing yet subtracts 0, since -inf - -inf is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
