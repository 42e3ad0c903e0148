"""dS = P (dP - delta), in the kernels that have hi + lo arithmetic.

Where one key has nearly all the weight, delta is nearly that key's dP. What is left of their difference in fp32 is
mostly rounding, which a long q or k magnifies. So the heads that "auto" raises keep delta in two parts: an anchor,
which is the mean dP in fp32, and the little that is left. "fp32" has no pass in which to find those, so it gives no
dS to a key whose weight has rounded to 1.
"""

import triton
import triton.language as tl

from .rows import row_offset
from .scales import Gradient
from .sequences import SeqInfo


@triton.jit
def load_anchor(gradient: Gradient, seq: SeqInfo, rows: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if gradient.anchor is None:
        return tl.zeros(rows.shape, tl.float32)
    else:
        return tl.load(gradient.anchor + row_offset(seq, 1, V) + rows, mask=rows < seq.queries.length, other=0.0)


@triton.jit
def score_grads(
    weights: tl.tensor, grad_weights: tl.tensor, gain: tl.tensor, anchor: tl.tensor, delta: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    if V.parts == 2:
        if V.auto:
            grad_weights -= anchor
        elif not V.lse:  # a gradient of the log-sum-exp does reach such a key
            weights = tl.where(weights >= 2.0**V.weight_shift, 0.0, weights)
    return weights * (grad_weights * gain - delta)
