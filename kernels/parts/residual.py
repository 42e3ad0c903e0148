"""Eight more bits of an output that is stored in half precision.

The backward pass subtracts rowsum(dO * O) from each dP. Where values share an offset or attention is sharp the two
nearly cancel, and the rounding of O would be most of what is left.
"""

import triton
import triton.language as tl


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def residual_of(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What rounding to `DTYPE` takes from `x`, in 256ths of its last place."""
    if DTYPE.is_bf16():
        # That is the third byte of `x`, read with a sign. Only a tie that rounds down would read as rounded up.
        steps = (_bits(x) - (_bits(x) & 0x1FFFF == 0x8000).to(tl.int32)) >> 8
    else:
        steps = tl.minimum(tl.maximum((_bits(x) - _bits(x.to(DTYPE))) >> 5, -128), 127)
    return steps.to(tl.int8)


@triton.jit
def with_residual(rounded: tl.tensor, residual: tl.tensor) -> tl.tensor:
    steps = residual.to(tl.int32) << (15 - rounded.dtype.fp_mantissa_width)
    return (_bits(rounded) + steps).to(tl.float32, bitcast=True)
