"""`@`, `matmul`, `bmm`, `baddbmm` and `einsum` in one form: two tensors, and a letter for each axis."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_modules.core.checks import FLOATS
from fa_modules.core.torch_internals import autocast_dtype, run_while_compiling

PRODUCTS = ("matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "baddbmm", "einsum")
_OPERAND_NAMES = ("input", "other", "mat2", "batch1", "batch2")
_UNNAMED = "9876543210"  # for the axes that `...` stands for, aligned at the right as broadcasting is


class Operand(NamedTuple):
    tensor: Any  # a tensor, or a `Slot` for one that is not computed yet
    axes: str


class Product(NamedTuple):
    """`alpha * einsum(left, right -> axes) + beta * addend`."""

    left: Operand
    right: Operand
    axes: str
    sizes: dict[str, Any]
    dtype: torch.dtype
    is_einsum: bool
    alpha: float = 1.0
    beta: float = 0.0
    addend: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([self.sizes[axis] for axis in self.axes])

    @property
    def summed(self) -> list[str]:
        return [axis for axis in self.sizes if axis not in self.axes]

    def memory_order(self) -> list[str]:
        """How PyTorch lays the result out. Callers rely on it when they take a `view`."""
        if not self.is_einsum:
            return list(self.axes)
        left, right = ([a for a in self.axes if a in x.axes and _size(x, a) != 1] for x in (self.left, self.right))
        rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
        if rows and columns and self.axes.index(columns[-1]) < self.axes.index(rows[0]):
            rows, columns = columns, rows
        return [a for a in self.axes if a not in rows + columns] + rows + columns


def parse_product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    """None for a call that is no contraction of two floating-point tensors, or that PyTorch would refuse."""
    if kwargs:
        args = (*args, *[kwargs[key] for key in _OPERAND_NAMES if key in kwargs])
        kwargs = {key: value for key, value in kwargs.items() if key not in _OPERAND_NAMES}
    if name == "baddbmm" and len(args) == 3 and all(key in ("alpha", "beta") for key in kwargs):
        product = parse_product("bmm", args[1:], {})
        alpha, beta = kwargs.get("alpha", 1.0), kwargs.get("beta", 1.0)
        if product is None or not isinstance(alpha, int | float) or not isinstance(beta, int | float):
            return None
        if not isinstance(args[0], Tensor) or not broadcasts_to(args[0], product.shape):
            return None
        return product._replace(alpha=alpha, beta=beta, addend=args[0])
    if kwargs or not args:
        return None
    if name == "einsum":
        operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
        is_pair = len(operands) == 2 and isinstance(args[0], str)
        return _product(args[0], operands[0], operands[1], is_einsum=True) if is_pair else None
    if len(args) != 2 or name == "baddbmm":
        return None
    rank = {"mm": 2, "bmm": 3}.get(name)
    if rank and not all(getattr(x, "ndim", 0) == rank and x.shape[:-2] == args[0].shape[:-2] for x in args):
        return None
    return _product("...ij,...jk->...ik", args[0], args[1], is_einsum=False)


def broadcasts_to(x: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=False)
    return x.ndim <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def arranged(operand: Operand, axes: str | list[str], channels: list[str]) -> Tensor:
    """The tensor with the dimensions `[*axes, channels]`: size 1 for an axis that it lacks, and the channels merged."""
    order = [operand.axes.index(axis) for axis in (*axes, *channels) if axis in operand.axes]
    shape = [_size(operand, axis) if axis in operand.axes else 1 for axis in axes]
    return permuted(operand.tensor, order).reshape(*shape, -1)


def permuted(x: Tensor, order: list[int]) -> Tensor:
    """`permute`, without a node in the autograd graph for an order that changes nothing."""
    return x if order == list(range(len(order))) else x.permute(order)


def _size(operand: Operand, axis: str) -> int:
    return operand.tensor.shape[operand.axes.index(axis)]


def _product(equation: str, left: Any, right: Any, is_einsum: bool) -> Product | None:
    if not all(getattr(x, "dtype", None) in FLOATS for x in (left, right)) or left.device != right.device:
        return None
    autocast = autocast_dtype(left.device)
    dtypes = [x.dtype if autocast is None or x.dtype == torch.float64 else autocast for x in (left, right)]
    axes = _axes(equation, left.ndim, right.ndim)
    if axes is None or dtypes[0] != dtypes[1]:
        return None
    sizes = dict(zip(axes[0], left.shape, strict=True))
    for axis, size in zip(axes[1], right.shape, strict=True):
        known = sizes.get(axis, size)
        if known != size and (axis not in axes[2] or (known != 1 and size != 1)):
            return None
        sizes[axis] = known if size == 1 else size
    if any(size == 0 for size in sizes.values()):
        return None
    return Product(Operand(left, axes[0]), Operand(right, axes[1]), axes[2], sizes, dtypes[0], is_einsum)


@run_while_compiling
def _axes(equation: str, left_rank: int, right_rank: int) -> tuple[str, str, str] | None:
    return _parsed_equation(equation, left_rank, right_rank)


@functools.lru_cache(maxsize=1024)
def _parsed_equation(equation: str, left_rank: int, right_rank: int) -> tuple[str, str, str] | None:
    """The letters of both operands and of the result, if each summed axis is shared and none is repeated."""
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    terms, unnamed = inputs.split(","), ""
    if len(terms) != 2:
        return None
    for index, rank in enumerate((left_rank, right_rank)):
        letters = _UNNAMED[len(_UNNAMED) - max(rank + 3 - len(terms[index]), 0) :] if "..." in terms[index] else ""
        terms[index], unnamed = terms[index].replace("...", letters), max(unnamed, letters, key=len)
    left, right = terms
    unshared = set(left) ^ set(right)
    out = out.replace("...", unnamed) if arrow else unnamed + "".join(sorted(unshared - set(unnamed)))
    is_sound = (len(set(left)), len(set(right)), len(set(out))) == (len(left), len(right), len(out))
    is_sound = is_sound and (len(left), len(right)) == (left_rank, right_rank)
    return (left, right, out) if is_sound and unshared <= set(out) < set(left + right) else None
