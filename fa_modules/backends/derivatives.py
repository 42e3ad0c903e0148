"""Runs a function block by block, and its derivatives of every order likewise, so that memory stays linear.

A `Blockwise` program is a function of tensors whose results are the sum of what its blocks give. Its derivatives are
then programs over the same blocks, which recompute what they need. One autograd function, `apply`, serves them all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_modules.core.torch_internals import private_autograd, without_autocast

Tensors = Sequence[Any]  # tensors, with None for an absent input
BlockFunction = Callable[[Tensors], Sequence[Tensor]]


class Block(NamedTuple):
    batch: tuple[slice, ...]
    rows: slice


class TensorSpec(NamedTuple):
    """An input or output: its batch dimensions come first, and `row_dim`, if any, runs over the queries."""

    shape: Sequence[int]
    row_dim: int | None

    def select(self, x: Tensor, block: Block) -> Tensor:
        for dim, part in [*enumerate(block.batch), (self.row_dim, block.rows)]:
            if dim is not None and dim < len(self.shape) and self.shape[dim] != 1:
                x = x.narrow(dim, part.start, part.stop - part.start)
        return x


class Blockwise:
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def for_block(self, block: Block, tensors: Tensors) -> BlockFunction:
        """The function from a block's inputs to its outputs. `tensors` are the whole inputs."""
        raise NotImplementedError

    def for_values(self, block: Block, tensors: Tensors) -> BlockFunction:
        """The same function where autograd won't look into it, so that it may be a faster one."""
        return self.for_block(block, tensors)

    def run(self, tensors: Tensors) -> tuple[Tensor, ...]:
        totals: list[Tensor] = []
        for block in self.blocks():
            parts = [x if x is None else spec.select(x, block) for spec, x in zip(self.inputs, tensors, strict=True)]
            with without_autocast(tensors[0].device):  # it would reach the derivatives' matmuls too
                results = self.for_values(block, tensors)(parts)
            totals = totals or [
                x.new_zeros(spec.shape, dtype=torch.promote_types(x.dtype, torch.float32))
                for spec, x in zip(self.outputs, results, strict=True)
            ]
            for spec, total, x in zip(self.outputs, totals, results, strict=True):
                spec.select(total, block).add_(x)
        return tuple(total.to(x.dtype) for total, x in zip(totals, results, strict=True))

    def vjp(self, wrt: Sequence[int], seeded: Sequence[int]) -> "Blockwise":
        return Vjp(self, wrt, seeded)

    def jvp(self, wrt: Sequence[int]) -> "Blockwise":
        return Jvp(self, wrt)

    def vmap(self, size: int, dims: Sequence[int | None], tensors: Tensors) -> Sequence[Tensor]:
        """The results for each index along `dims`, stacked in front."""
        results = []
        for index in range(size):
            sample = [x if dim is None else x.select(dim, index) for x, dim in zip(tensors, dims, strict=True)]
            results.append(apply(self.renewed(sample), sample))
        return [torch.stack(samples) for samples in zip(*results, strict=True)]

    def renewed(self, tensors: Tensors) -> "Blockwise":
        """This program for other tensors, without anything that it remembers from a run."""
        return self


class Vjp(Blockwise):
    """From `primal`'s inputs and the gradients of its `seeded` outputs, to the gradients of its inputs `wrt`."""

    def __init__(self, primal: Blockwise, wrt: Sequence[int], seeded: Sequence[int]) -> None:
        self.primal, self.wrt, self.seeded = primal, wrt, seeded
        self.inputs = [*primal.inputs, *(primal.outputs[i] for i in seeded)]
        self.outputs = [primal.inputs[i] for i in wrt]

    def blocks(self) -> list[Block]:
        return self.primal.blocks()

    def for_block(self, block: Block, tensors: Tensors) -> BlockFunction:
        count = len(self.primal.inputs)
        function = self.primal.for_block(block, tensors[:count])

        def gradients(parts: Tensors) -> Sequence[Tensor]:
            nested = torch.is_grad_enabled()
            with private_autograd():
                arguments = _tracked(parts[:count], self.wrt, nested)
                results = function(arguments)
                return _grad([results[i] for i in self.seeded], [arguments[i] for i in self.wrt], parts[count:], nested)

        return gradients


class Jvp(Blockwise):
    """From `primal`'s inputs and the tangents of its inputs `wrt`, to the tangents of its outputs."""

    def __init__(self, primal: Blockwise, wrt: Sequence[int]) -> None:
        self.primal, self.wrt = primal, wrt
        self.inputs = [*primal.inputs, *(primal.inputs[i] for i in wrt)]
        self.outputs = primal.outputs

    def blocks(self) -> list[Block]:
        return self.primal.blocks()

    def for_block(self, block: Block, tensors: Tensors) -> BlockFunction:
        count = len(self.primal.inputs)
        function = self.primal.for_block(block, tensors[:count])

        def tangents(parts: Tensors) -> Sequence[Tensor]:
            # Dual tensors don't nest. But a VJP is linear in its seeds, and its transpose is the JVP.
            nested = torch.is_grad_enabled()
            with private_autograd():
                arguments = _tracked(parts[:count], self.wrt, nested)
                results = function(arguments)
                seeds = [torch.zeros_like(x, requires_grad=True) for x in results]
                gradients = _grad(results, [arguments[i] for i in self.wrt], seeds, True)
                return _grad(gradients, seeds, parts[count:], nested)

        return tangents


def _tracked(parts: Tensors, wrt: Sequence[int], nested: bool) -> list[Any]:
    """The inputs `wrt` as nodes of their own, still part of the enclosing derivative's graph if there is one."""
    parts = [x if x is None or nested else x.detach() for x in parts]
    for i in wrt:
        parts[i] = parts[i].view_as(parts[i]) if parts[i].requires_grad else parts[i].detach().requires_grad_()
    return parts


def _grad(results: Tensors, arguments: Tensors, seeds: Tensors, create_graph: bool) -> Sequence[Tensor]:
    live = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    if not live:
        return [torch.zeros_like(x) for x in arguments]
    results, seeds = zip(*live, strict=True)
    return torch.autograd.grad(results, arguments, seeds, create_graph=create_graph, materialize_grads=True)


def apply(program: Blockwise, tensors: Tensors) -> tuple[Tensor, ...]:
    """Run a program as one step that autograd and `torch.func` can transform in every way."""
    return _Apply.apply(program, *tensors)


def pull_back(program: Blockwise, tensors: Tensors, needed: Sequence[bool], grads: Tensors) -> list[Tensor | None]:
    """The gradient of each input that needs one, itself differentiable. None in `grads` stands for zeros."""
    wrt = [i for i, is_needed in enumerate(needed) if is_needed]
    seeded = [i for i, grad in enumerate(grads) if grad is not None]
    if not wrt or not seeded:
        return [None] * len(tensors)
    found = dict(zip(wrt, apply(program.vjp(wrt, seeded), [*tensors, *(grads[i] for i in seeded)]), strict=True))
    return [found.get(i) for i in range(len(tensors))]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(program: Blockwise, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return program.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.program, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *pull_back(ctx.program, ctx.saved_tensors, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        # Nothing but `apply` may compute here: any other operation would drop the tangents of an enclosing jvp.
        wrt = [i for i, tangent in enumerate(tangents) if tangent is not None]
        return apply(ctx.program.jvp(wrt), [*ctx.saved_tensors, *(tangents[i] for i in wrt)])

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], program: Blockwise, *tensors: Tensor | None
    ) -> tuple[Any, ...]:
        return tuple(program.vmap(info.batch_size, in_dims[1:], tensors)), 0
