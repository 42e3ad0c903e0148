"""Calls the kernels: directly where it can, and through custom operators where PyTorch is tracing.

An operator costs some 20 µs more than a direct call, which is more than everything else in this layer.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules.backends.flash import usage
from fa_modules.core import schema
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.subclasses import subclasses_among
from fa_modules.core.torch_internals import in_memory, is_batched_by_autograd, is_traced


@functools.cache
def api() -> Any:
    """`fa_modules.kernels.api`, which imports Triton."""
    return importlib.import_module("fa_modules.kernels.api")


def forward(inputs: Inputs, options: Options, layout_key: object = None) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the log-sum-exp if asked for, and what the derivatives need. See `Decision.layout_key`."""
    if layout_key is None and (is_traced(inputs.q) or subclasses_among(inputs)):
        return _unpack(forward_operator(*schema.flatten(inputs, options)), options)
    return _forward(inputs, options, layout_key)


def backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    saved: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    bias_grad: bool,
    owns_keys: bool = False,
) -> Sequence[Tensor | None]:
    """The gradients of q, k, v and the bias."""
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    if is_traced(grad_out) or subclasses_among(inputs):
        grads = backward_operator(*schema.flatten(inputs, options, out, saved, grad_out, grad_lse, bias_grad))
        return grads if bias_grad else [*grads, None]
    if is_batched_by_autograd(grad_out) or (grad_lse is not None and is_batched_by_autograd(grad_lse)):
        raise NotImplementedError(
            "the kernels can't serve is_grads_batched=True or vectorize=True: use torch.func.vmap or jacrev instead"
        )
    grad_out, observer = in_memory(grad_out), usage.late_observer()
    return api().backward(inputs, options, out, saved, grad_out, grad_lse, bias_grad, observer, owns_keys)


def tangent(
    inputs: Inputs, options: Options, out: Tensor, saved: Tensor, tangents: Sequence[Tensor | None]
) -> list[Tensor]:
    """From the tangents of q, k, v and the bias, to those of the output and, if asked for, the log-sum-exp."""
    if is_traced(out):
        return tangent_operator(*schema.flatten(inputs, options, out, saved, *tangents))
    return _tangent(inputs, options, out, saved, *(x if x is None else in_memory(x) for x in tangents))


def dropout_keep(inputs: Inputs, options: Options, rows: slice) -> Tensor:
    if is_traced(inputs.q):
        return dropout_operator(*schema.flatten(inputs, options, rows.start, rows.stop))[0]
    return api().dropout_keep(inputs, options, rows.start, rows.stop)


def placeholder(shape: Sequence[int], like: Tensor) -> Tensor:
    """Stands in for q, k or v once the kernels hold a cast copy. It has one element of memory, never read."""
    return like.new_empty_strided(shape, (0,) * len(shape))


def _forward(inputs: Inputs, options: Options, layout_key: object = None) -> tuple[Tensor, Tensor | None, Tensor]:
    result = api().forward(inputs, options, layout_key)
    if usage.trackers and options.arithmetic == "auto":
        usage.record(api().hi_lo_heads(inputs, options, result[2]))
    return result


def _pack(out: Tensor, lse: Tensor | None, saved: Tensor) -> list[Tensor]:
    return [out, saved] if lse is None else [out, lse, saved]


def _unpack(results: list[Tensor], options: Options) -> tuple[Tensor, Tensor | None, Tensor]:
    return results[0], results[1] if options.return_lse else None, results[-1]


def _shapes_only(inputs: Inputs) -> Inputs:
    """Placeholders for a compiler, which might fill in a stride of 0: an extra dimension of size 0 makes them empty."""
    q, k, v = (x.new_empty(0, *x.shape) for x in inputs[:3])
    return inputs._replace(q=q, k=k, v=v)


def _with_placeholders(inputs: Inputs, out: Tensor) -> Inputs:
    if inputs.q.ndim == out.ndim:
        return inputs
    q, k, v = (placeholder(x.shape[1:], x) for x in inputs[:3])
    return inputs._replace(q=q, k=k, v=v)


def _backward(inputs: Inputs, options: Options, out: Tensor, *rest: Any) -> list[Tensor]:
    grads = api().backward(_with_placeholders(inputs, out), options, out, *rest, usage.late_observer())
    return [x for x in grads if x is not None]


def _empty_backward(inputs: Inputs, options: Options, out: Tensor, *rest: Any) -> list[Tensor]:
    bias_grad = rest[-1]
    return [x.new_empty(x.shape[-out.ndim :]) for x in inputs[: 4 if bias_grad else 3] if x is not None]


def _tangent(inputs: Inputs, options: Options, *rest: Any) -> list[Tensor]:
    out_dot, lse_dot = api().tangent(inputs, options, *rest, usage.late_observer())
    return [out_dot, lse_dot] if options.return_lse else [out_dot]


def _empty_tangent(inputs: Inputs, options: Options, *rest: Any) -> list[Tensor]:
    return _pack(*api().empty_forward(inputs, options))[:-1]


def _empty_dropout_keep(inputs: Inputs, options: Options, start: int, stop: int) -> list[Tensor]:
    *batch, _, heads, _ = inputs.q.shape
    return [inputs.q.new_empty(*batch, heads, stop - start, inputs.k.shape[-3], dtype=torch.bool)]


forward_operator = schema.define(
    "flash_forward",
    "",
    lambda inputs, options: _pack(*_forward(inputs, options)),
    lambda inputs, options: _pack(*api().empty_forward(inputs, options)),
)
backward_operator = schema.define(
    "flash_backward",
    "Tensor out, Tensor saved, Tensor grad_out, Tensor? grad_lse, bool bias_grad",
    _backward,
    _empty_backward,
)
tangent_operator = schema.define(
    "flash_tangent",
    "Tensor out, Tensor saved, Tensor? q_dot, Tensor? k_dot, Tensor? v_dot, Tensor? bias_dot",
    _tangent,
    _empty_tangent,
)
dropout_operator = schema.define(
    "flash_dropout_keep",
    "SymInt start, SymInt stop",
    lambda *arguments: [api().dropout_keep(*arguments)],
    _empty_dropout_keep,
)


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.options = schema.unflatten(inputs)
    out, _, saved = _unpack(output, ctx.options)
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(tensors if ctx.options.arithmetic == "native" else _shapes_only(tensors)), out, saved)


def _differentiate_operator(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *inputs, out, saved = ctx.saved_tensors
    grad_out, grad_lse, _ = _unpack(grads, ctx.options)
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    bias_grad = ctx.needs_input_grad[3]
    arguments = schema.flatten(Inputs(*inputs), ctx.options, out, saved, grad_out, grad_lse, bias_grad)
    return schema.padded_gradients(ctx, backward_operator(*arguments))


forward_operator.register_autograd(_differentiate_operator, setup_context=_save_for_operator)
