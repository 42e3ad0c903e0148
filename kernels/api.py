"""The kernels' entry points. None is differentiable, waits for the GPU or takes a tensor with no elements."""

from collections.abc import Callable

import torch
from torch import Tensor

from fa_modules.core.problem import Arithmetic, Inputs, Options

from .family import Pass
from .hardware import gpu_of, interpreting, widest_hi_lo
from .host import entry_points, families
from .host.readback import cast_inputs as cast_inputs
from .host.readback import hi_lo_heads as hi_lo_heads
from .host.readback import largest_finite, late_heads, lse_gradient
from .plan import Plan
from .prepass.block_lists import as_attended
from .runtime.probe import toolchain_fault
from .runtime.program import run
from .runtime.script import Script

WIDEST_HEAD = 512
# Under "auto" a derivative tells it which heads rose in that pass alone, as `hi_lo_heads` tells of the forward.
LateObserver = Callable[[Tensor], None] | None


def unsupported(
    device: torch.device, qk_dim: int, v_dim: int, arithmetic: Arithmetic, features: tuple[str, ...] = ()
) -> str | None:
    """Why the kernels can't run such a call, or None if they can."""
    if unknown := [name for name in features if not any(name in family.accepts for family in families.FAMILIES)]:
        return f"the kernels don't implement {', '.join(unknown)}"
    if max(qk_dim, v_dim) > WIDEST_HEAD:
        return f"the kernels take head dims up to {WIDEST_HEAD}, and this one is {max(qk_dim, v_dim)}"
    if device.type == "cpu":
        return None if interpreting() else "the tensors are on the CPU, where the kernels need TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"the kernels need a CUDA GPU, and the tensors are on {device.type}"
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU, and this is a ROCm build of PyTorch"
    capability = gpu_of(device).capability
    if capability < 80:
        return f"the kernels need sm80 (Ampere) or newer, and this GPU is sm{capability}"
    if arithmetic in ("fp32", "auto") and max(qk_dim, v_dim) > widest_hi_lo(gpu_of(device).shared_memory):
        return f"hi + lo pairs at head dims over 256 need more shared memory than sm{capability} has"
    return None if interpreting() else toolchain_fault(device)


def _plan_of(inputs: Inputs, options: Options) -> Plan:
    script = Script(inputs.q.device)
    return Plan(script, as_attended(script, inputs), options)


def describe(inputs: Inputs, options: Options) -> tuple[str, str]:
    """The kernel families of the forward and of the backward pass."""
    plan = _plan_of(inputs, options)
    return families.first_taker("forward", plan).platform, families.first_taker("backward", plan).platform


def refusals(inputs: Inputs, options: Options) -> tuple[str, ...]:
    """Why each family that comes before the one that takes a pass leaves it."""
    plan = _plan_of(inputs, options)
    kinds: tuple[Pass, ...] = ("forward", "backward")
    return tuple(
        f"{family.name} {kind}: {families.refusal(family, kind, plan, plan.variant)}"
        for kind in kinds
        for family in families.FAMILIES[: families.FAMILIES.index(families.first_taker(kind, plan))]
        if kind in family.passes
    )


def empty_forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None, Tensor]:
    """What `forward` returns, uninitialised, for fake and meta tensors."""
    results = entry_points.forward_results(inputs, options)
    out, saved, *lse = (torch.empty(shape, dtype=dtype, device=inputs.q.device) for shape, dtype in results)
    return out, lse[0] if lse else None, saved


def forward(inputs: Inputs, options: Options, layout_key: object = None) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the log-sum-exp if it was asked for, and what the derivatives need."""
    out, saved, *lse = run(entry_points.FORWARD, inputs, options, layout_key)
    return out, lse[0] if lse else None, saved


def backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    saved: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    bias_grad: bool,
    observer: LateObserver = None,
    owns_keys: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dq, dk, dv and dbias. Unless the arithmetic is "native", the values of q, k and v are not read.

    If it `owns_keys`, dk and dv may be written over k and v.
    """
    bias_grad = bias_grad and inputs.bias is not None
    lse = lse_gradient(inputs, options, saved, grad_lse) if options.return_lse else (None, None)
    settings = entry_points.BackwardSettings(options, bias_grad, owns_keys)
    results = run(entry_points.BACKWARD, (*inputs, out, saved, grad_out, *lse), settings)
    if observer and options.arithmetic == "auto":
        observer(late_heads(inputs, options, saved, results[-1]))
    return results[0], results[1], results[2], results[3] if bias_grad else None


def tangent(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    saved: Tensor,
    q_dot: Tensor | None,
    k_dot: Tensor | None,
    v_dot: Tensor | None,
    bias_dot: Tensor | None,
    observer: LateObserver = None,
) -> tuple[Tensor, Tensor]:
    """The tangents of the output and of the log-sum-exp. A tangent that is None is zero."""

    def or_zeros(dot: Tensor | None, primal: Tensor | None) -> Tensor | None:
        if dot is not None or primal is None:
            return dot
        return torch.zeros(primal.shape[-1], dtype=primal.dtype, device=primal.device).expand(primal.shape)

    bias_absmax = None
    if inputs.bias is not None:
        bias_absmax = inputs.q.new_zeros((), dtype=torch.float32) if bias_dot is None else largest_finite(bias_dot, ())
    dots = map(or_zeros, (q_dot, k_dot, v_dot, bias_dot), inputs[:4])
    out_dot, lse_dot, *flags = run(entry_points.TANGENT, (*inputs, out, saved, *dots, bias_absmax), options)
    if observer and flags:
        observer(late_heads(inputs, options, saved, flags[0]))
    return out_dot, lse_dot


def dropout_keep(inputs: Inputs, options: Options, q_start: int, q_stop: int) -> Tensor:
    """The dropout mask of some queries, as bool `[*batch, heads, q_stop - q_start, k_len]`."""
    (keep,) = run(entry_points.DROPOUT_MASK, inputs, (options, q_start, q_stop - q_start))
    return keep.view(torch.bool)
