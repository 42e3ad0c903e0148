"""Whether a result is large enough to drown its noise.

Any of its rows give a lower bound on its norm, so reading stops as soon as that is enough.
"""

import triton
import triton.language as tl

from ..parts.operands import result_at
from ..parts.sequences import SeqInfo, with_key_heads

LIMIT = tl.constexpr(4.5e-3)  # on the estimated error; "auto" promises 5e-3


@triton.jit
def row_squares(
    result: tl.tensor, seq: SeqInfo, rows: tl.tensor, unit: tl.tensor, DIM: tl.constexpr, OF_KEYS: tl.constexpr
) -> tl.tensor:
    """The squared norms of some rows of a result, measured in `unit`."""
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    pointers = result_at(result, with_key_heads(seq) if OF_KEYS else seq, rows[:, None], DIM, OF_KEYS) + channel
    inside = (rows[:, None] < (seq.keys.end if OF_KEYS else seq.queries.end)) & (channel < DIM)
    x = tl.load(pointers, mask=inside, other=0.0).to(tl.float32) * (1.0 / unit)
    return tl.sum(x * x, 1)


@triton.jit
def drowns(result: tl.tensor, noise: tl.tensor, seq: SeqInfo, DIM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Whether a head of a result of the queries has a norm of at least `noise / LIMIT`. False if either is NaN."""
    step: tl.constexpr = TILE // triton.next_power_of_2(DIM)
    start, total = seq.queries.first, tl.where(noise == 0, 1.0, 0.0)
    while (start < seq.queries.end) & (total < 1.0):
        total += tl.sum(row_squares(result, seq, start + tl.arange(0, step), noise / LIMIT, DIM, False), 0)
        start += step
    return total >= 1.0


@triton.jit
def span_drowns(values: tl.tensor, count: tl.tensor, noise: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`drowns` for `count` values in a row."""
    start, total = tl.cast(0, tl.int64), tl.where(noise == 0, 1.0, 0.0)
    while (start < count) & (total < 1.0):
        places = start + tl.arange(0, TILE)
        x = tl.load(values + places, mask=places < count, other=0.0) * (1.0 / (noise / LIMIT))
        total += tl.sum(x * x, 0)
        start += TILE
    return total >= 1.0
