"""For each entry point, the tensors that it takes, and its buffers and launches in order."""

import math
from typing import Any

import torch

from fa_modules.core.problem import INPUT_COUNT, Inputs, Options

from ..arguments import Call, View, ceil_div, view_of
from ..cast.host import Operand, cast_operands, cast_view
from ..parts.scales import Gradient
from ..plan import Plan
from ..portable import family as portable
from ..portable.tangent import Tangents
from ..prepass.dropout_mask import fill_dropout_mask
from ..prepass.spans import fill_spans
from ..runtime.buffers import Buffer
from ..runtime.program import Routine, Tensors
from ..runtime.script import Script
from . import families
from .alignment import as_written, readable, readable_inputs
from .saved import bind, new_cast, new_rows, saved_bytes


def _apart(tensors: Tensors) -> tuple[Inputs, Tensors]:
    return Inputs(*tensors[:INPUT_COUNT]), tensors[INPUT_COUNT:]


def forward_results(inputs: Inputs, options: Options) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of the output, the saved state and, if it is asked for, the log-sum-exp."""
    *batch, q_len, heads, _ = inputs.q.shape
    out = (*batch, q_len, heads, inputs.v.shape[-1]), options.out_dtype
    lse = (*batch, heads, q_len), torch.float32
    return [out, ((saved_bytes(inputs, options),), torch.uint8), lse][: 2 + options.return_lse]


def _prepare_forward(tensors: Tensors, options: Options) -> Tensors:
    return readable_inputs(Inputs(*tensors), reads_tokens=True)


def _write_forward(script: Script, options: Options) -> None:
    inputs, _ = _apart(script.given)
    plan = Plan(script, inputs, options)
    out, saved, *lse = (script.result(*result) for result in forward_results(inputs, options))
    call = bind(plan, inputs, saved)
    fill_spans(plan, call.queries, inputs.query_mask, inputs.cu_seqlens_q, plan.q_len)
    fill_spans(plan, call.keys, inputs.key_mask, inputs.cu_seqlens_k, plan.k_len)
    if plan.variant.scaled:
        # Centring k shifts each row's scores by a constant, which only a softcap or the log-sum-exp can see.
        centred = not (options.softcap or options.return_lse)
        q, k = Operand(inputs.q, call.q, False), Operand(inputs.k, call.k, True, centred)
        cast_operands(plan, call, (q, k, Operand(inputs.v, call.v, True)), decide=plan.variant.gated)
    families.forward(plan, inputs, call, out, lse[0] if lse else None)


def _foresee_backward(tensors: Tensors, forward: Script, options: Options) -> Script | None:
    inputs = Inputs(*tensors)
    if not any(x is not None and x.requires_grad for x in inputs[:4]):
        return None
    out, saved, *lse = forward.results
    padded = (*out.shape[:-1], ceil_div(out.shape[-1], 8) * 8)  # as `readable` pads rows
    grad_out = Buffer(0, out.shape, out.dtype, tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded))))
    grad_bias = None
    if inputs.bias is not None and inputs.bias.requires_grad:
        grad_bias = Buffer(0, tuple(inputs.bias.shape), torch.float32)
    grad_lse = lse[0] if lse else None  # it serves for its own peak too, of which only the dtype counts
    script = Script(forward.device, (*inputs, out, saved, grad_out, grad_lse, grad_lse, grad_bias))
    _write_backward(script, options)
    return script


def _prepare_derivative(tensors: Tensors, options: Options, operands: int) -> Tensors:
    """The inputs are followed by the output, the saved state, and then `operands` gradients or tangents of tokens."""
    inputs, (out, saved, *rest) = _apart(tensors)
    native = options.arithmetic == "native"
    tokens = [readable(x.to(inputs.q.dtype) if native else x) for x in rest[:operands]]
    return *readable_inputs(inputs, reads_tokens=native), as_written(out), as_written(saved), *tokens, *rest[operands:]


def _operand_views(plan: Plan, inputs: Inputs, call: Call, *sides: tuple[Any, bool]) -> list[View]:
    """Bring gradients or tangents into the form that q, k and v have. Each comes with whether it belongs to keys."""
    if not plan.variant.scaled:
        return [view_of(x) for x, _ in sides]
    casts = [cast_view(plan, *new_cast(plan.script.scratch, x, inputs, plan.options)) for x, _ in sides]
    cast_operands(plan, call, [Operand(x, cast, of_keys) for (x, of_keys), cast in zip(sides, casts, strict=True)])
    return casts


def _prepare_backward(tensors: Tensors, options: Options) -> Tensors:
    return _prepare_derivative(tensors, options, operands=1)


def _write_backward(script: Script, options: Options) -> None:
    inputs, (out, saved, grad_out, grad_lse, lse_peak, grad_bias) = _apart(script.given)
    plan = Plan(script, inputs, options)
    call = bind(plan, inputs, saved)
    (view,) = _operand_views(plan, inputs, call, (grad_out, False))
    gradient = Gradient(view, grad_lse, lse_peak, new_rows(script.scratch, inputs, planes=1))
    families.backward(plan, inputs, call, gradient, out)
    if grad_bias is not None:
        families.bias_grad(plan, inputs, call, gradient, grad_bias)


def _prepare_tangent(tensors: Tensors, options: Options) -> Tensors:
    *others, bias_dot, bias_peak = _prepare_derivative(tensors, options, operands=3)
    return *others, readable(bias_dot, tokens=False), bias_peak


def _write_tangent(script: Script, options: Options) -> None:
    inputs, (out, saved, q_dot, k_dot, v_dot, bias_dot, bias_peak) = _apart(script.given)
    plan = Plan(script, inputs, options)
    call = bind(plan, inputs, saved)
    q, k, v = _operand_views(plan, inputs, call, (q_dot, False), (k_dot, True), (v_dot, True))
    tangents = Tangents(q, k, v, None if bias_dot is None else view_of(bias_dot, tokens=False), bias_peak)
    out_dot = script.result(out.shape, out.dtype)
    lse_dot = script.result((*plan.batch_shape, plan.heads, plan.q_len), torch.float32)
    for variant in plan.variants:
        portable.tangent(plan, variant, call, tangents, out, out_dot, lse_dot)


def _write_dropout_mask(script: Script, settings: tuple[Options, int, int]) -> None:
    inputs, (options, first_row, row_count) = _apart(script.given)[0], settings
    fill_dropout_mask(Plan(script, inputs, options), inputs.seed, first_row, row_count)


FORWARD = Routine(_prepare_forward, _write_forward, _foresee_backward)
BACKWARD = Routine(_prepare_backward, _write_backward)
TANGENT = Routine(_prepare_tangent, _write_tangent)
DROPOUT_MASK = Routine(lambda tensors, _: tensors, _write_dropout_mask)
