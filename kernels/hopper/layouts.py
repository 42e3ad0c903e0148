"""How tiles are spread over threads, and laid out in shared memory."""

from typing import Any

from .dialect import gl, gluon


@gluon.constexpr_function
def product_layout(width: int) -> Any:
    """Of a warpgroup's matmul result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def operand_layout(parent: Any, run: int = 2) -> Any:
    """Of a left operand in registers, with `run` neighbouring elements to a thread."""
    return gl.DotOperandLayout(0, parent, run)


@gluon.constexpr_function
def copy_layout(width: int) -> Any:
    """16 bytes to a thread, along the rows."""
    across = min(width // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def shared_layout(width: int, bits: int, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(min(128, width * bits // 8), bits, rank)


@gluon.constexpr_function
def resident_layout(width: int) -> Any:
    """For an fp32 product that TMA never sees. In `shared_layout`, neighbouring rows of it would share banks."""
    return gl.SwizzledSharedLayout(8, max(1, 32 // width), min(4, width // 8), [1, 0])


@gluon.constexpr_function
def vector_layout() -> Any:
    return gl.NVMMASharedLayout(0, 32, 1)


@gluon.constexpr_function
def plain_layout() -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, [0])


@gluon.constexpr_function
def _doublings(first: int, stop: int) -> list[int]:
    return [first << bit for bit in range((stop // first).bit_length() - 1)]


@gluon.constexpr_function
def row_run_layout(width: int) -> Any:
    """8 neighbouring channels to a thread. Each warp keeps the 16 rows that it has in a matmul's result."""
    across = min(width // 8, 8)  # threads along a row
    lanes = [[0, x] for x in _doublings(8, 8 * across)] + [[x, 0] for x in _doublings(1, 32 // across)]
    channels = [[0, x] for x in _doublings(1, 8) + _doublings(8 * across, width)]
    registers = channels + [[x, 0] for x in _doublings(32 // across, 16)]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.constexpr_function
def handover_layout() -> Any:
    """For a 64 x 64 fp32 product that another warpgroup reads: each thread's own registers, 16 bytes at a time."""
    vector, lanes = [[0, 1], [8, 0]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.SharedLinearLayout([*vector, *lanes, [0, 8], [0, 16], [0, 32], [16, 0], [32, 0]])
