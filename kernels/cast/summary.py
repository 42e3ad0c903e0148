"""What "auto" keeps of a head of a cast operand, from which `check` tells how much noise its rounding makes."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import View, read_size
from ..parts.scales import longest_row, scale_of
from ..parts.sequences import SeqInfo
from .jobs import HEADER_FIELDS, CastJob, Extremes, head_index, record_at, row_squares_at

SUMMARY_FIELDS = tl.constexpr(4)  # then two for each channel
_SUBNORMAL_SQUARE = tl.constexpr(1e-9)  # a row this small may have lost bits to the end of fp16's range


class Summary(NamedTuple):
    """All squares are relative to that of the longest row, so no product of them can overflow."""

    longest: tl.tensor  # the norm of the longest row, in true values
    squares: tl.tensor  # each channel's mean square
    variances: tl.tensor  # each channel's
    shared_error: tl.tensor  # the squared norm of the rows' mean rounding error, which is large if rows repeat
    partial_sum: tl.tensor  # the largest squared norm that a running sum of the rows reaches, each over their number
    count: tl.tensor  # of the rows that are no padding
    to_relative: tl.tensor  # for `Statistics.row_squares`; NaN if the head could not be measured


@triton.jit
def store_summary(job: CastJob, seq: SeqInfo, extremes: Extremes, ROLE: tl.constexpr) -> None:
    channel = tl.arange(0, ROLE.width)
    count, partial_sum = tl.cast(0.0, tl.float32), tl.cast(0.0, tl.float32)
    sums = tl.zeros([ROLE.width], tl.float32)
    squares = tl.zeros([ROLE.width], tl.float32)
    errors = tl.zeros([ROLE.width], tl.float32)
    to_longest = tl.where(extremes.longest > 0, extremes.guess / extremes.longest, 0.0)
    for chunk in tl.range(read_size(job.chunks), loop_unroll_factor=4):
        record = record_at(job, seq, chunk, ROLE)
        count += tl.load(record + 3)
        sums += tl.load(record + HEADER_FIELDS + channel) * to_longest
        squares += tl.load(record + HEADER_FIELDS + ROLE.width + channel) * to_longest * to_longest
        errors += tl.load(record + HEADER_FIELDS + 2 * ROLE.width + channel) * to_longest
        partial_sum = tl.maximum(partial_sum, tl.sum(sums * sums, 0))

    share = 1.0 / tl.maximum(count, 1.0)
    mean, squares, errors = sums * share, squares * share, errors * share
    fields = job.target.statistics.summary + head_index(seq, ROLE) * (SUMMARY_FIELDS + 2 * ROLE.dim)
    tl.store(fields, tl.sum(errors * errors, 0))
    tl.store(fields + 1, partial_sum * share * share)
    tl.store(fields + 2, tl.where(extremes.measured, to_longest * to_longest, float("nan")))
    tl.store(fields + 3, count)
    tl.store(fields + SUMMARY_FIELDS + channel, squares, mask=channel < ROLE.dim)
    variances = tl.maximum(squares - mean * mean, 0.0)
    tl.store(fields + SUMMARY_FIELDS + ROLE.dim + channel, variances, mask=channel < ROLE.dim)


@triton.jit
def load_summary(view: View, seq: SeqInfo, DIM: tl.constexpr, OF_KEYS: tl.constexpr, V: tl.constexpr) -> Summary:
    heads = seq.sizes.heads // seq.sizes.group if OF_KEYS else seq.sizes.heads
    head = seq.sample.to(tl.int64) * heads + (seq.kv_head if OF_KEYS else seq.head)
    fields = view.statistics.summary + head * (SUMMARY_FIELDS + 2 * DIM)
    channel = tl.arange(0, triton.next_power_of_2(DIM))
    to_relative = tl.load(fields + 2)
    return Summary(
        scale_of(view, seq, OF_KEYS, V) * longest_row(view, seq, OF_KEYS, V) + 0.0 * to_relative,  # NaN passes on
        tl.load(fields + SUMMARY_FIELDS + channel, mask=channel < DIM, other=0.0),
        tl.load(fields + SUMMARY_FIELDS + DIM + channel, mask=channel < DIM, other=0.0),
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 3),
        to_relative,
    )


@triton.jit
def load_row_squares(view: View, summary: Summary, seq: SeqInfo, rows: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    """The squared norms of some rows, relative to the longest."""
    exist = rows < (seq.keys.length if OF_KEYS else seq.queries.length)
    squares = tl.load(row_squares_at(view, seq, OF_KEYS) + rows, mask=exist, other=0.0) * summary.to_relative
    return tl.where(squares > 0, squares + _SUBNORMAL_SQUARE, 0.0)
