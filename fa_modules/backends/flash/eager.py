"""The everyday autograd function: reverse mode, with as little work on the host as it can do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules.backends.derivatives import pull_back
from fa_modules.backends.flash import operators
from fa_modules.backends.flash.transforms import KernelAttention
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.torch_internals import direct_apply, is_compiling, is_graph_retained, is_transformed


def attention(inputs: Inputs, options: Options, layout_key: object = None) -> tuple[Tensor, Tensor | None]:
    return _apply((inputs, options, layout_key), inputs.q, inputs.k, inputs.v, inputs.bias)[:2]


def hand_over_keys(out: Tensor) -> None:
    """Promise that nothing else holds the k and v from which `out` came. Their gradients may then take their memory."""
    if hasattr(out.grad_fn, "owns_keys"):
        out.grad_fn.owns_keys = True  # type: ignore[union-attr]


class _Attention(torch.autograd.Function):
    """Where the kernels keep cast copies of q, k and v, the originals are not kept as well.

    A double backward still needs a way to them through the graph. So placeholders leave as extra outputs, and
    whatever gradient comes back for one is passed on to its original.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Inputs, Options, object], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        inputs, options, layout_key = call
        out, lse, saved = operators.forward(inputs, options, layout_key)
        ctx.options, ctx.owns_keys = options, False
        ctx.set_materialize_grads(False)
        if options.arithmetic == "native":
            ctx.save_for_backward(*inputs, out, saved)
            return out, lse
        placeholders = (
            operators.placeholder(q.shape, q),
            operators.placeholder(k.shape, k),
            operators.placeholder(v.shape, v),
        )
        ctx.save_for_backward(*placeholders, *inputs[3:], out, saved)
        return out, lse, *placeholders

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *passed_on: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * 4
        if grad_out is not None or grad_lse is not None:
            *tensors, out, saved = ctx.saved_tensors
            inputs, needed = Inputs._make(tensors), ctx.needs_input_grad[1:]
            if torch.is_grad_enabled() or is_transformed():
                ctx.owns_keys = False  # the graph of these gradients holds them too
                grads = _differentiable_backward(inputs, ctx.options, out, saved, (grad_out, grad_lse), needed)
            else:
                owns_keys = ctx.owns_keys and not (is_compiling() or is_graph_retained())
                grads[:] = operators.backward(inputs, ctx.options, out, saved, grad_out, grad_lse, needed[3], owns_keys)
        for i, extra in enumerate(passed_on):
            if extra is not None:
                grads[i] = extra if (grad := grads[i]) is None else grad + extra
        return None, *grads


_apply = direct_apply(_Attention)


def _differentiable_backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    saved: Tensor,
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    if options.arithmetic != "native":
        with torch.no_grad():
            values = operators.api().cast_inputs(inputs, options, saved)
        q, k, v = (_Filled.apply(x, value) for x, value in zip(inputs[:3], values, strict=True))
        inputs = inputs._replace(q=q, k=k, v=v)
    program = KernelAttention(inputs, options, forward_state=(out, saved))
    return pull_back(program, inputs, needed, grads)[:4]


class _Filled(torch.autograd.Function):
    """A placeholder's place in the graph, with real values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(placeholder: Tensor, values: Tensor) -> Tensor:
        return values.to(placeholder.dtype).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """The backward needs nothing."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None
