"""dbias straight from dS, in the one-pass kernel. The third warpgroup has dS before it, and time to spare."""

from ...arguments import View
from ...parts.operands import matrix_at, row_stride
from ...parts.sequences import SeqInfo
from ..dialect import gl, gluon
from ..ptx import to_fp32

_ROWS_AT_ONCE = gl.constexpr(8)


@gluon.jit
def _output_rows(
    pointers: gl.tensor,
    stride: gl.tensor,
    grad_scores: gl.tensor,
    scale: gl.tensor,
    rows_left: gl.tensor,
    columns_exist: gl.tensor,
) -> None:
    """`pointers` are to the first rows. The last two are None for a whole tile."""
    dtype: gl.constexpr = pointers.dtype.element_ty
    for first in gl.static_range(0, gl.constexpr(grad_scores.shape[0]), _ROWS_AT_ONCE):
        values = to_fp32(grad_scores.slice(first, _ROWS_AT_ONCE).load(pointers.type.layout)) * scale
        inside = None if rows_left is None else columns_exist & (first < rows_left)
        if dtype.is_fp32():
            gl.atomic_add(pointers, values, mask=inside, sem="relaxed")
        else:
            gl.store(pointers, values.to(dtype), mask=inside)
        pointers += _ROWS_AT_ONCE * stride


@gluon.jit
def output_bias_grad(
    grad_bias: View,
    grad_scores: gl.tensor,
    scale: gl.tensor,
    seq: SeqInfo,
    query_start: gl.tensor,
    key_start: gl.tensor,
) -> None:
    """`grad_scores` is `[queries, keys]` in shared memory. An fp32 `grad_bias` is added to, any other written."""
    dtype: gl.constexpr = grad_bias.data.dtype.element_ty
    run: gl.constexpr = 128 // dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, run], [2, 16], [4, 1], [1, 0])
    rows = query_start + gl.arange(0, _ROWS_AT_ONCE, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, grad_scores.shape[1], gl.SliceLayout(0, layout))[None, :]
    key_start = key_start // 8 * 8  # which it is; now the compiler knows, and makes the accesses vectors
    pointers = matrix_at(grad_bias, seq, seq.head) + key_start + rows.to(gl.int64) * row_stride(grad_bias) + columns
    height, width = seq.sizes.q_len - query_start, (seq.sizes.k_len - key_start) // 8 * 8
    if (height >= grad_scores.shape[0]) & (width >= grad_scores.shape[1]):
        _output_rows(pointers, row_stride(grad_bias), grad_scores, scale, None, None)
    else:
        _output_rows(pointers, row_stride(grad_bias), grad_scores, scale, seq.sizes.q_len - rows, columns < width)
