"""The second pass over a tensor: fix each head's unit, and cast again where the first cast won't do."""

import triton
import triton.language as tl

from ..arguments import Call
from ..parts.sequences import Site, runs_here
from .jobs import (
    Job,
    chunk_bounds,
    first_look,
    for_each_chunk,
    head_index,
    load_rows,
    read_extremes,
    reciprocal,
    store_rows,
    unit_for,
)


@triton.jit
def _settle_chunk(call: Call, job: Job, site: Site, chunk: tl.tensor, ROLE: tl.constexpr, V: tl.constexpr) -> None:
    extremes = read_extremes(job, site, ROLE)
    split = tl.cast(True, tl.int1) if V.parts == 2 else ~runs_here(call, site, V)
    in_guess = extremes.longest * reciprocal(extremes.guess)
    guess_holds = (extremes.longest == 0) | ((in_guess >= 32.0) & (in_guess <= 32768.0))
    recast = split | ~guess_holds
    unit = tl.where(recast, unit_for(extremes.longest, 14), extremes.guess)
    if chunk == 0:
        tl.store(job.target.units + head_index(site, ROLE) * 2, unit)
        tl.store(job.target.units + head_index(site, ROLE) * 2 + 1, extremes.longest * reciprocal(unit))
    if recast:
        centre = first_look(call, job, site, ROLE, V)[0]
        first, stop = chunk_bounds(job, site, chunk, ROLE)
        for start in range(first, stop, ROLE.rows):
            x = load_rows(call, job, site, start, centre, ROLE, V)[0] * reciprocal(unit)
            store_rows(job, site, start, stop, x, 0, ROLE)
            if V.gated or V.parts == 2:
                store_rows(job, site, start, tl.where(split, stop, 0), x - x.to(tl.float16).to(tl.float32), 1, ROLE)


@triton.jit
def settle_operands(call: Call, jobs: tl.tuple, ROLES: tl.constexpr, V: tl.constexpr) -> None:
    for_each_chunk(_settle_chunk, call, jobs, ROLES, V)
