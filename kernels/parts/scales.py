"""Scales that take the numbers inside a kernel back to true values.

A cast operand is stored divided by a power of two for each head, so that it fills the range of fp16: its true value is
`stored * scale`. For operands that were not cast, every scale is the constant 1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, View
from .sequences import SeqInfo

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
TINY = tl.constexpr(2e-38)  # just above the smallest normal fp32


class Gradient(NamedTuple):
    """The incoming gradients, and the row sums that the backward kernels derive from them."""

    out: View
    lse: tl.tensor  # fp32 [batch, heads, q_len]; 0 for rows that see nothing
    lse_absmax: tl.tensor  # fp32 [samples, heads]: the largest magnitude in `lse`
    delta: tl.tensor  # for each query, rowsum(dO * O) - dLSE, on the scale of `dP * gain`
    anchor: tl.tensor = None  # for the heads that "auto" raises; see `parts.score_grads`
    key_norms: tl.tensor = None  # under "auto", fp32 [batch, kv_heads, 2, k_len]: the norms of dk's rows, then dv's


class Tangents(NamedTuple):
    """The incoming tangents of forward-mode differentiation."""

    q: View
    k: View
    v: View
    bias: View | None
    bias_absmax: tl.tensor  # the largest magnitude in `bias`


class GradientScales(NamedTuple):
    """Kernels form dS as `weights * (dP * gain - delta)`, with a gain that makes it fill the range of fp16."""

    gain: tl.tensor
    from_product: tl.tensor  # delta = rowsum(stored dO * O) * from_product - dLSE * from_lse
    from_lse: tl.tensor
    logits: tl.tensor  # the true dS is the kernel's times this
    grad_v: tl.tensor  # the true dV is `weights @ dO` times this


@triton.jit
def scale_field(view: View, seq: SeqInfo, FIELD: tl.constexpr, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if V.scaled:
        heads = seq.sizes.heads // seq.sizes.group if OF_KEYS else seq.sizes.heads
        value = tl.load(view.scales + (seq.sample * heads + (seq.kv_head if OF_KEYS else seq.head)) * 2 + FIELD)
    else:
        value = tl.cast(1.0, tl.float32)
    return value


@triton.jit
def scale_of(view: View, seq: SeqInfo, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return scale_field(view, seq, 0, OF_KEYS, V)


@triton.jit
def longest_row(view: View, seq: SeqInfo, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return scale_field(view, seq, 1, OF_KEYS, V)


@triton.jit
def product_scale(call: Call, q: View, k: View, seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    """Takes the stored `q @ k.T` to true scores. Never 0, since it multiplies the -inf of hidden scores."""
    return tl.maximum(scale_of(q, seq, False, V) * scale_of(k, seq, True, V) * call.softmax_scale, TINY)


@triton.jit
def keep_rate(call: Call, V: tl.constexpr) -> tl.tensor:
    return tl.cast(call.keep_rate if V.dropout else 1.0, tl.float32)


@triton.jit
def validity(seq: SeqInfo) -> tl.tensor:
    """1, or NaN to poison the results of a sample whose padding mask or offsets held a wrong value."""
    return seq.queries.validity * seq.keys.validity


@triton.jit
def normalise(sums: tl.tensor, live: tl.tensor, share: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`sums * share * scale` where `live`, else `0 * scale`. If cast, `share * scale` could underflow."""
    return (
        tl.where(live, sums * share, 0.0) * scale if V.scaled else tl.where(live, sums * (share * scale), 0.0 * scale)
    )


@triton.jit
def gradient_scales(call: Call, gradient: Gradient, seq: SeqInfo, V: tl.constexpr) -> GradientScales:
    weight_scale: tl.constexpr = 0.5**V.weight_shift
    grad_scale, value_scale = scale_of(gradient.out, seq, False, V), scale_of(call.v, seq, True, V)
    dp_scale = grad_scale * value_scale / keep_rate(call, V)
    if V.scaled:
        # |dS| <= 2 p (1 - p) |dO| |v| + p |dLSE|, which this gain maps to at most 2**15.
        bound = 0.5 * longest_row(gradient.out, seq, False, V) * longest_row(call.v, seq, True, V)
        if V.lse:
            bound += tl.load(gradient.lse_absmax + seq.sample * seq.sizes.heads + seq.head) / dp_scale
        gain = 32768.0 * weight_scale / tl.where(bound > 0, tl.maximum(bound, 1e-30), 1.0)
    else:
        gain = tl.cast(weight_scale, tl.float32)
    return GradientScales(
        gain,
        gain * keep_rate(call, V) / value_scale,
        gain / dp_scale,
        dp_scale * (weight_scale / gain) * validity(seq),
        grad_scale * weight_scale / keep_rate(call, V) * validity(seq),
    )
