"""The chunked reference as custom operators, for compiled code."""

from typing import Any

import torch
from torch import Tensor

from fa_modules.backends.chunked import ChunkedAttention
from fa_modules.core import schema
from fa_modules.core.problem import Inputs, Options
from fa_modules.reference import working_dtype


def _forward(inputs: Inputs, options: Options) -> list[Tensor]:
    with torch.no_grad():
        return list(ChunkedAttention(inputs, options).run(inputs))


def _empty_forward(inputs: Inputs, options: Options) -> list[Tensor]:
    specs, dtypes = ChunkedAttention(inputs, options).outputs, (options.out_dtype, working_dtype(inputs))
    return [inputs.q.new_empty(spec.shape, dtype=dtype) for spec, dtype in zip(specs, dtypes, strict=False)]


def _backward(inputs: Inputs, options: Options, grads: list[Tensor], count: int) -> list[Tensor]:
    with torch.no_grad():
        return list(ChunkedAttention(inputs, options).vjp(range(count), range(len(grads))).run([*inputs, *grads]))


def _empty_backward(inputs: Inputs, options: Options, grads: list[Tensor], count: int) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:count] if x is not None]


chunked_operator = schema.define("chunked_forward", "", _forward, _empty_forward)
backward_operator = schema.define("chunked_backward", "Tensor[] grads, int count", _backward, _empty_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.options = schema.unflatten(inputs)
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    count = 4 if ctx.needs_input_grad[3] else 3  # q, k, v and perhaps the bias
    arguments = schema.flatten(Inputs(*ctx.saved_tensors), ctx.options, grads, count)
    return schema.padded_gradients(ctx, backward_operator(*arguments))


chunked_operator.register_autograd(_differentiate, setup_context=_save)
