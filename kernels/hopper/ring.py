"""Rings of shared-memory stages between the roles of a kernel.

Both sides count the tiles that have passed through a ring. A count gives the stage, and the parity of its barriers.
"""

from typing import NamedTuple

from .dialect import barrier, fence_async_shared, gl, gluon, mbarrier


class Ring(NamedTuple):
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.jit
def new_ring(STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Ring:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=WRITERS)
        mbarrier.init(freed.index(stage), count=READERS)
    return Ring(filled, freed)


@gluon.jit
def stage_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _parity(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def reserve(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Wait until the stage is free, and give it."""
    stage = stage_of(ring, count)
    mbarrier.wait(ring.freed.index(stage), _parity(ring, count) ^ 1)
    return stage


@gluon.jit
def publish(ring: Ring, count: gl.tensor) -> None:
    """Hand on a reserved stage that this warpgroup has written itself."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(ring.filled.index(stage_of(ring, count)))


@gluon.jit
def claim(ring: Ring, count: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """Reserve a stage for TMA. Gives it, and the barrier on which its loads must arrive."""
    stage = reserve(ring, count)
    mbarrier.expect(ring.filled.index(stage), BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def receive(ring: Ring, count: gl.tensor, expected: gl.tensor = True) -> gl.tensor:
    """Wait until the stage is loaded, if it is `expected` to be, and give it."""
    stage = stage_of(ring, count)
    mbarrier.wait(ring.filled.index(stage), _parity(ring, count), expected)
    return stage


@gluon.jit
def release(ring: Ring, count: gl.tensor) -> None:
    barrier()  # one thread arrives for all
    mbarrier.arrive(ring.freed.index(stage_of(ring, count)))
