"""From the products q.k to softmax weights, the same way in every pass.

`rows` and `columns` are query and key positions, shaped to broadcast to the tile, whichever way it is turned.
"""

import triton
import triton.language as tl

from ..arguments import Call, View
from .operands import matrix_at, row_stride
from .scales import LOG2_E
from .sequences import Site


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32 near 0 too, where a softcap spends its time and the exponential form cancels."""
    square = x * x
    near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + square * 15.0))
    return tl.where(square < 1.0, near, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def load_pairs(view: View, site: Site, rows: tl.tensor, columns: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    """A tile of a bias or mask, or only a row or column of it where it is broadcast."""
    step: tl.constexpr = 128 // view.data.dtype.element_ty.primitive_bitwidth
    pointers = matrix_at(view, site, site.head)
    inside = tl.cast(True, tl.int1)
    if EXTENT.by_query:
        rows += site.queries.origin
        pointers += rows.to(tl.int64) * row_stride(view)
        inside &= rows < site.sizes.q_len
    if EXTENT.by_key:
        columns += site.keys.origin
        pointers += columns
        inside &= columns < (site.sizes.k_len + (step - 1)) // step * step  # whole 16-byte loads
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def logit_rate(unit: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Takes a difference of logits to a power of two. Products that nothing is added to stay unscaled until then."""
    return tl.cast(LOG2_E, tl.float32) if V.bias.present or V.alibi or V.softcap else unit * LOG2_E


@triton.jit
def load_bias(view: View, site: Site, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return load_pairs(view, site, rows, columns, V.bias).to(tl.float32) if V.bias.present else tl.cast(0.0, tl.float32)


@triton.jit
def to_logits(
    products: tl.tensor,
    unit: tl.tensor,
    bias: tl.tensor,
    call: Call,
    site: Site,
    rows: tl.tensor,
    columns: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Scale, softcap, bias and dense mask. Also gives the softcap's derivative.

    Each rounding is spelled out as an fma: the passes must agree to the bit, or huge scores would overflow in one.
    """
    logits = products
    cap_slope = tl.cast(1.0, tl.float32)
    if V.softcap:
        logits = tanh(products * (unit / call.softcap))
        cap_slope = tl.fma(-logits, logits, 1.0)
        unit = tl.cast(call.softcap, tl.float32)
    if V.bias.present or V.alibi or V.softcap:
        logits = tl.fma(logits, unit, bias)
    if V.alibi:
        slope = tl.load(call.slopes + site.sample * site.sizes.heads + site.head)
        logits = tl.fma(tl.abs(rows + site.diagonal - columns).to(tl.float32), -slope, logits)
    if V.mask.present:
        logits = tl.where(load_pairs(call.mask, site, rows, columns, V.mask) != 0, logits, float("-inf"))
    return logits, cap_slope


@triton.jit
def in_window(seen: tl.tensor, site: Site, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.window:
        facing = rows + site.diagonal
        seen = seen & (columns >= facing - site.sizes.window_left) & (columns <= facing + site.sizes.window_right)
    return seen


@triton.jit
def hide(
    logits: tl.tensor, seen: tl.tensor, site: Site, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Hide what padding (`seen` is false) or the window hides."""
    return tl.where(in_window(seen, site, rows, columns, V), logits, float("-inf"))


@triton.jit
def weigh(logits: tl.tensor, peak: tl.tensor, rate: tl.tensor, log_weight: tl.tensor) -> tl.tensor:
    """Subtracting the peak before scaling is exact for the largest logit, however large."""
    return tl.exp2(tl.fma(logits - peak, rate, log_weight))


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """A row that has seen nothing yet subtracts 0, since -inf - -inf is NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)
