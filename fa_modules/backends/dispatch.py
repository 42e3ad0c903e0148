"""Decides how a call runs. The answer depends on layouts and settings alone, so it is cached by them."""

import operator
import warnings
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fa_modules.backends import flash
from fa_modules.backends.chunked import count_scores
from fa_modules.backends.flash import operators
from fa_modules.core.input_checks import check_call
from fa_modules.core.limits import check_score_count
from fa_modules.core.problem import Arithmetic, Inputs, Options, Request, features, resolve
from fa_modules.core.subclasses import unknown_subclass
from fa_modules.core.torch_internals import autocast_dtype, is_compiling, is_readable, layout_of, run_while_compiling

MAX_CACHED_PLANS = 4096


class FallbackWarning(UserWarning):
    """`backend="auto"` could not use the kernels. Given once for each reason."""


class Decision(NamedTuple):
    """The plan for one call."""

    route: Literal["kernels", "fallback", "reference", "stock"]
    reason: str
    options: Options  # unlike the kernels' own, these may have any scale, and a dropout_p of 1
    reads_values: bool  # whether to look for wrong values in masks and offsets
    warns: bool = False
    # Set where the kernels take the tensors just as they come. It stands for their layouts, which spares a second look.
    layout_key: object = None


_plans: dict[Any, Decision] = {}
_warned: set[str] = set()


def known_plan(inputs: Inputs, request: Request) -> Decision | None:
    """The plan of an earlier call like this one."""
    return None if is_compiling() else _plans.get(_signature(inputs, request))


def plan_for(inputs: Inputs, request: Request) -> Decision:
    """The plan for a call that is about to run."""
    signature = None if is_compiling() else _signature(inputs, request)
    if signature is None:
        return _announced(make_plan(inputs, request))
    if (plan := _plans.get(signature)) is None:
        plan = _announced(make_plan(inputs, request))
        if plan.route == "kernels" and not plan.reads_values and flash.can_run_directly(inputs, plan.options):
            plan = plan._replace(layout_key=object())
        if len(_plans) >= MAX_CACHED_PLANS:
            _plans.clear()  # unlike evicting one entry, this needs no lock
        _plans[signature] = plan
    return plan


def forget_plans() -> None:
    """Forget every plan and every warning given, for tests that change what the machine supports."""
    _plans.clear()
    _warned.clear()


def make_plan(inputs: Inputs, request: Request, holds_scores: bool = True) -> Decision:
    """Check a call and decide how it runs. `holds_scores` is whether the plain reference would see every query."""
    check_call(inputs, request, _shares_offsets(inputs))
    q, _, v = inputs[:3]
    options = resolve(request, inputs)
    checkable = (inputs.key_mask, inputs.query_mask, inputs.cu_seqlens_q)
    reads_values = (request.validate or q.is_cpu) and any(x is not None and x.dtype.is_signed for x in checkable)

    if request.backend == "reference":
        if holds_scores and not q.is_meta:
            check_score_count(count_scores(inputs), 'backend="reference" holds all of it, and backend="auto" does not')
        return Decision("reference", 'backend="reference" was asked for', options, reads_values)
    if q.is_meta or _is_empty(inputs):
        return Decision("fallback", "there is nothing to compute", options, reads_values)
    if request.backend == "auto" and (subclass := unknown_subclass(inputs)):
        reason = f'the tensor subclass {subclass} has code of its own; backend="flash" gives it our operators instead'
        return Decision("stock", reason, options, reads_values, warns=True)
    if options.out_dtype == torch.float64:
        obstacle: str | None = "the kernels have no float64"
    elif request.backend == "auto" and not q.is_cuda:
        obstacle = f"the kernels need a CUDA GPU, and the tensors are on the {q.device.type} device"
    else:
        qk_dim, v_dim = operator.index(q.shape[-1]), operator.index(v.shape[-1])
        used, meets_bf16 = features(inputs, options), _meets_bf16(inputs, options)
        obstacle = _obstacle(q.device, qk_dim, v_dim, options.arithmetic, used, meets_bf16)
    if obstacle is None:
        return Decision("kernels", "the kernels support this call", options, reads_values)
    if request.backend == "auto":
        return Decision("fallback", obstacle, options, reads_values, warns=True)
    raise RuntimeError(f'backend="{request.backend}" cannot run this call: {obstacle}. backend="auto" would fall back.')


def kernels_run_on(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton can run any of our kernels on such tensors."""
    return _obstacle(device, 16, 16, "native", (), dtype == torch.bfloat16) is None


def _signature(inputs: Inputs, request: Request) -> tuple[Any, ...] | None:
    """Everything that `plan_for` looks at, or None for a call that isn't cached."""
    try:
        hash(request)
        return (
            *[x if x is None else layout_of(x) for x in inputs],
            request,
            request.dropout_p is True or request.scale is True,  # refused, though equal to 1.0
            autocast_dtype(inputs.q.device),
            torch.are_deterministic_algorithms_enabled(),
            inputs.cu_seqlens_q is not None and _shares_offsets(inputs),
            inputs.alibi_slopes is not None and inputs.alibi_slopes.requires_grad,
        )
    except (AttributeError, RuntimeError, TypeError):
        # Symbolic numbers and lists can't be hashed, and what is not a dense tensor is for the checks to name.
        return None


def _shares_offsets(inputs: Inputs) -> bool:
    first, second = inputs.cu_seqlens_q, inputs.cu_seqlens_k
    if first is second:
        return True
    # Checkpointing and saved-tensor hooks hand back two aliases of one tensor.
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.device != second.device:
        return False
    return is_readable(first) and first.is_set_to(second)


def _is_empty(inputs: Inputs) -> bool:
    no_segments = inputs.cu_seqlens_q is not None and inputs.cu_seqlens_q.shape[0] == 1
    return no_segments or inputs.q.numel() == 0 or inputs.v.numel() == 0


def _meets_bf16(inputs: Inputs, options: Options) -> bool:
    dtypes = [options.out_dtype, *(x.dtype for x in inputs if x is not None)]
    return options.arithmetic == "bf16" or torch.bfloat16 in dtypes


@run_while_compiling
def _obstacle(
    device: torch.device, qk_dim: int, v_dim: int, arithmetic: Arithmetic, used: tuple[str, ...], meets_bf16: bool
) -> str | None:
    try:
        api = operators.api()
    except ImportError as error:
        return f"the kernels need Triton, and importing them failed ({error})"
    obstacle = api.unsupported(device, qk_dim, v_dim, arithmetic, used)
    if obstacle is None and api.interpreting():
        from fa_modules.backends.flash import interpreter

        return interpreter.fault(meets_bf16)
    return obstacle


def _announced(plan: Decision) -> Decision:
    if plan.warns:
        _warn_once(plan.reason)
    return plan


@run_while_compiling
def _warn_once(reason: str) -> None:
    if reason not in _warned:
        warnings.warn(f"fa_modules falls back to PyTorch for attention: {reason}.", FallbackWarning, stacklevel=6)
        _warned.add(reason)
