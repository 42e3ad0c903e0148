"""For each entry point, the tensors that it takes, and the steps that add its buffers and launches to a script.

A step before or after the attention (a norm, a gate) goes into `FORWARD_STEPS`, and its derivative into
`BACKWARD_STEPS`. It runs once for each signature, and its launches cost a call no Python of their own.
"""

from typing import NamedTuple

import torch

from fa_modules.core.problem import INPUT_COUNT, Inputs, Options

from ..arguments import View, ceil_div, view_of
from ..cast.host import CastOperand, cast_operands, cast_view
from ..family import Backward, Forward, Tangent
from ..parts.scales import Gradient, Tangents
from ..plan import Plan
from ..prepass.block_lists import with_block_lists
from ..prepass.dropout_mask import fill_dropout_mask
from ..prepass.spans import fill_spans
from ..runtime import flat
from ..runtime.buffers import Buffer, contiguous_strides
from ..runtime.program import Routine, Tensors
from ..runtime.script import Script
from . import checked, families
from .alignment import as_written, readable, readable_inputs
from .saved import bind, new_cast, new_rows, saved_bytes


def _apart(tensors: Tensors) -> tuple[Inputs, Tensors]:
    return Inputs(*tensors[:INPUT_COUNT]), tensors[INPUT_COUNT:]


def forward_results(inputs: Inputs, options: Options) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of the output, the saved state and, if it is asked for, the log-sum-exp."""
    *batch, q_len, heads, _ = inputs.q.shape
    out = (*batch, q_len, heads, inputs.v.shape[-1]), options.out_dtype
    lse = (*batch, heads, q_len), torch.float32
    saved = (saved_bytes(inputs, options),), torch.uint8
    return [out, saved, lse] if options.return_lse else [out, saved]


def _prepare_forward(tensors: Tensors, options: Options) -> Tensors:
    return readable_inputs(Inputs(*tensors), reads_tokens=True)


def _find_spans(job: Forward) -> None:
    plan, inputs = job.plan, job.plan.inputs
    fill_spans(plan, job.call.queries, inputs.query_mask, inputs.cu_seqlens_q, plan.q_len)
    fill_spans(plan, job.call.keys, inputs.key_mask, inputs.cu_seqlens_k, plan.k_len)


def _cast_inputs(job: Forward) -> None:
    plan, inputs, call = job.plan, job.plan.inputs, job.call
    if plan.variant.scaled:
        # Centring k shifts each row's scores by a constant, which only a softcap or the log-sum-exp can see.
        k = CastOperand(inputs.k, call.k, of_keys=True, centred=not (plan.variant.softcap or plan.variant.lse))
        q, v = CastOperand(inputs.q, call.q, of_keys=False), CastOperand(inputs.v, call.v, of_keys=True)
        cast_operands(plan, call, (q, k, v))


def _attend(job: Forward) -> None:
    if job.plan.variant.auto:
        checked.forward(job)
    else:
        families.attend("forward", job, job.plan.variant)


FORWARD_STEPS = (_find_spans, _cast_inputs, _attend)


def _write_forward(script: Script, options: Options) -> None:
    inputs, _ = _apart(script.given)
    plan = Plan(script, with_block_lists(script, inputs, options), options)
    out, saved, *lse = (script.result(*result) for result in forward_results(inputs, options))
    job = Forward(plan, bind(plan, saved), out, lse[0] if lse else None)
    for step in FORWARD_STEPS:
        step(job)


def _likely_backward(tensors: Tensors, forward: Script, options: Options) -> Script | None:
    """The backward that this forward will probably get, so that the kernels of both compile at once."""
    inputs = Inputs(*tensors)
    if not any(x is not None and x.requires_grad for x in inputs[:4]):
        return None
    out, saved, *lse = forward.results
    padded = (*out.shape[:-1], ceil_div(out.shape[-1], 8) * 8)  # as `readable` pads rows
    grad_out = Buffer(0, out.shape, out.dtype, contiguous_strides(padded))
    grad_lse = lse[0] if lse else None  # also stands in for `lse_absmax`, of which only the dtype counts
    script = Script(forward.device, (*inputs, out, saved, grad_out, grad_lse, grad_lse))
    _write_backward(script, BackwardSettings(options, inputs.bias is not None and inputs.bias.requires_grad))
    return script


def _prepare_derivative(tensors: Tensors, options: Options, operands: int) -> Tensors:
    """The inputs are followed by the output, the saved state, and then `operands` gradients or tangents of tokens."""
    inputs, (out, saved, *rest) = _apart(tensors)
    native = options.arithmetic == "native"
    tokens = [readable(x.to(inputs.q.dtype) if native else x) for x in rest[:operands]]
    return *readable_inputs(inputs, reads_tokens=native), as_written(out), as_written(saved), *tokens, *rest[operands:]


def _view_for(plan: Plan, tokens: Buffer) -> View:
    """Where kernels read a gradient or tangent: in place if q, k and v are, else in a buffer for its cast."""
    if not plan.variant.scaled:
        return view_of(tokens)
    return cast_view(plan, *new_cast(plan.script.scratch, tokens, plan.inputs, plan.options))


class BackwardSettings(NamedTuple):
    options: Options
    wants_bias_grad: bool
    owns_keys: bool = False  # see `Backward`


def _prepare_backward(tensors: Tensors, settings: BackwardSettings) -> Tensors:
    return _prepare_derivative(tensors, settings.options, operands=1)


def _zero_bias_grad(job: Backward) -> None:
    if job.grad_bias is not None and job.grad_bias.dtype == torch.float32:
        flat.zero(job.plan.script, job.grad_bias)


def _cast_grad_out(job: Backward) -> None:
    if job.plan.variant.scaled:
        cast_operands(
            job.plan, job.call._replace(hi_lo=job.hi_lo), [CastOperand(job.grad_out, job.gradient.out, of_keys=False)]
        )


def _differentiate(job: Backward) -> None:
    if job.plan.variant.auto:
        checked.backward(job)
        return
    filled = families.attend("backward", job, job.plan.variant)
    if job.grad_bias is not None and "grad_bias" not in filled:
        families.attend("bias_grad", job, job.plan.variant)


BACKWARD_STEPS = (_zero_bias_grad, _cast_grad_out, _differentiate)


def _write_backward(script: Script, settings: BackwardSettings) -> None:
    options, wants_bias_grad, owns_keys = settings
    inputs, (out, saved, grad_out, grad_lse, lse_absmax) = _apart(script.given)
    plan = Plan(script, with_block_lists(script, inputs, options), options)
    gradient = Gradient(_view_for(plan, grad_out), grad_lse, lse_absmax, new_rows(script.scratch, inputs, planes=1))
    grad_q, grad_k, grad_v = (script.result(x.shape, x.dtype) for x in (inputs.q, inputs.k, inputs.v))
    grad_bias = script.result(inputs.bias.shape, inputs.bias.dtype) if inputs.bias and wants_bias_grad else None
    call = bind(plan, saved)
    grads, hi_lo = (grad_q, grad_k, grad_v), checked.new_flags(plan, call)
    job = Backward(plan, call, out, grad_out, gradient, grads, grad_bias, hi_lo, owns_keys)
    for step in BACKWARD_STEPS:
        step(job)


def _prepare_tangent(tensors: Tensors, options: Options) -> Tensors:
    *others, bias_dot, bias_absmax = _prepare_derivative(tensors, options, operands=3)
    return *others, readable(bias_dot, tokens=False), bias_absmax


def _write_tangent(script: Script, options: Options) -> None:
    inputs, (out, saved, q_dot, k_dot, v_dot, bias_dot, bias_absmax) = _apart(script.given)
    plan = Plan(script, with_block_lists(script, inputs, options), options)
    call = bind(plan, saved)
    q, k, v = (_view_for(plan, x) for x in (q_dot, k_dot, v_dot))
    tangents = Tangents(q, k, v, None if bias_dot is None else view_of(bias_dot, tokens=False), bias_absmax)
    out_dot = script.result(out.shape, out.dtype)
    lse_dot = script.result((*plan.batch_shape, plan.heads, plan.q_len), torch.float32)
    job = Tangent(plan, call, out, tangents, out_dot, lse_dot, checked.new_flags(plan, call))
    if plan.variant.scaled:
        operands = CastOperand(q_dot, q, False), CastOperand(k_dot, k, True), CastOperand(v_dot, v, True)
        cast_operands(plan, call._replace(hi_lo=job.hi_lo), operands)
    if plan.variant.auto:
        checked.tangent(job)
    else:
        families.attend("tangent", job, plan.variant)


def _write_dropout_mask(script: Script, settings: tuple[Options, int, int]) -> None:
    inputs, (options, first_row, row_count) = _apart(script.given)[0], settings
    fill_dropout_mask(Plan(script, inputs, options), inputs.seed, first_row, row_count)


FORWARD = Routine(_prepare_forward, _write_forward, _likely_backward)
BACKWARD = Routine(_prepare_backward, _write_backward)
TANGENT = Routine(_prepare_tangent, _write_tangent)
DROPOUT_MASK = Routine(lambda tensors, _: tensors, _write_dropout_mask)
