"""Any number of batch dimensions, as the two that the kernels take."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa_modules.core.problem import Inputs
from fa_modules.core.torch_internals import is_compiling, is_transformed, needs_gradient


class Folding:
    """Sorts the batch dimensions into two groups and merges each. The bias is never expanded."""

    def __init__(self, inputs: Inputs) -> None:
        self.batch = inputs.q.shape[:-3]
        dims = [dim for dim, size in enumerate(self.batch) if size != 1]
        first = _first_group(inputs, dims)
        self.groups = (first, [dim for dim in range(len(self.batch)) if dim not in first])
        self.order = self.groups[0] + self.groups[1]

    def fold_all(self, tensors: Sequence[Any]) -> list[Any]:
        return [x if x is None else self.fold(x) for x in tensors]

    def fold(self, x: Tensor) -> Tensor:
        rank = len(self.batch)
        rest = x.shape[rank:]
        sizes = [self._sizes(group, all(x.shape[dim] == 1 for dim in group)) for group in self.groups]
        x = x.permute(*self.order, *range(rank, x.ndim)).expand(*sizes[0], *sizes[1], *rest)
        return x.reshape(math.prod(sizes[0]), math.prod(sizes[1]), *rest)

    def unfold(self, x: Tensor) -> Tensor:
        sizes = [self._sizes(group, x.shape[i] == 1) for i, group in enumerate(self.groups)]
        x = x.reshape(*sizes[0], *sizes[1], *x.shape[2:])
        rank = len(self.batch)
        return x.permute(*(self.order.index(dim) for dim in range(rank)), *range(rank, x.ndim))

    def _sizes(self, group: list[int], shared: bool) -> list[int]:
        return [1 if shared else self.batch[dim] for dim in group]


def _first_group(inputs: Inputs, dims: list[int]) -> list[int]:
    for x in (inputs.bias, inputs.mask, inputs.sparse_mask):
        if x is not None and dims:
            alike = [dim for dim in dims if (x.shape[dim] == 1) == (x.shape[dims[0]] == 1)]
            if len(alike) < len(dims):
                return alike
    # Any split will do, so take the one that spares a copy.
    for x in inputs[:5]:
        for count, (outer, inner) in enumerate(itertools.pairwise(dims), start=1):
            if x is not None and x.shape[inner] != 1 and x.stride(outer) != x.stride(inner) * x.shape[inner]:
                return dims[:count]
    return dims[:1]


def without_repeats(x: Tensor | None) -> Tensor | None:
    """Undo `expand` on a mask or bias, so that merging dimensions can't turn it into a copy."""
    if x is None or is_compiling() or is_transformed() or needs_gradient(x):
        return x
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())]
