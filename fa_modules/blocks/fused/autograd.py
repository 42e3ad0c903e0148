"""Joins a fused stage's two kernels to autograd: directly in eager mode, and through operators in compiled code."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules.core.torch_internals import (
    direct_apply,
    in_memory,
    is_batched_by_autograd,
    is_compiling,
    is_traced,
    is_transformed,
    without_autocast,
)

Tensors = Sequence[Any]  # with None for each that is absent
_SCHEMA_TYPES = {float: "float", int: "int", bool: "bool", torch.dtype: "ScalarType"}


@functools.cache
def api() -> Any:
    """`fa_modules.kernels.fused.api`, which imports Triton."""
    return importlib.import_module("fa_modules.kernels.fused.api")


class FusedStage:
    """A differentiable function of `operands`, of which the last is a mask or the like, and has no gradient.

    Args:
        name: The stage's name in `kernels.fused.api`.
        settings_type: The NamedTuple of its settings.
        plain: The same function in PyTorch. It serves the derivatives that the kernels lack, such as the second.
        operand_count: How many operands there are, absent ones included.
        saved_count: How many tensors the forward kernel leaves for the backward.
    """

    def __init__(
        self, name: str, settings_type: Any, plain: Callable[..., Tensors], operand_count: int, saved_count: int = 0
    ) -> None:
        self.name, self.plain, self.operand_count, self.saved_count = name, plain, operand_count, saved_count
        self.forward_operator = self._define("forward", settings_type, lambda *call: api().empty_forward(name, *call))
        self.backward_operator = self._define("backward", settings_type, self._empty_gradients)

    def __call__(self, settings: Any, *operands: Tensor | None) -> Sequence[Tensor]:
        if operands[-1] is not None and operands[-1].requires_grad:
            operands = (*operands[:-1], operands[-1].detach())
        if is_compiling():
            # Views, since the compiler refuses a tensor that comes twice, as a tied weight does.
            return _InGraph.apply(self, settings, *[x if x is None else x.view_as(x) for x in operands])
        return _apply_eagerly(self, settings, *(x if x is None else in_memory(x) for x in operands))

    def _define(self, direction: str, settings_type: Any, fake: Callable[..., list[Tensor]]) -> Any:
        fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in settings_type.__annotations__.items())
        operator = torch.library.custom_op(
            f"fa_modules::fused_{self.name}_{direction}",
            lambda tensors, *settings: getattr(api(), direction)(self.name, tensors, settings_type(*settings)),
            mutates_args=(),
            schema=f"(Tensor?[] tensors, {fields}) -> Tensor[]",
        )
        operator.register_fake(lambda tensors, *settings: fake(tensors, settings_type(*settings)))
        return getattr(torch.ops.fa_modules, f"fused_{self.name}_{direction}").default

    def _empty_gradients(self, tensors: Tensors, settings: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in tensors[: self.operand_count - 1] if x is not None]


def _save(ctx: Any, stage: FusedStage, settings: Any, operands: Tensors, results: Tensors) -> tuple[Tensor, ...]:
    """Returns the outputs among `results`."""
    count = len(results) - stage.saved_count
    ctx.stage, ctx.settings = stage, settings
    # With no parameters a stage is linear in its inputs, and its backward has no use for their values.
    ctx.is_linear = all(x is None for x in operands[count:-1])
    ctx.save_for_backward(*operands[count if ctx.is_linear else 0 :], *results[count:])
    return tuple(results[:count])


def _saved(ctx: Any, grads: Tensors) -> list[Any]:
    """A linear stage's gradients stand in for its inputs, whose shapes they have."""
    return [*grads, *ctx.saved_tensors] if ctx.is_linear else list(ctx.saved_tensors)


def _in_their_places(gradients: Tensors, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple([next(remaining) if is_wanted else None for is_wanted in wanted])


def _kernel_gradients(stage: FusedStage, settings: Any, tensors: Tensors, traced: bool) -> tuple[Tensor | None, ...]:
    name, operator = stage.name, stage.backward_operator
    gradients = operator(tensors, *settings) if traced else api().backward(name, tensors, settings)
    return *_in_their_places(gradients, [x is not None for x in tensors[: stage.operand_count - 1]]), None


def _plain_gradients(ctx: Any, operands: Tensors, grads: Tensors) -> tuple[Tensor | None, ...]:
    wanted, differentiable = ctx.needs_input_grad[2:], torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(grads[0].device):
        # Views keep the derivatives partial where one operand was computed from another, as with shared weights.
        variables: list[Any] = [x if x is None else x.view_as(x) for x in operands]
        if ctx.is_linear:
            variables[: len(grads)] = [
                torch.zeros(x.shape, dtype=x.dtype, device=x.device, requires_grad=True) for x in grads
            ]
        outputs = ctx.stage.plain(ctx.settings, *variables)
        reached = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
        outputs, grads = zip(*reached, strict=True)
        leaves = list(itertools.compress(variables, wanted))
        return _in_their_places(torch.autograd.grad(outputs, leaves, grads, create_graph=differentiable), wanted)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: FusedStage, settings: Any, *operands: Tensor | None) -> tuple[Tensor, ...]:
        return _save(ctx, stage, settings, operands, api().forward(stage.name, operands, settings))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = _saved(ctx, grads)
        if torch.is_grad_enabled() or is_transformed() or any(map(is_batched_by_autograd, grads)):
            return None, None, *_plain_gradients(ctx, saved[: ctx.stage.operand_count], grads)
        traced = is_traced(grads[0])
        tensors = [*saved, *(grads if traced else map(in_memory, grads))]
        return None, None, *_kernel_gradients(ctx.stage, ctx.settings, tensors, traced)


class _InGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: FusedStage, settings: Any, *operands: Tensor | None) -> tuple[Tensor, ...]:
        return _save(ctx, stage, settings, operands, stage.forward_operator(list(operands), *settings))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_kernel_gradients(ctx.stage, ctx.settings, [*_saved(ctx, grads), *grads], traced=True)


_apply_eagerly = direct_apply(_Eager)
