"""`Inputs` and `Options` as the flat arguments of a custom operator.

Exported programs hold their arguments by position. So the fields of the first release come first, then an operator's
own arguments, then the revision, and then every later field. The last two have defaults.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules.core.problem import Inputs, Options

_FIRST_INPUTS, _FIRST_OPTIONS = 11, 11
# PyTorch keeps compiled graphs on disk, with the shapes of our results, and knows our code only by its arguments.
# So this is raised in any release that changes such a shape, as that of the saved state.
_REVISION = 1
_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int: "SymInt",
    bool: "bool",
    torch.dtype: "ScalarType",
}


def flatten(inputs: Sequence[Any], options: Sequence[Any], *extra: Any, revision: Any = _REVISION) -> tuple[Any, ...]:
    first = (*inputs[:_FIRST_INPUTS], *options[:_FIRST_OPTIONS])
    return (*first, *extra, revision, *inputs[_FIRST_INPUTS:], *options[_FIRST_OPTIONS:])


def unflatten(arguments: Sequence[Any], extra_count: int = 0) -> tuple[Any, ...]:
    """The inputs, the options and the extra arguments. PyTorch leaves out the last ones if they have their defaults."""
    extra_start = _FIRST_INPUTS + _FIRST_OPTIONS
    later = arguments[extra_start + extra_count + 1 :]
    later_inputs = len(Inputs._fields) - _FIRST_INPUTS
    inputs = Inputs(*arguments[:_FIRST_INPUTS], *later[:later_inputs])
    options = Options(*arguments[_FIRST_INPUTS:extra_start], *later[later_inputs:])
    return inputs, options, *arguments[extra_start : extra_start + extra_count]


def _declarations(record: Any, first_count: int) -> list[str]:
    declarations = []
    for index, (name, annotation) in enumerate(typing.get_type_hints(record).items()):
        kind = "str" if typing.get_origin(annotation) is typing.Literal else _TYPES[annotation]
        default = "" if index < first_count else f"={record._field_defaults[name]!r}"
        declarations.append(f"{kind} {name}{default}")
    return declarations


def define(name: str, extra_arguments: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `real(inputs, options, *extra) -> list[Tensor]` as an operator, to be called with `flatten`'s result."""
    extra = extra_arguments.split(", ") if extra_arguments else []
    fields = _declarations(Inputs, _FIRST_INPUTS), _declarations(Options, _FIRST_OPTIONS)
    arguments = flatten(*fields, *extra, revision="int revision=0")
    operator = torch.library.custom_op(
        f"fa_modules::{name}",
        lambda *arguments: real(*unflatten(arguments, len(extra))),
        mutates_args=(),
        schema=f"({', '.join(arguments)}) -> Tensor[]",
    )
    operator.register_fake(lambda *arguments: fake(*unflatten(arguments, len(extra))))
    return operator


def padded_gradients(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients of q, k, v and perhaps the bias, then None for each other argument of the operator."""
    return (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))
