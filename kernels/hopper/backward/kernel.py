"""The two kernels' entry points. `results` are dk and dv, and a `View` of dbias if the kernel makes that too."""

from ...arguments import Call
from ...parts.head_stats import HeadStats
from ...parts.scales import Gradient
from ..blocks import descriptors
from ..dialect import gl, gluon
from ..roles import run_roles
from ..schedule import Work
from .dq_sums import new_sums, sum_query_grad
from .key_grad import key_grad
from .query_stream import load, new_buffers
from .upkeep import Upkeep, cast_behind, zero_ahead
from .wide_head import new_handover, one_gradient


@gluon.jit
def hopper_backward(
    call: Call,
    gradient: Gradient,
    results: gl.tuple,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    grad_first: gl.tensor,
    grad_second: gl.tensor,
    bias: gl.tensor,
    softmax: gl.tensor,
    delta: gl.tensor,
    grad_k_target: gl.tensor,
    grad_v_target: gl.tensor,
    stats: HeadStats,
    grad_q: gl.tensor,
    sum_first: gl.tensor,
    sum_second: gl.tensor,
    upkeep: Upkeep,
    work: Work,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """dq, dk and dv in one pass. `grad_q` is not written where dq is summed in global memory."""
    q, k = descriptors(q_first, q_second, V.qk), descriptors(k_first, k_second, V.qk)
    v, grad_out = descriptors(v_first, v_second, V.v), descriptors(grad_first, grad_second, V.v)
    own = (work, (q, k, v, grad_out, bias if V.bias.present else q_first, (softmax, delta)))
    buffers = new_buffers(q_first.dtype, bias, 2 if T.shares_dq else 3, V, T)
    targets = q if T.resident or T.sole_tile else descriptors(sum_first, sum_second, T.sums.chunks)
    sums = new_sums(q_first.dtype, stats, targets, grad_q, upkeep, T)
    shared = (call, gradient, (grad_k_target, grad_v_target) if T.sends_results else results, buffers, sums)
    spare: gl.constexpr = T.loader_registers  # for each of the four lone warps
    if T.shares_dq:
        gl.warp_specialize(
            [
                (key_grad, (shared, gl.constexpr(0), V, T)),
                (key_grad, (shared, gl.constexpr(1), V, T)),
                (load, (shared, own, V, T)),
                (zero_ahead, (shared, V, T)),
                (cast_behind, (shared, gl.constexpr(0), V, T)),
                (cast_behind, (shared, gl.constexpr(1), V, T)),
            ],
            [4, 1, 1, 1, 1],
            [T.registers, spare, spare, spare, spare],
        )
    else:
        gl.warp_specialize(
            [
                (key_grad, (shared, gl.constexpr(0), V, T)),
                (key_grad, (shared, gl.constexpr(1), V, T)),
                (sum_query_grad, (shared, V, T)),
                (load, (shared, own, V, T)),
                (zero_ahead, (shared, V, T)),
                (cast_behind, (shared, gl.constexpr(0), V, T)),
                (cast_behind, (shared, gl.constexpr(1), V, T)),
            ],
            [4, 4, 1, 1, 1, 1],
            [T.registers, T.dq_registers, spare, spare, spare, spare],
        )


@gluon.jit
def hopper_key_grad(
    call: Call,
    gradient: Gradient,
    results: gl.tuple,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    grad_first: gl.tensor,
    grad_second: gl.tensor,
    bias: gl.tensor,
    softmax: gl.tensor,
    delta: gl.tensor,
    work: Work,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """dk and dv, as the second of two passes."""
    q, k = descriptors(q_first, q_second, V.qk), descriptors(k_first, k_second, V.qk)
    v, grad_out = descriptors(v_first, v_second, V.v), descriptors(grad_first, grad_second, V.v)
    own = (work, (q, k, v, grad_out, bias if V.bias.present else q_first, (softmax, delta)))
    buffers = new_buffers(q_first.dtype, bias, 2, V, T)
    if T.key_blocks == 1:
        run_roles(one_gradient, load, (call, gradient, results, buffers, new_handover()), own, V, T)
    else:
        run_roles(key_grad, load, (call, gradient, results, buffers, buffers.queue), own, V, T)  # the last is not read
