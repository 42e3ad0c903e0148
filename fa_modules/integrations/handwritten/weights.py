"""What the steps of a chain make of its first product: a scale, biases, masks and dropout.

Every tensor is aligned with the scores: it has their axes, with size 1 where it doesn't vary. So
`scores = (left * right).sum(-1)`, and a view of the scores is the same view of each tensor.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_modules.integrations.handwritten.products import Product, arranged, broadcasts_to
from fa_modules.integrations.handwritten.steps import Step


class Term(NamedTuple):
    """`scores + value * tensor`, or for a bool tensor `scores.masked_fill(tensor, value)`."""

    tensor: Tensor
    value: float
    is_fill: bool
    dtype: torch.dtype  # of the result


class Weights:
    """`dropout(softmax(scale * left · right, then each term))`, as far as the steps have come."""

    def __init__(self, product: Product) -> None:
        self.shape, self.dtype = product.shape, product.dtype
        self.left, self.right = (arranged(x, product.axes, product.summed) for x in (product.left, product.right))
        self.scale, self.dropout_p = product.alpha, 0.0
        self.terms: list[Term] = []
        self.factors: list[Tensor] | None = None  # of the weights; None until the softmax
        self.key_dim: int | None = None  # known from the softmax, or from the subtraction of its maximum
        self.may_have_lifted_rows = False  # subtracting the maximum brings a wholly masked row back to zero
        self.slice_bias: Tensor | None = None  # while the steps act on a slice of the scores: what they have added
        if product.addend is not None and product.beta != 0:
            self.terms.append(Term(self._aligned(product.addend), product.beta, False, product.dtype))

    def take(self, step: Step) -> str | None:
        """Follow one step, or say why not."""
        self.dtype = step.dtype
        if self.may_have_lifted_rows and self.factors is None and self._would_show_lifted_rows(step):
            return "it biases, masks or scales its scores both before and after subtracting their maximum"
        if step.kind == "slice":
            self.slice_bias = self.left.new_zeros([1] * len(step.shape))
        elif self.slice_bias is not None:
            self.slice_bias = self._take_within_slice(step, self.slice_bias)
        elif self.factors is not None and step.operand is not None:
            factor = ~step.operand if step.kind == "fill" else 1 / step.operand if step.value == -1 else step.operand
            self.factors.append(self._aligned(factor))
        elif step.kind == "scale" and step.operand is None:
            self.scale = self.scale * step.value
            self.terms = [term._replace(value=term.value * step.value) for term in self.terms]
        elif step.kind == "scale":
            factor = self._aligned(step.operand)
            return self._multiply(factor if step.value == 1 else 1 / factor)
        elif step.operand is not None:
            tensor = ~step.operand if step.kind == "fill_elsewhere" else step.operand
            self.terms.append(Term(self._aligned(tensor), step.value, step.kind != "add", step.dtype))
        elif step.kind in ("shift", "softmax"):
            if self.key_dim is not None and self.key_dim != step.value:
                return "it subtracts a maximum over another axis than that of its softmax"
            self.key_dim, self.factors = step.value, [] if step.kind == "softmax" else None
            self.may_have_lifted_rows = len(self.terms) > 0  # torch 2.11 cannot compile `bool` of a list
        elif step.kind == "dropout":
            self.dropout_p = step.value
        elif step.kind == "permute":
            self._change_each(lambda x: x.permute([*step.value, *range(len(step.value), x.ndim)]))
            self.key_dim = None if self.key_dim is None else step.value.index(self.key_dim)
        elif step.kind == "reshape" and (obstacle := self._reshape(step.shape)):
            return obstacle
        self.shape = step.shape
        return None

    def _would_show_lifted_rows(self, step: Step) -> bool:
        """The terms keep such a row far below zero, where it would swallow another term, or overflow if it grew."""
        if step.kind != "scale" or step.operand is not None:
            return step.operand is not None
        for term in self.terms:
            limit = torch.finfo(term.dtype).max if term.is_fill else 1  # a bias may hold the lowest number already
            if term.value != -math.inf and abs(term.value * step.value) > limit:
                return True
        return False

    def _take_within_slice(self, step: Step, bias: Tensor) -> Tensor | None:
        """The slice's bias after the step. When the slice is put back, that becomes a term with zeros around it."""
        if step.kind == "add":
            return as_dtype(bias + step.value * self._aligned(step.operand), step.dtype)
        if step.kind == "reshape":
            return bias.expand(self.shape).reshape(step.shape)
        if step.kind != "paste":
            return bias
        margins = [(start, size - stop) for (start, stop), size in zip(step.value, step.shape, strict=True)]
        bias = bias.expand([size if any(margin) else -1 for size, margin in zip(self.shape, margins, strict=True)])
        padded = F.pad(bias, [side for margin in reversed(margins) for side in margin])
        self.terms.append(Term(padded, 1, False, step.dtype))
        return None

    def _aligned(self, x: Tensor) -> Tensor:
        x = x if x.device == self.left.device else x.to(self.left.device, non_blocking=True)
        return x if x.ndim == len(self.shape) else x[(None,) * (len(self.shape) - x.ndim)]

    def _change_each(self, change: Callable[[Tensor], Tensor]) -> None:
        self.left, self.right = change(self.left), change(self.right)
        self.terms = [term._replace(tensor=change(term.tensor)) for term in self.terms]
        self.factors = self.factors and [change(factor) for factor in self.factors]

    def _multiply(self, factor: Tensor) -> str | None:
        def fits(x: Tensor) -> bool:
            return all(size == 1 or size == own for size, own in zip(factor.shape, x.shape, strict=False))

        if any(term.is_fill for term in self.terms):
            return "it multiplies its masked scores by a tensor"
        if self.key_dim is not None and factor.shape[self.key_dim] != 1:
            return "it scales each key's scores after subtracting their maximum"
        if fits(self.left):
            self.left = self.left * factor[..., None]
        elif fits(self.right):
            self.right = self.right * factor[..., None]
        else:
            return "it multiplies each score by a factor of its own"
        self.terms = [term._replace(tensor=term.tensor * factor) for term in self.terms]
        return None

    def _reshape(self, shape: tuple[int, ...]) -> str | None:
        groups, rank = _regrouped_dims(self.shape, shape), len(self.shape)

        def sizes(x: Tensor) -> tuple[list[int], list[int]]:
            """Before and after. A tensor that varies along part of a group has to be repeated along the rest."""
            before, after = list(x.shape), [*[1] * len(shape), *x.shape[rank:]]
            for old_dims, new_dims in groups:
                if any(x.shape[dim] != 1 for dim in old_dims):
                    before = [self.shape[dim] if dim in old_dims else size for dim, size in enumerate(before)]
                    after = [shape[dim] if dim in new_dims else size for dim, size in enumerate(after)]
            return before, after

        allowed = max(math.prod(shape), self.left.numel(), self.right.numel())
        if any(math.prod(sizes(x)[0]) > allowed for x in (self.left, self.right)):
            return "it merges its queries or keys with another axis"
        if self.key_dim is not None:
            moved = [new[0] for old, new in groups if old == [self.key_dim] and len(new) == 1]
            if not moved:
                return "it reshapes the axis of its softmax"
            self.key_dim = moved[0]
        self._change_each(lambda x: x.expand(sizes(x)[0]).reshape(sizes(x)[1]))
        return None


def _regrouped_dims(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """The runs of old dimensions that a reshape turns into runs of new ones, leaving out those of size 1."""
    old_dims, new_dims = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while old_dims:
        before, after = [old_dims.pop(0)], [new_dims.pop(0)]
        while excess := _compare(math.prod([old[dim] for dim in before]), math.prod([new[dim] for dim in after])):
            if excess > 0:
                after.append(new_dims.pop(0))
            else:
                before.append(old_dims.pop(0))
        groups.append((before, after))
    return groups


def _compare(first: int, second: int) -> int:
    return 0 if first == second else 1 if first > second else -1


class Masking(NamedTuple):
    bias: Tensor | None = None
    keep: Tensor | None = None
    flat_rows: Tensor | None = None  # the queries whose scores no longer depend on q and k
    flat_keys: Tensor | None = None  # likewise the keys


def bias_and_mask(terms: list[Term], key: int, k_shape: tuple[int, ...]) -> Masking:
    """A finite fill replaces a score. In a row with nothing higher left, the filled keys share the weight."""
    fills = [term for term in terms if term.is_fill]
    if not fills:
        return Masking(_summed(terms))
    hidden = fills[0].tensor
    for term in fills[1:]:
        hidden = hidden | term.tensor
    if all(term.value == -math.inf for term in fills):
        return Masking(_summed([term for term in terms if not term.is_fill]), ~hidden)
    if all(term.is_fill and term.value == fills[0].value for term in terms):
        flat_rows = hidden.all(key, keepdim=True)
        return Masking(keep=~hidden | flat_rows, flat_rows=flat_rows)
    bias = _summed(terms)
    assert bias is not None
    if broadcasts_to(hidden, k_shape):  # exact even where a bias masks the other keys as deeply as the fill
        return Masking(bias, flat_keys=hidden)
    highest_visible = bias.detach().masked_fill(hidden, -math.inf).amax(key, keepdim=True)
    return Masking(bias, flat_rows=highest_visible < bias.detach().amax(key, keepdim=True))


def _summed(terms: list[Term]) -> Tensor | None:
    """What the terms make of scores of zero, rounded as the layer rounds them."""
    total = None
    for tensor, value, is_fill, dtype in terms:
        if is_fill:
            start = tensor.new_zeros((), dtype=dtype) if total is None else as_dtype(total, dtype)
            total = torch.where(tensor, value if value >= torch.finfo(dtype).min else -math.inf, start)
        else:
            addend = tensor if tensor.is_floating_point() else tensor.to(dtype)
            addend = addend if value == 1 else addend * value
            total = addend if total is None else as_dtype(total + addend, dtype)
    return total


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
