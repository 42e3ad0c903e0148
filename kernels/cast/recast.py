"""The second pass over a tensor: fix each head's scale, and cast again where the first cast won't do."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.sequences import SeqInfo
from .jobs import (
    CastJob,
    chunk_bounds,
    first_look,
    for_each_chunk,
    head_index,
    load_rows,
    read_extremes,
    reciprocal,
    scale_for,
    store_parts,
)
from .summary import store_summary


@triton.jit
def _recast_chunk(
    call: Call, job: CastJob, seq: SeqInfo, chunk: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr
) -> None:
    extremes = read_extremes(job, seq, ROLE)
    in_guess = extremes.longest * reciprocal(extremes.guess)
    guess_holds = (extremes.longest == 0) | ((in_guess >= 32.0) & (in_guess <= 32768.0))
    recast = tl.cast(True, tl.int1) if V.parts == 2 else ~guess_holds
    scale = tl.where(recast, scale_for(extremes.longest, 14), extremes.guess)
    if chunk == 0:
        tl.store(job.target.scales + head_index(seq, ROLE) * 2, scale)
        tl.store(job.target.scales + head_index(seq, ROLE) * 2 + 1, extremes.longest * reciprocal(scale))
        if ROLE.moments:
            store_summary(job, seq, extremes, ROLE)
    if recast:
        centre = first_look(call, job, seq, ROLE, V)[0]
        first, stop = chunk_bounds(job, seq, chunk, ROLE)
        for start in range(first, stop, ROLE.rows):
            x = load_rows(call, job, seq, start, centre, ROLE, V)[0] * reciprocal(scale)
            store_parts(job, seq, start, stop, x, ROLE, V)


@triton.jit
def recast_operands(call: Call, jobs: tl.tuple, ROLES: tl.constexpr, V: tl.constexpr) -> None:
    for_each_chunk(_recast_chunk, call, jobs, ROLES, V)
