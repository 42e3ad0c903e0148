"""What the numbers inside a kernel are worth, when operands were scaled into the range of fp16."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, View
from .sequences import Site

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
TINY = tl.constexpr(2e-38)  # just above the smallest normal fp32


class Gradient(NamedTuple):
    """The incoming gradients, and the row sums that the backward kernels derive from them."""

    out: View
    lse: tl.tensor  # fp32 [batch, heads, q_len]; 0 for rows that see nothing
    lse_peak: tl.tensor  # fp32 [samples, heads]: the largest magnitude in `lse`
    delta: tl.tensor  # for each query, rowsum(dO * O) - dLSE, in the units of dP times the gain


class GradientUnits(NamedTuple):
    """Kernels form dS as `weights * (dP * gain - delta)`, with a gain that makes it fill the range of fp16."""

    gain: tl.tensor
    from_product: tl.tensor  # takes rowsum(stored dO * O) to delta
    from_lse: tl.tensor  # takes dLSE to delta
    logits: tl.tensor  # what a 1 in dS is worth
    grad_v: tl.tensor  # what a 1 in `weights @ dO` is worth


@triton.jit
def unit_field(view: View, site: Site, FIELD: tl.constexpr, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if V.scaled:
        heads = site.sizes.heads // site.sizes.group if OF_KEYS else site.sizes.heads
        value = tl.load(view.units + (site.sample * heads + (site.kv_head if OF_KEYS else site.head)) * 2 + FIELD)
    else:
        value = tl.cast(1.0, tl.float32)
    return value


@triton.jit
def unit_of(view: View, site: Site, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return unit_field(view, site, 0, OF_KEYS, V)


@triton.jit
def longest_row(view: View, site: Site, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return unit_field(view, site, 1, OF_KEYS, V)


@triton.jit
def product_unit(call: Call, q: View, k: View, site: Site, V: tl.constexpr) -> tl.tensor:
    """The score that a 1 in `q @ k.T` stands for. Never 0, since hidden scores are -inf."""
    return tl.maximum(unit_of(q, site, False, V) * unit_of(k, site, True, V) * call.scale, TINY)


@triton.jit
def keep_rate(call: Call, V: tl.constexpr) -> tl.tensor:
    return tl.cast(call.keep_rate if V.dropout else 1.0, tl.float32)


@triton.jit
def validity(site: Site) -> tl.tensor:
    return site.queries.validity * site.keys.validity


@triton.jit
def normalise(sums: tl.tensor, live: tl.tensor, share: tl.tensor, unit: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`sums * share * unit` where `live`, and else `0 * unit`. A scaled operand's unit may be too small to go first."""
    return tl.where(live, sums * share, 0.0) * unit if V.scaled else tl.where(live, sums * (share * unit), 0.0 * unit)


@triton.jit
def gradient_units(call: Call, gradient: Gradient, site: Site, V: tl.constexpr) -> GradientUnits:
    weight_unit: tl.constexpr = 0.5**V.weight_shift
    grad_unit, value_unit = unit_of(gradient.out, site, False, V), unit_of(call.v, site, True, V)
    dp_unit = grad_unit * value_unit / keep_rate(call, V)
    if V.scaled:
        # |dS| <= 2 p (1 - p) |dO| |v| + p |dLSE|, which this gain maps to at most 2**15.
        bound = 0.5 * longest_row(gradient.out, site, False, V) * longest_row(call.v, site, True, V)
        if V.lse:
            bound += tl.load(gradient.lse_peak + site.sample * site.sizes.heads + site.head) / dp_unit
        gain = 32768.0 * weight_unit / tl.where(bound > 0, tl.maximum(bound, 1e-30), 1.0)
    else:
        gain = tl.cast(weight_unit, tl.float32)
    return GradientUnits(
        gain,
        gain * keep_rate(call, V) / value_unit,
        gain / dp_unit,
        dp_unit * (weight_unit / gain) * validity(site),
        grad_unit * weight_unit / keep_rate(call, V) * validity(site),
    )
