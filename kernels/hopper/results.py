"""From a warpgroup's accumulators to global memory."""

from ..parts.operands import result_at
from ..parts.residual import residual_of
from ..parts.sequences import SeqInfo
from .dialect import gl, gluon
from .layouts import operand_layout, row_run_layout
from .ptx import third_bytes


@gluon.jit
def _in_longer_runs(chunk: gl.tensor) -> gl.tensor:
    """A matmul leaves a thread two neighbouring channels, too few for its stores to fill whole sectors."""
    if chunk.shape[1] < 128:
        chunk = gl.convert_layout(chunk, row_run_layout(chunk.shape[1]))
    else:  # by shuffles, which are slower; the stages of such a head leave no shared memory to go through
        chunk = gl.convert_layout(chunk, operand_layout(chunk.type.layout, 4))
    return chunk


@gluon.jit
def _write(
    result: gl.tensor,
    seq: SeqInfo,
    start: gl.tensor,
    chunk: gl.tensor,
    FIRST: gl.constexpr,
    DIM: gl.constexpr,
    OF_KEYS: gl.constexpr,
) -> None:
    # `start >> 30` is 0. If the compiler knew, it would hold every row's offset in a register through the whole kernel.
    rows = gl.arange(0, chunk.shape[0], gl.SliceLayout(1, chunk.type.layout))[:, None] + (start >> 30)
    channel = FIRST + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))[None, :]
    exists = rows < (seq.keys.length if OF_KEYS else seq.queries.length) - start
    if FIRST + chunk.shape[1] > DIM:
        exists &= channel < DIM
    gl.store(result_at(result, seq, start, DIM, OF_KEYS) + rows * (seq.sizes.heads * DIM) + channel, chunk, mask=exists)


@gluon.jit
def store_result(
    result: gl.tensor, seq: SeqInfo, start: gl.tensor, chunks: gl.tuple, CHANNELS: gl.constexpr, OF_KEYS: gl.constexpr
) -> None:
    for index in gl.static_range(len(chunks)):
        chunk = chunks[index].to(result.dtype.element_ty)
        if result.dtype.element_ty.primitive_bitwidth < 32:
            chunk = _in_longer_runs(chunk)
        _write(result, seq, start, chunk, CHANNELS.starts[index], CHANNELS.dim, OF_KEYS)


@gluon.jit
def store_with_residual(
    out: gl.tensor, residual: gl.tensor, seq: SeqInfo, start: gl.tensor, chunks: gl.tuple, CHANNELS: gl.constexpr
) -> None:
    dtype: gl.constexpr = out.dtype.element_ty
    for index in gl.static_range(len(chunks)):
        chunk = _in_longer_runs(chunks[index])
        if dtype.is_bf16():
            # With its last bit set no number is a tie, and then the residual is simply its third byte.
            bits = chunk.to(gl.int32, bitcast=True) | 1
            chunk, extra = bits.to(gl.float32, bitcast=True), third_bytes(bits)
        else:
            extra = residual_of(chunk, dtype)
        _write(out, seq, start, chunk.to(dtype), CHANNELS.starts[index], CHANNELS.dim, False)
        _write(residual, seq, start, extra, CHANNELS.starts[index], CHANNELS.dim, False)
