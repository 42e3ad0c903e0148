"""Steps that Gluon has no words for, as inline PTX."""

from .dialect import gl, gluon


@gluon.constexpr_function
def _subtraction(count: int) -> str:
    """The operands are `count` results, as many elements, and then each element's row value."""
    first_row, second_row = 2 * count, 2 * count + 2  # a thread's elements 0 and 2 lie in its two rows
    steps = "".join(f"sub.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    test = f"setp.eq.f32 idle, ${first_row}, 0.0; setp.eq.and.f32 idle, ${second_row}, 0.0, idle;"
    return f"{{ .reg .pred idle; {test} @idle bra DONE; {steps} DONE: }}"


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=&f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def subtract_unless_zero(product: gl.tensor, by_row: gl.tensor) -> gl.tensor:
    """`product - by_row` for a matmul's result. A thread whose rows have 0 jumps over it; Gluon's `if` is for all."""
    count: gl.constexpr = product.shape[1] // 2  # of a thread's elements
    return gl.inline_asm_elementwise(_subtraction(count), _in_place(count), [product, by_row], gl.float32, True, count)


@gluon.jit
def third_bytes(bits: gl.tensor) -> gl.tensor:
    """`(bits >> 8).to(int8)`, in three byte permutations for four elements."""
    steps: gl.constexpr = "prmt.b32 a, $1, $2, 0x51; prmt.b32 b, $3, $4, 0x51; prmt.b32 $0, a, b, 0x5410;"
    return gl.inline_asm_elementwise("{ .reg .b32 a, b; " + steps + " }", "=r,r,r,r,r", [bits], gl.int8, True, 4)


@gluon.jit
def to_fp32(tile: gl.tensor) -> gl.tensor:
    """For bf16 in one instruction to an element. The compiler takes two for the upper half of a register."""
    if tile.dtype.is_bf16():
        steps: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(steps, "=&r,=r,r", [tile], gl.float32, True, 2)
    else:
        return tile.to(gl.float32)


@gluon.jit
def column_positions(start: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """`start + steps` for the columns of a product, where `start` is a multiple of their number.

    The `mov` and the `|` hide the sums from the compiler. It would else add each column's offset to whatever stays the
    same over the loop, and keep them all in registers.
    """
    own = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [start + (steps & 6)], gl.int32, True, 1)
    return own | (steps & ~6)


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    addresses = pointers.to(gl.int64, bitcast=True)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], gl.int32, False, 1)


@gluon.jit
def prefetch_rows(first_row: gl.tensor, stride: gl.tensor, count: gl.tensor, DIM: gl.constexpr) -> None:
    """Have one warp start to bring `count` rows of `DIM` elements into the L2 cache."""
    line: gl.constexpr = 1024 // first_row.dtype.element_ty.primitive_bitwidth
    for first in range(0, count, 32):
        rows = gl.minimum(first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), count - 1)
        pointers = first_row + rows * stride
        for channel in gl.static_range(0, DIM, line):
            _prefetch(pointers + channel)
        if DIM % line != 0:  # the row may end in one more line
            _prefetch(pointers + (DIM - 1))


@gluon.constexpr_function
def _filled_in(instruction: str, number: int) -> str:
    return instruction.format(number)


@gluon.jit
def _run(INSTRUCTION: gl.constexpr, NUMBER: gl.constexpr = 0) -> None:
    gl.inline_asm_elementwise(_filled_in(INSTRUCTION, NUMBER), "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def sleep(NANOSECONDS: gl.constexpr) -> None:
    _run("nanosleep.u32 {};", NANOSECONDS)


@gluon.jit
def await_bulk_writes(LATER: gl.constexpr) -> None:
    """Until TMA has written all but the `LATER` last sends. `tma_store_wait` only waits until it has read them."""
    _run("cp.async.bulk.wait_group {};", LATER)


@gluon.jit
def fence_async_global() -> None:
    """Orders what TMA does in global memory after the ordinary accesses that this thread knows of."""
    _run("fence.proxy.async.global;")


@gluon.jit
def load_acquire(pointer: gl.tensor) -> gl.tensor:
    """An int32, in every thread. What its writers wrote before they released it can be read afterwards."""
    address = pointer.to(gl.int64, bitcast=True)
    return gl.inline_asm_elementwise(
        "ld.acquire.gpu.global.b32 $0, [$1];", "=r,l,~{memory}", [address], gl.int32, False, 1
    )
