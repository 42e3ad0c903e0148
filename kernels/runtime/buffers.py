"""Stand-ins for tensors, which say where memory will be without holding any."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_PART_ALIGNMENT = 128


@dataclasses.dataclass(slots=True)
class Buffer:
    """One of a program's tensors, or a part of one. It answers a tensor's questions about its layout."""

    base: int  # among the program's tensors
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()  # known for the tensors that a program is given; all others are contiguous
    offset: int | None = None  # in bytes, for a part

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        """Triton asks this to learn whether the address is aligned, which it always is."""
        return 0

    def within(self, tensors: Sequence[Any]) -> Tensor:
        tensor = tensors[self.base]
        if self.offset is None:
            return tensor if tensor.dtype == self.dtype else tensor.view(self.dtype)
        stop = self.offset + math.prod(self.shape) * self.itemsize
        return tensor[self.offset : stop].view(self.dtype).view(self.shape)


class Arena:
    """Deals out the parts of one tensor of bytes, since an allocation costs the host about as much as a launch."""

    def __init__(self, base: int = 0) -> None:
        self.base = base
        self.size = 0  # may be symbolic
        self._peak = 0  # the largest size before parts were given back

    @property
    def capacity(self) -> int:
        return max(self._peak, self.size)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        part = Buffer(self.base, shape, dtype, offset=self.size)
        # Parts never touch, so that a check of bounds can tell one from the next.
        self.size += (math.prod(shape) * dtype.itemsize // _PART_ALIGNMENT + 1) * _PART_ALIGNMENT
        return part

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """The parts that the block takes serve its own launches alone, and are then dealt out again."""
        size = self.size
        yield
        self._peak, self.size = self.capacity, size


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def is_descriptor(leaf: Any) -> bool:
    """Whether it is one of Gluon's, whose `base` is a `Buffer`."""
    return hasattr(leaf, "block_shape")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    branches = [map_leaves(function, branch) for branch in tree]
    return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)


def leaves_of(tree: Sequence[Any]) -> list[Any]:
    leaves = []
    for branch in tree:
        if isinstance(branch, tuple):
            leaves += leaves_of(branch)
        else:
            leaves.append(branch)
    return leaves


def with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    """`tree` with a tensor in place of each buffer."""

    def resolve(leaf: Any) -> Any:
        if is_descriptor(leaf):
            return dataclasses.replace(leaf, base=leaf.base.within(tensors))
        return leaf.within(tensors) if isinstance(leaf, Buffer) else leaf

    return map_leaves(resolve, tree)
