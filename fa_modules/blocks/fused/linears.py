"""Linear layers that read one input. Each matmul of the backward adds to the input's gradient as it makes its part.

Autograd would store the parts, and add them up in passes of their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fa_modules.blocks.fused.conditions import HALF, are_readable, kernels_may_run, only_computes
from fa_modules.blocks.fused.recomputation import stands_down_again
from fa_modules.core.torch_internals import autocast_dtype, is_compiling, needs_gradient, without_autocast

LEAST_ELEMENTS = 2**23  # of the input; below this the host would lose more than the GPU gains


@stands_down_again
def project_together(x: Tensor, layers: Sequence[Any], options: dict[str, Any]) -> Sequence[Tensor] | None:
    """`[layer(x) for layer in layers]`. The compiler is left to do this its own way."""
    if is_compiling() or x.numel() < LEAST_ELEMENTS or not needs_gradient(x):
        return None
    autocast = autocast_dtype(x.device)
    if autocast not in (None, x.dtype) or not kernels_may_run(x, x.dtype, options):
        return None
    if not all(only_computes(layer, nn.Linear) for layer in layers):
        return None
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    if not are_readable(parameters, x, (x.dtype,) if autocast is None else (*HALF, torch.float32)):
        return None
    outputs = _Linears.apply(x.flatten(0, -2), *(y if y is None else y.to(x.dtype) for y in parameters))
    return [y.unflatten(0, x.shape[:-1]) for y in outputs]  # out here, since a Function's views can't change in place


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        with without_autocast(grads[0].device):
            grad_x = grads[0] @ weights[0]
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                grad_x.addmm_(grad, weight)
            of_parameters: list[Tensor | None] = []
            for index, grad in enumerate(grads):
                of_parameters.append(grad.mT @ x if ctx.needs_input_grad[1 + 2 * index] else None)
                of_parameters.append(grad.sum(0) if ctx.needs_input_grad[2 + 2 * index] else None)
        return grad_x, *of_parameters
