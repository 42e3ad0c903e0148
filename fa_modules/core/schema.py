"""`Inputs` and `Options` as the flat arguments of a custom operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fa_modules.core.problem import INPUT_COUNT, Inputs, Options

PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? key_mask, Tensor? query_mask, "
    "Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, "
    "float scale, str arithmetic, ScalarType out_dtype, SymInt window_left, SymInt window_right, bool bottom_right, "
    "float softcap, float dropout_p, bool return_lse, bool deterministic, bool portable"
)
PROBLEM_COUNT = INPUT_COUNT + len(Options._fields)


def unflatten(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs, the options, and then whatever follows them."""
    return Inputs(*arguments[:INPUT_COUNT]), Options(*arguments[INPUT_COUNT:PROBLEM_COUNT]), *arguments[PROBLEM_COUNT:]


def define(name: str, extra_arguments: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `real(inputs, options, *extra) -> list[Tensor]` as an operator of `(*inputs, *options, *extra)`."""
    operator = torch.library.custom_op(
        f"fa_modules::{name}",
        lambda *arguments: real(*unflatten(arguments)),
        mutates_args=(),
        schema=f"({PROBLEM}{extra_arguments and ', '}{extra_arguments}) -> Tensor[]",
    )
    operator.register_fake(lambda *arguments: fake(*unflatten(arguments)))
    return operator


def gradients_of_problem(grads: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients of q, k, v and perhaps the bias, padded to one for each flat argument."""
    return (*grads, *[None] * (PROBLEM_COUNT - len(grads)))
