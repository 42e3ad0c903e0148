"""Spare warps of the one-pass kernel zero dq's accumulator ahead of the warpgroups, and cast it to dq behind them.

Each head has a counter in global memory. It counts the head's blocks as they are zeroed, and then its tiles of keys as
they finish adding. Other streams may hold some processors, so no program ever waits for one that may not have started:
whoever needs a block zeroed claims it, and a last kernel casts whatever was not ready in time.
"""

from typing import Any, NamedTuple

from ...arguments import Call
from ...parts.operands import result_at
from ...parts.scales import Gradient, gradient_scales, scale_of
from ...parts.sequences import SeqInfo, read_sizes, runs_here, seq_info
from .. import tiles
from ..dialect import barrier, gl, gluon
from ..ptx import await_bulk_writes, fence_async_global, load_acquire, prefetch_rows, sleep
from ..ring import Ring, publish, receive, release, reserve
from ..tile_queue import has_tile, take_tile
from .query_stream import ROWS

KEYS = gl.constexpr(tiles.KEY_TILE)
CASTERS = gl.constexpr(2)  # warps of a program
_ZEROED_ROWS = gl.constexpr(128)  # in a block; about one block falls to each tile
_CAST_ROWS = gl.constexpr(32)
_ZEROS_AT_ONCE = gl.constexpr(512)
_SHORT_NAP, _LONG_NAP = gl.constexpr(200), gl.constexpr(2000)  # in ns; all casters wait on one counter, and for long


class Upkeep(NamedTuple):
    sums: Any  # fp32, shaped like dq; it may be dq
    grad_q: Any
    # The next three are int32, and start at 0.
    claims: Any  # the blocks that some warp has taken on to zero
    counters: Any  # [samples, heads]
    ended: Any  # [programs]: 1 once a program has started its last tile, so that its casters stop waiting
    stops: Any  # int32 [programs, CASTERS]: where each caster stopped, and so where `cast_leftovers` goes on


@gluon.jit
def _head_at(call: Call, index: gl.tensor, V: gl.constexpr) -> SeqInfo:
    sizes = read_sizes(call.sizes)
    return seq_info(call, sizes, index // sizes.heads, index % sizes.heads, V)


@gluon.jit
def _blocks(call: Call, BLOCK_ROWS: gl.constexpr) -> gl.tuple:
    """How many a head has, and how many there are."""
    sizes = read_sizes(call.sizes)
    per_head = gl.cdiv(sizes.q_len, BLOCK_ROWS)
    return per_head, per_head * sizes.samples * sizes.heads


@gluon.jit
def _elements(
    seq: SeqInfo, first: gl.tensor, rows: gl.tensor, COUNT: gl.constexpr, WARPS: gl.constexpr, DIM: gl.constexpr
) -> gl.tuple:
    """The offsets of `COUNT` elements of a block of `rows`, from its element `first` on, and which of them exist."""
    places = gl.multiple_of(first, COUNT) + gl.arange(0, COUNT, gl.BlockedLayout([4], [32], [WARPS], [0]))
    return places + places // DIM * ((seq.sizes.heads - 1) * DIM), places < rows * DIM


@gluon.jit
def _zero_through(call: Call, upkeep: Upkeep, claim: gl.tensor, last: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Claim and zero blocks until `last` is known to be claimed. Takes and gives this warp's latest claim."""
    per_head, total = _blocks(call, _ZEROED_ROWS)
    while claim < gl.minimum(last, total - 1):
        claim = gl.atomic_add(upkeep.claims, 1, sem="relaxed")
        if claim < total:
            seq, start = _head_at(call, claim // per_head, V), claim % per_head * _ZEROED_ROWS
            sums = result_at(upkeep.sums, seq, start, V.qk.dim, False)
            rows = gl.minimum(seq.sizes.q_len - start, _ZEROED_ROWS)
            for first in range(0, rows * V.qk.dim, _ZEROS_AT_ONCE):
                offsets, exists = _elements(seq, first, rows, _ZEROS_AT_ONCE, 1, V.qk.dim)
                gl.store(sums + offsets, 0.0, mask=exists)
            barrier()
            gl.atomic_add(upkeep.counters + claim // per_head, 1, sem="release")
    return claim


@gluon.jit
def _count_tile(upkeep: Upkeep, ring: Ring, taken: gl.tensor, head: gl.tensor, T: gl.constexpr) -> None:
    """Wait until tile `taken - 1` has been added, and count it for its heads, of which `head` is the first."""
    reserve(ring, taken + 1)  # the ring has two stages, so this one is free once that tile has released it
    for member in range(gl.where(taken > 0, T.members, 0)):
        gl.atomic_add(upkeep.counters + head + member, 1, sem="release")


@gluon.jit
def zero_ahead(shared: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    """This warp follows the program's tiles, and does their counting too: a release would stall a warpgroup."""
    if T.upkeep:
        call, _, _, buffers, dq = shared
        per_head = _blocks(call, _ZEROED_ROWS)[0]
        taken, claim, head = 0, -1, 0
        while has_tile(buffers.queue, taken):
            seq = take_tile(call, buffers.queue, taken, KEYS, ROWS, True, V).seq
            last_head, head = head, seq.sample * seq.sizes.heads + seq.head
            last_block = (head + T.members) * per_head - 1
            claim = _zero_through(call, dq.upkeep, claim, last_block, V)
            for member in range(T.members):
                while load_acquire(dq.upkeep.counters + head + member) < per_head:
                    sleep(_SHORT_NAP)
            fence_async_global()
            publish(dq.zeroed_ring, taken)
            _count_tile(dq.upkeep, dq.zeroed_ring, taken, last_head, T)
            claim = _zero_through(call, dq.upkeep, claim, last_block + gl.num_programs(0) * T.members, V)
            taken += 1
        gl.atomic_xchg(dq.upkeep.ended + gl.program_id(0), 1, sem="relaxed")
        _count_tile(dq.upkeep, dq.zeroed_ring, taken, head, T)


@gluon.jit
def report_added(ring: Ring, taken: gl.tensor, T: gl.constexpr) -> None:
    """For a warpgroup that adds to the accumulator, some time after it has sent the last step of tile `taken - 1`."""
    if taken > 0:
        await_bulk_writes(2 if T.sends_results else 0)  # the last two writes are that tile's dk and dv
        release(ring, taken - 1)


@gluon.jit
def await_zeroed(ring: Ring, taken: gl.tensor, T: gl.constexpr) -> None:
    """For the same warpgroup, before it sends the first step of tile `taken`."""
    report_added(ring, taken, T)
    receive(ring, taken)


@gluon.jit
def _cast_block(
    call: Call,
    gradient: Gradient,
    upkeep: Upkeep,
    seq: SeqInfo,
    start: gl.tensor,
    WARPS: gl.constexpr,
    V: gl.constexpr,
) -> None:
    at_once: gl.constexpr = 256 if WARPS == 1 else 512 * WARPS  # a spare warp has registers for 8 elements to a thread
    key_scale = scale_of(call.k, seq, True, V) * call.softmax_scale
    logit_scale = gradient_scales(call, gradient, seq, V).logits
    rows = gl.minimum(seq.sizes.q_len - start, _CAST_ROWS)
    sums = result_at(upkeep.sums, seq, start, V.qk.dim, False)
    grad_q = result_at(upkeep.grad_q, seq, start, V.qk.dim, False)
    if WARPS == 1:  # so few loads can't hide the latency of DRAM
        prefetch_rows(sums, seq.sizes.heads * V.qk.dim, rows, V.qk.dim)
    for first in range(0, rows * V.qk.dim, at_once):
        offsets, exists = _elements(seq, first, rows, at_once, WARPS, V.qk.dim)
        values = gl.load(sums + offsets, mask=exists, cache_modifier=".cg") * key_scale * logit_scale
        gl.store(grad_q + offsets, values.to(grad_q.dtype.element_ty), mask=exists)


@gluon.jit
def _await_count(counter: gl.tensor, count: gl.tensor, ended: gl.tensor) -> gl.tensor:
    """False if the program has `ended` first. Only the last look acquires, since that empties the L1 cache."""
    waiting = gl.load(ended, volatile=True) == 0
    while waiting & (gl.load(counter, volatile=True) < count):
        sleep(_LONG_NAP)
        waiting = gl.load(ended, volatile=True) == 0
    return waiting & (load_acquire(counter) == count)


@gluon.jit
def cast_behind(shared: gl.tuple, CASTER: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    """The casters of all programs take the blocks in turn."""
    if T.upkeep:
        call, gradient, _, _, dq = shared
        caster = gl.program_id(0) * CASTERS + CASTER
        per_head, total = _blocks(call, _CAST_ROWS)
        complete = _blocks(call, _ZEROED_ROWS)[0] + gl.cdiv(read_sizes(call.sizes).k_len, KEYS)
        block, going = caster, caster < total
        while going:
            head = block // per_head
            seq = _head_at(call, head, V)
            if runs_here(call, seq, V):
                going = _await_count(dq.upkeep.counters + head, complete, dq.upkeep.ended + gl.program_id(0))
                if going:
                    _cast_block(call, gradient, dq.upkeep, seq, block % per_head * _CAST_ROWS, 1, V)
            if going:
                block += gl.num_programs(0) * CASTERS
                going = block < total
        gl.store(dq.upkeep.stops + caster, block)


@gluon.jit
def cast_leftovers(call: Call, gradient: Gradient, upkeep: Upkeep, V: gl.constexpr) -> None:
    """The grid's first axis is the casters, and the second shares what each has left."""
    per_head, total = _blocks(call, _CAST_ROWS)
    casters = gl.num_programs(0)
    first = gl.load(upkeep.stops + gl.program_id(0)) + gl.program_id(1) * casters
    for block in range(first, total, casters * gl.num_programs(1)):
        seq = _head_at(call, block // per_head, V)
        if runs_here(call, seq, V):
            _cast_block(call, gradient, upkeep, seq, block % per_head * _CAST_ROWS, gl.num_warps(), V)
