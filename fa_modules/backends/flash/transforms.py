"""The kernels under dual tensors, `torch.func` and double backward.

The forward and its first derivatives, in either mode, run on the kernels. Every higher derivative is inherited
from the chunked reference, which is given the kernels' dropout mask.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa_modules.backends.chunked import ChunkedAttention, cut
from fa_modules.backends.derivatives import Block, Blockwise, Jvp, Tensors, Vjp, apply
from fa_modules.backends.flash import operators
from fa_modules.backends.flash.folding import Folding
from fa_modules.core.problem import INPUT_COUNT, Inputs, Options
from fa_modules.core.schema import unflatten

DIFFERENTIABLE = range(4)  # q, k, v and the bias
BIAS = Inputs._fields.index("bias")
SLOPES = Inputs._fields.index("alibi_slopes")


def attend(*arguments: Any) -> tuple[Tensor, ...]:
    """The output and perhaps the log-sum-exp, from flat arguments, which is all that a compiled graph can pass."""
    inputs, options = unflatten(arguments)
    # Only whether an entry is zero matters, so a float padding mask has no derivative to carry.
    key_mask, query_mask = (x if x is None else x.detach() for x in (inputs.key_mask, inputs.query_mask))
    inputs = inputs._replace(key_mask=key_mask, query_mask=query_mask)
    return apply(KernelAttention(inputs, options), inputs)


class _OnKernels(Blockwise):
    """Under `vmap`, runs once with the mapped dimension as one more batch dimension."""

    def vmap(self, size: int, dims: Sequence[int | None], tensors: Tensors) -> Sequence[Tensor]:
        inputs = Inputs(*tensors[:INPUT_COUNT])
        if inputs.seed is not None or inputs.cu_seqlens_q is not None:
            # Each index keeps the dropout mask of its own seed; and a packed call has no batch dimensions.
            return super().vmap(size, dims, tensors)
        tensors = list(tensors)
        for i, (x, dim) in enumerate(zip(tensors, dims, strict=True)):
            if dim is not None:
                tensors[i] = x.movedim(dim, 0)
            elif x is not None:
                tensors[i] = x[None] if self.may_share(i) else x.expand(size, *x.shape)
        if tensors[0].ndim <= 5:
            return apply(self.renewed(tensors), tensors)
        folding = Folding(Inputs(*tensors[:INPUT_COUNT]))
        tensors = folding.fold_all(tensors)
        return [folding.unfold(x) for x in apply(self.renewed(tensors), tensors)]

    def may_share(self, index: int) -> bool:
        """Whether an input that is not mapped may have size 1 in the mapped dimension."""
        return BIAS < index < INPUT_COUNT


class KernelAttention(_OnKernels, ChunkedAttention):
    def __init__(self, inputs: Inputs, options: Options, forward_state: tuple[Tensor, Tensor] | None = None) -> None:
        super().__init__(inputs, options)
        self.forward_state = forward_state

    def run(self, tensors: Tensors) -> tuple[Tensor, ...]:
        out, lse, saved = operators.forward(Inputs(*tensors), self.options)
        self.forward_state = out.clone(), saved  # autograd doesn't watch this copy for changes in place
        return (out,) if lse is None else (out, lse)

    def state_for(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The forward's output and what it saved; computed again under `vmap`, or in a second backward."""
        if self.forward_state is not None:
            return self.forward_state
        out, _, saved = operators.forward(inputs, self.options)
        return out, saved

    def vjp(self, wrt: Sequence[int], seeded: Sequence[int]) -> Blockwise:
        _refuse_slopes(wrt)
        return _KernelVjp(self, wrt, seeded)

    def jvp(self, wrt: Sequence[int]) -> Blockwise:
        _refuse_slopes(wrt)
        return _KernelJvp(self, wrt)

    def renewed(self, tensors: Tensors) -> "KernelAttention":
        return KernelAttention(Inputs(*tensors[:INPUT_COUNT]), self.options)

    def may_share(self, index: int) -> bool:
        return index >= BIAS

    def blocks(self) -> list[Block]:
        if self.options.dropout_p == 0:
            return super().blocks()
        # The kernels give their dropout mask for all samples at once.
        rows = max(self.budget // (math.prod(self.batch) * self.heads * self.k_len), 1)
        return [Block((), part) for part in cut(self.q_len, rows)]

    def dropout_keep(self, inputs: Inputs, block: Block) -> Tensor:
        return operators.dropout_keep(inputs, self.options, block.rows)


class _KernelVjp(_OnKernels, Vjp):
    primal: KernelAttention

    def run(self, tensors: Tensors) -> tuple[Tensor, ...]:
        inputs, seeds = Inputs(*tensors[:INPUT_COUNT]), dict(zip(self.seeded, tensors[INPUT_COUNT:], strict=True))
        out, saved = self.primal.state_for(inputs)
        self.primal.forward_state = None  # as autograd frees what it saved
        grads: Tensors = operators.backward(
            inputs, self.primal.options, out, saved, seeds.get(0), seeds.get(1), BIAS in self.wrt
        )
        return tuple(grads[i] for i in self.wrt)

    def renewed(self, tensors: Tensors) -> Blockwise:
        return _KernelVjp(self.primal.renewed(tensors), self.wrt, self.seeded)

    def may_share(self, index: int) -> bool:
        return super().may_share(index) or (index == BIAS and BIAS not in self.wrt)


class _KernelJvp(_OnKernels, Jvp):
    primal: KernelAttention

    def run(self, tensors: Tensors) -> tuple[Tensor, ...]:
        inputs, tangents = Inputs(*tensors[:INPUT_COUNT]), dict(zip(self.wrt, tensors[INPUT_COUNT:], strict=True))
        out, saved = self.primal.state_for(inputs)
        return tuple(
            operators.tangent(inputs, self.primal.options, out, saved, [tangents.get(i) for i in DIFFERENTIABLE])
        )

    def renewed(self, tensors: Tensors) -> Blockwise:
        return _KernelJvp(self.primal.renewed(tensors), self.wrt)


def _refuse_slopes(wrt: Sequence[int]) -> None:
    if SLOPES in wrt:
        raise ValueError("alibi_slopes must be constant, got a derivative through it: pass it as part of bias=")
