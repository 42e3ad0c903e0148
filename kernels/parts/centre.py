"""The mean key of a head, called its centre: an offset that all its keys share.

Softmax ignores it, but rounding does not: it takes mantissa bits from cast keys, and enters dq wherever a rounded row
of dS fails to sum to zero. Any vector near the offset removes both, so a few rows are enough to find one.
"""

import triton
import triton.language as tl

from ..arguments import Call, View
from .operands import row_stride, token_at
from .sequences import SeqInfo, visible

SAMPLE_ROWS = tl.constexpr(16)


@triton.jit
def load_channels(
    rows: tl.tensor, seen: tl.tensor, channel: tl.tensor, DIM: tl.constexpr, WHOLE: tl.constexpr = False
) -> tl.tensor:
    """Load `channel` of the aligned `rows`; `WHOLE` says that every channel exists."""
    step: tl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth
    inside = seen[:, None]
    if not WHOLE:
        inside &= channel[None, :] < (DIM + step - 1) // step * step
    return tl.load(rows[:, None] + channel[None, :], mask=inside, other=0.0)


@triton.jit
def sample_rows(
    view: View, call: Call, seq: SeqInfo, channel: tl.tensor, DIM: tl.constexpr, OF_KEYS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Evenly spaced rows in fp32, and which of them are visible."""
    span = seq.keys if OF_KEYS else seq.queries
    step = tl.maximum((span.end - span.first) // SAMPLE_ROWS, 1)
    positions = span.first + tl.arange(0, SAMPLE_ROWS) * step
    seen = visible(call.keys if OF_KEYS else call.queries, span, positions, V.key_mask if OF_KEYS else V.query_mask)
    rows = token_at(view, seq, tl.cast(0, tl.int32), OF_KEYS) + positions.to(tl.int64) * row_stride(view)
    return load_channels(rows, seen, channel, DIM).to(tl.float32), seen


@triton.jit
def centre_of(sample: tl.tensor, seen: tl.tensor, MAY_HIDE_KEYS: tl.constexpr) -> tl.tensor:
    """The mean in channels where it outweighs the spread. Elsewhere 0, which leaves ordinary keys as they are.

    If a mask or bias `MAY_HIDE_KEYS`, hidden ones could make up the mean, so one far larger than some key is dropped.
    """
    share = tl.where(seen, 1.0 / tl.maximum(tl.sum(seen.to(tl.float32), 0), 1.0), 0.0)[:, None]
    mean = tl.sum(sample * share, 0)
    spread = tl.sum(tl.abs(sample - mean[None, :]) * share, 0)
    centre = tl.where(tl.abs(mean) > 1.25 * spread, mean, 0.0)
    if MAY_HIDE_KEYS:
        smallest = tl.min(tl.where(seen, tl.sum(tl.abs(sample), 1), float("inf")), 0)
        centre = tl.where(tl.sum(tl.abs(centre), 0) > 2.0 * smallest, 0.0, centre)
    return centre


@triton.jit
def key_centre(call: Call, seq: SeqInfo, channel: tl.tensor, V: tl.constexpr) -> tl.tensor:
    sample, seen = sample_rows(call.k, call, seq, channel, V.qk.dim, True, V)
    return centre_of(sample, seen, V.mask.present or V.sparse or V.bias.present)
