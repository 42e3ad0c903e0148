"""What the cast's kernels share: one tensor's job, its rows, and the record of its statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, View, read_size
from ..parts.centre import centre_of, load_channels, sample_rows
from ..parts.operands import in_elements, row_stride, token_at
from ..parts.sequences import SeqInfo, read_sizes, seq_info, visible

MOST_CHUNKS = tl.constexpr(32)
HEADER_FIELDS = tl.constexpr(4)


class CastJob(NamedTuple):
    """One tensor to cast. Several programs share a head, each with a chunk of its rows and a record of statistics.

    A record holds the guessed scale and the largest magnitude; then, of the values divided by that scale, the largest
    squared norm of a row. With `Role.moments` there follow the number of rows, and each channel's sums of the values,
    of their squares and of their rounding errors.
    """

    source: View
    target: View
    records: tl.tensor  # fp32 [samples, heads, chunks, Role.record_length]
    chunks: int  # programs that share a head; multiplied by ALIGNMENT


class Role(NamedTuple):
    """What the kernels know of a `CastJob` at compile time."""

    of_keys: bool
    dim: int
    width: int  # the next power of two
    rows: int  # in a tile
    centred: bool
    may_hide_keys: bool  # see `centre_of`
    moments: bool  # whether the target's `Statistics` are gathered
    record_length: int


class Extremes(NamedTuple):
    guess: tl.tensor
    longest: tl.tensor  # a bound on the norm of a row, in true values
    measured: tl.tensor  # false if the guess was so far off that the squares overflowed or vanished


@triton.jit
def head_count(seq: SeqInfo, ROLE: tl.constexpr) -> tl.tensor:
    return seq.sizes.heads // seq.sizes.group if ROLE.of_keys else seq.sizes.heads


@triton.jit
def head_index(seq: SeqInfo, ROLE: tl.constexpr) -> tl.tensor:
    return seq.sample.to(tl.int64) * head_count(seq, ROLE) + (seq.kv_head if ROLE.of_keys else seq.head)


@triton.jit
def row_squares_at(view: View, seq: SeqInfo, OF_KEYS: tl.constexpr) -> tl.tensor:
    """This sample's and head's first token in `Statistics.row_squares`."""
    heads = seq.sizes.heads // seq.sizes.group if OF_KEYS else seq.sizes.heads
    head = seq.batch.to(tl.int64) * heads + (seq.kv_head if OF_KEYS else seq.head)
    first = head * seq.sizes.k_len + seq.keys.origin if OF_KEYS else head * seq.sizes.q_len + seq.queries.origin
    return view.statistics.row_squares + first


@triton.jit
def _run_chunk(BODY: tl.constexpr, call: Call, job: CastJob, ROLE: tl.constexpr, V: tl.constexpr) -> None:
    """Heads vary fastest, since they are neighbours in memory."""
    sizes = read_sizes(call.sizes)
    heads = sizes.heads // sizes.group if ROLE.of_keys else sizes.heads
    chunks = read_size(job.chunks)
    sample = tl.program_id(0) // heads // chunks
    if sample < sizes.samples:
        seq = seq_info(call, sizes, sample, tl.program_id(0) % heads * (sizes.heads // heads), V)
        BODY(call, job, seq, tl.program_id(0) // heads % chunks, ROLE, V)


@triton.jit
def for_each_chunk(BODY: tl.constexpr, call: Call, jobs: tl.tuple, ROLES: tl.constexpr, V: tl.constexpr) -> None:
    """The grid's second axis picks the job."""
    for index in tl.static_range(len(ROLES)):
        if tl.program_id(1) == index:
            _run_chunk(BODY, call, jobs[index], ROLES[index], V)


@triton.jit
def chunk_bounds(job: CastJob, seq: SeqInfo, chunk: tl.tensor, ROLE: tl.constexpr) -> tl.tuple:
    length = seq.keys.length if ROLE.of_keys else seq.queries.length
    size = tl.cdiv(tl.cdiv(length, ROLE.rows), read_size(job.chunks)) * ROLE.rows
    return chunk * size, tl.minimum(chunk * size + size, length)


@triton.jit
def record_at(job: CastJob, seq: SeqInfo, chunk: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    return job.records + (head_index(seq, ROLE) * read_size(job.chunks) + chunk) * ROLE.record_length


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """inf and NaN count as 0: they pass through the cast, and must not flush the finite values around them."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def scale_for(size: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """The power of two that divides `size` down, or up, to between 2**EXPONENT and twice that."""
    exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - EXPONENT, 1)
    return tl.where(size > 0, (exponent << 23).to(tl.float32, bitcast=True), 1.0)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """Exact, which the GPU's division is not bound to be."""
    return ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def first_look(call: Call, job: CastJob, seq: SeqInfo, ROLE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The centre, and a scale that leaves room for rows about 64 times longer than the sampled ones."""
    sample, seen = sample_rows(job.source, call, seq, tl.arange(0, ROLE.width), ROLE.dim, ROLE.of_keys, V)
    centre = centre_of(sample, seen, ROLE.may_hide_keys) if ROLE.centred else tl.zeros([ROLE.width], tl.float32)
    largest = tl.max(tl.max(magnitude(tl.where(seen[:, None], sample - centre[None, :], 0.0)), 1), 0)
    return centre, scale_for(largest, 6)


@triton.jit
def load_rows(
    call: Call, job: CastJob, seq: SeqInfo, start: tl.tensor, centre: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    steps = tl.arange(0, ROLE.rows)
    if ROLE.of_keys:
        seen = visible(call.keys, seq.keys, start + steps, V.key_mask)
    else:
        seen = visible(call.queries, seq.queries, start + steps, V.query_mask)
    rows = token_at(job.source, seq, start, ROLE.of_keys) + steps * row_stride(job.source)
    x = load_channels(rows, seen, tl.arange(0, ROLE.width), ROLE.dim).to(tl.float32)
    if ROLE.centred:
        x = tl.where(seen[:, None], x - centre[None, :], 0.0)
    return x, seen


@triton.jit
def _store_rows(
    job: CastJob, seq: SeqInfo, start: tl.tensor, stop: tl.tensor, x: tl.tensor, PART: tl.constexpr, ROLE: tl.constexpr
) -> None:
    steps, channel = tl.arange(0, ROLE.rows)[:, None], tl.arange(0, ROLE.width)[None, :]
    first = token_at(job.target, seq, start, ROLE.of_keys) + PART * in_elements(job.target, job.target.strides.low)
    inside = (start + steps < stop) & (channel < (ROLE.dim + 7) // 8 * 8)
    tl.store(first + steps * row_stride(job.target) + channel, x.to(job.target.data.dtype.element_ty), mask=inside)


@triton.jit
def store_parts(
    job: CastJob, seq: SeqInfo, start: tl.tensor, stop: tl.tensor, x: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr
) -> None:
    _store_rows(job, seq, start, stop, x, 0, ROLE)
    if V.auto or V.parts == 2:
        _store_rows(job, seq, start, stop, x - x.to(tl.float16).to(tl.float32), 1, ROLE)


@triton.jit
def read_extremes(job: CastJob, seq: SeqInfo, ROLE: tl.constexpr) -> Extremes:
    chunks = tl.arange(0, MOST_CHUNKS)
    records, exists = record_at(job, seq, chunks, ROLE), chunks < read_size(job.chunks)
    guess = tl.load(record_at(job, seq, 0, ROLE))
    largest = tl.max(tl.load(records + 1, mask=exists, other=0.0), 0)
    longest_square = tl.max(tl.load(records + 2, mask=exists, other=0.0), 0)
    in_guess = largest * reciprocal(guess)
    measured = (largest == 0) | ((in_guess > 1e-9) & (in_guess < 1e12))
    longest = tl.where(measured, tl.sqrt(longest_square) * guess, largest * ROLE.dim**0.5)
    return Extremes(guess, longest, measured)
