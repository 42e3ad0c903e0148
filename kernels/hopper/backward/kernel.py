"""The backward kernel's shared memory, and its roles."""

from ...arguments import Call
from ...parts.scales import Gradient
from ..blocks import descriptors, new_slots, new_tiles
from ..dialect import gl, gluon
from ..layouts import resident_layout, vector_layout
from ..ring import new_ring
from ..schedule import Work
from .key_grad import key_grad
from .load import load
from .query_grad import query_grad
from .shared import KEYS, ROWS, Buffers, Results

_SCORE_SLOTS = gl.constexpr(2)


@gluon.jit
def _resident_sums(T: gl.constexpr) -> gl.tuple:
    width: gl.constexpr = T.sums.chunks.width
    return (gl.allocate_shared_memory(gl.float32, [T.resident // ROWS, ROWS, width], resident_layout(width)),)


@gluon.jit
def hopper_backward(
    call: Call,
    gradient: Gradient,
    results: Results,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    grad_first: gl.tensor,
    grad_second: gl.tensor,
    sum_first: gl.tensor,
    sum_second: gl.tensor,
    bias: gl.tensor,
    softmax: gl.tensor,
    delta: gl.tensor,
    work: Work,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q_first.dtype
    grad_scores = new_tiles(dtype, _SCORE_SLOTS, KEYS, ROWS)
    buffers = Buffers(
        new_slots(dtype, 1, KEYS, V.qk),
        new_slots(dtype, 1, KEYS, V.v),
        new_ring(1, 2 if T.wide else 3),
        new_slots(dtype, T.slots, ROWS, V.qk),
        new_slots(dtype, T.slots, ROWS, V.v),
        new_tiles(bias.dtype, T.slots, ROWS, KEYS) if V.bias.present else grad_scores,
        gl.allocate_shared_memory(gl.float32, [3 * T.slots, ROWS], vector_layout()),
        new_ring(T.slots, 2),
        grad_scores,
        new_ring(_SCORE_SLOTS, 2 if T.wide else 1, 2),
        new_slots(dtype, 1, KEYS, T.sums.chunks),
        _resident_sums(T) if T.resident else new_slots(gl.float32, 1, ROWS, T.sums.chunks),
    )
    sources = (
        descriptors(q_first, q_second, V.qk),
        descriptors(k_first, k_second, V.qk),
        descriptors(v_first, v_second, V.v),
        descriptors(grad_first, grad_second, V.v),
        bias if V.bias.present else q_first,
        (softmax, delta),
    )
    sums = sources[0] if T.resident or T.sole_tile else descriptors(sum_first, sum_second, T.sums.chunks)
    if T.wide:
        gl.warp_specialize(
            [
                (key_grad, (call, gradient, work, results, sums, buffers, gl.constexpr(0), V, T)),
                (key_grad, (call, gradient, work, results, sums, buffers, gl.constexpr(1), V, T)),
                (load, (call, gradient, work, sources, buffers, V)),
            ],
            [4, 1],
            [T.registers, T.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (key_grad, (call, gradient, work, results, sums, buffers, gl.constexpr(0), V, T)),
                (key_grad, (call, gradient, work, results, sums, buffers, gl.constexpr(1), V, T)),
                (query_grad, (call, gradient, work, results, sums, buffers, V, T)),
                (load, (call, gradient, work, sources, buffers, V)),
            ],
            [4, 4, 1],
            [T.registers, T.query_registers, T.loader_registers],
        )
