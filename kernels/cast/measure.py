"""The first pass over a tensor: gather its statistics, and cast it with a guessed scale."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.sequences import SeqInfo, hi_lo_flag
from .jobs import (
    HEADER_FIELDS,
    CastJob,
    chunk_bounds,
    first_look,
    for_each_chunk,
    load_rows,
    reciprocal,
    record_at,
    row_squares_at,
    store_parts,
)


@triton.jit
def _rounding_error(x: tl.tensor) -> tl.tensor:
    """Of rounding to the 11 bits of fp16, which doesn't depend on the guess being good."""
    return x - ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _measure_chunk(
    call: Call, job: CastJob, seq: SeqInfo, chunk: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr
) -> None:
    centre, guess = first_look(call, job, seq, ROLE, V)
    to_guess = reciprocal(guess)
    largest = tl.zeros([ROLE.rows, ROLE.width], tl.float32)
    sums = tl.zeros([ROLE.rows, ROLE.width], tl.float32)
    squares = tl.zeros([ROLE.rows, ROLE.width], tl.float32)
    errors = tl.zeros([ROLE.rows, ROLE.width], tl.float32)
    longest_square = tl.zeros([ROLE.rows], tl.float32)
    count = tl.zeros([ROLE.rows], tl.float32)
    first, stop = chunk_bounds(job, seq, chunk, ROLE)
    for start in tl.range(first, stop, ROLE.rows, num_stages=3):
        x, seen = load_rows(call, job, seq, start, centre, ROLE, V)
        if V.parts == 1:
            store_parts(job, seq, start, stop, x * to_guess, ROLE, V)
        x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
        largest = tl.maximum(largest, tl.abs(x))
        x *= to_guess
        row_squares = tl.sum(x * x, 1)
        longest_square = tl.maximum(longest_square, row_squares)
        if ROLE.moments:
            sums += x
            squares += x * x
            errors += _rounding_error(x)
            count += seen.to(tl.float32)
            rows = start + tl.arange(0, ROLE.rows)
            tl.store(row_squares_at(job.target, seq, ROLE.of_keys) + rows, row_squares, mask=rows < stop)

    record = record_at(job, seq, chunk, ROLE)
    tl.store(record, guess)
    tl.store(record + 1, tl.max(tl.max(largest, 1), 0))
    tl.store(record + 2, tl.max(longest_square, 0))
    if ROLE.moments:
        tl.store(record + 3, tl.sum(count, 0))
        tl.store(record + HEADER_FIELDS + tl.arange(0, ROLE.width), tl.sum(sums, 0))
        tl.store(record + HEADER_FIELDS + ROLE.width + tl.arange(0, ROLE.width), tl.sum(squares, 0))
        tl.store(record + HEADER_FIELDS + 2 * ROLE.width + tl.arange(0, ROLE.width), tl.sum(errors, 0))
        # Every head starts on fp16, and the checks only ever raise these flags.
        tl.store(call.hi_lo, 0, mask=tl.program_id(0) == 0)
        tl.store(hi_lo_flag(call, seq), 0, mask=chunk == 0)


@triton.jit
def measure_operands(call: Call, jobs: tl.tuple, ROLES: tl.constexpr, V: tl.constexpr) -> None:
    for_each_chunk(_measure_chunk, call, jobs, ROLES, V)
