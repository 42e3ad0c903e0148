"""dS = P (dP - delta), in the kernels that have hi + lo arithmetic.

Where one key has nearly all the weight, delta is nearly that key's dP. What is left of their difference in fp32 is
mostly rounding, which a long q or k magnifies. So the heads that "auto" raises keep delta in two parts: an anchor,
which is the mean dP in fp32, and the little that is left. "fp32" has no pass in which to find those, so it drops a
difference that is no more than rounding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import row_offset
from .scales import Gradient
from .sequences import SeqInfo

_ROUNDING_OF_DELTA = tl.constexpr(2.0**-10)  # generous, since delta may be far smaller than the terms that it sums


class Delta(NamedTuple):
    """Of some queries."""

    anchor: tl.tensor  # on the scale of dP, before the gain
    rest: tl.tensor
    rounding: tl.tensor  # a dP that is closer than this to delta counts as equal to it


@triton.jit
def complete_delta(
    stored: tl.tensor, log_weight: tl.tensor, gradient: Gradient, seq: SeqInfo, rows: tl.tensor, V: tl.constexpr
) -> Delta:
    """`stored` is what `gradient.delta` holds."""
    anchor, rounding = tl.zeros_like(stored), tl.zeros_like(stored)
    if gradient.anchor is not None:
        anchor = tl.load(gradient.anchor + row_offset(seq, 1, V) + rows, mask=rows < seq.queries.length, other=0.0)
    elif not V.lse:  # a gradient of the log-sum-exp does reach a key that has all the weight
        rounding = tl.where(log_weight >= 2.0**V.weight_shift, tl.abs(stored) * _ROUNDING_OF_DELTA, 0.0)
    return Delta(anchor, stored, rounding)


@triton.jit
def score_grads(
    weights: tl.tensor, grad_weights: tl.tensor, gain: tl.tensor, delta: Delta, KEY_AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    if V.parts == 2 and V.auto:
        grad_weights -= tl.expand_dims(delta.anchor, KEY_AXIS)
    difference = grad_weights * gain - tl.expand_dims(delta.rest, KEY_AXIS)
    if V.parts == 2 and not V.auto:
        difference = tl.where(tl.abs(difference) < tl.expand_dims(delta.rounding, KEY_AXIS), 0.0, difference)
    return weights * difference
