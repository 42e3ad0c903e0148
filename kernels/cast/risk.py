"""The rule by which "auto" rises from fp16 to hi + lo, for a key head and the query heads that share it.

On fp16 a gradient's error is about 3e-4 for each unit of `amplification`, and in the unluckiest heads several times
that. docs/precision.md tells how the constants were set; tests/kernels/test_precision.py holds them to the promise.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, read_size
from ..parts.centre import load_channels
from ..parts.operands import row_stride, token_at
from ..parts.sequences import SeqInfo, read_sizes, seq_info, visible
from .jobs import HEADER_FIELDS, Job, read_extremes, reciprocal, record_at

MOST_AMPLIFICATION = tl.constexpr(6.0)
ORDINARY_TAILS = tl.constexpr(2.5)  # the product of the tails of Gaussian q and k
SHARED_QUERY_WEIGHT = tl.constexpr(1.5)  # queries that agree pick the same few keys, so their errors don't average
LOCAL_OFFSET_WEIGHT = tl.constexpr(0.7)  # attention seldom stays wholly within a neighbourhood
NEIGHBOUR_PAIRS = tl.constexpr(16)


class Summary(NamedTuple):
    """One head of q, k (after centring) or v."""

    mean: tl.tensor  # of each channel
    rms: tl.tensor
    tail: tl.tensor  # the longest row over the typical one
    offset: tl.tensor  # the typical row over its typical distance from the mean row, or from the next row
    measured: tl.tensor


@triton.jit
def local_spread(
    call: Call, job: Job, seq: SeqInfo, scale: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """The variance among neighbouring keys or values, from a sample; inf if there are none.

    A query that sees only rows which are alike meets an offset, though the mean of all rows may be 0.
    """
    at_once: tl.constexpr = NEIGHBOUR_PAIRS if ROLE.width <= 128 else NEIGHBOUR_PAIRS // 4  # to spare registers
    channel = tl.arange(0, ROLE.width)
    step = tl.maximum((seq.keys.end - seq.keys.first) // NEIGHBOUR_PAIRS, 1)
    squares = tl.zeros([at_once], tl.float32)
    count = tl.zeros([at_once], tl.float32)
    for start in range(0, NEIGHBOUR_PAIRS, at_once):
        positions = seq.keys.first + (start + tl.arange(0, at_once)) * step
        seen = visible(call.keys, seq.keys, positions, V.key_mask)
        seen &= visible(call.keys, seq.keys, positions + 1, V.key_mask)
        rows = token_at(job.source, seq, tl.cast(0, tl.int32), True) + positions.to(tl.int64) * row_stride(job.source)
        following = load_channels(rows + row_stride(job.source), seen, channel, ROLE.dim).to(tl.float32)
        gap = (following - load_channels(rows, seen, channel, ROLE.dim).to(tl.float32)) * reciprocal(scale)
        squares += tl.sum(gap * gap, 1)
        count += seen.to(tl.float32)
    pairs = tl.sum(count, 0)
    return tl.where(pairs > 0, tl.sum(squares, 0) / tl.maximum(2 * pairs, 1.0), float("inf"))


@triton.jit
def summarise(call: Call, job: Job, seq: SeqInfo, ROLE: tl.constexpr, V: tl.constexpr) -> Summary:
    extremes = read_extremes(job, seq, ROLE)
    channel = tl.arange(0, ROLE.width)
    count = tl.cast(0.0, tl.float32)
    sums = tl.zeros([ROLE.width], tl.float32)
    squares = tl.zeros([ROLE.width], tl.float32)
    for chunk in tl.range(read_size(job.chunks), loop_unroll_factor=4):
        record = record_at(job, seq, chunk, ROLE)
        count += tl.load(record + 3)
        sums += tl.load(record + HEADER_FIELDS + channel)
        squares += tl.load(record + HEADER_FIELDS + ROLE.width + channel)
    mean, mean_square = sums / tl.maximum(count, 1.0), squares / tl.maximum(count, 1.0)
    energy = tl.maximum(tl.sum(mean_square, 0), 1e-30)
    spread = energy - tl.sum(mean * mean, 0)
    if ROLE.of_keys:
        local = local_spread(call, job, seq, extremes.guess, ROLE, V)
        spread = tl.minimum(spread, local / (LOCAL_OFFSET_WEIGHT * LOCAL_OFFSET_WEIGHT))
    tail = extremes.longest * reciprocal(extremes.guess) / tl.sqrt(energy)
    offset = tl.sqrt(energy / tl.maximum(spread, energy * 1e-6))
    return Summary(mean * extremes.guess, tl.sqrt(mean_square) * extremes.guess, tail, offset, extremes.measured)


@triton.jit
def length(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(x * x, 0))


@triton.jit
def amplification(q: Summary, k: Summary, v: Summary, softmax_scale: tl.tensor) -> tl.tensor:
    """By how much attention magnifies the rounding of its operands.

    A score's rounding error grows with the score, and the exponential makes it a relative one. An offset of v is
    rounded with v but cancels in dS, and what it leaves there enters dq multiplied by the offset of k.
    """
    scores = length(q.rms * k.rms * softmax_scale) * tl.maximum(q.tail * k.tail / ORDINARY_TAILS, 1.0)
    shared_scores = length(q.mean * k.rms * softmax_scale) * SHARED_QUERY_WEIGHT
    offsets = k.offset * v.offset
    return tl.sqrt(scores * scores + shared_scores * shared_scores + offsets * offsets)


@triton.jit
def choose_hi_lo(call: Call, jobs: tl.tuple, ROLES: tl.constexpr, V: tl.constexpr) -> None:
    """`jobs` are those of q, k and v."""
    sizes = read_sizes(call.sizes)
    kv_heads = sizes.heads // sizes.group
    sample, first_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads * sizes.group
    seq = seq_info(call, sizes, sample, first_head, V)
    k, v = summarise(call, jobs[1], seq, ROLES[1], V), summarise(call, jobs[2], seq, ROLES[2], V)
    safe = k.measured & v.measured
    for head in range(first_head, first_head + sizes.group):
        q = summarise(call, jobs[0], seq_info(call, sizes, sample, tl.cast(head, tl.int32), V), ROLES[0], V)
        safe &= q.measured & (amplification(q, k, v, call.softmax_scale) <= MOST_AMPLIFICATION)
    tl.store(call.hi_lo + 1 + tl.program_id(0), tl.where(safe, 0, 1))
    tl.store(call.hi_lo, 1, mask=~safe)
