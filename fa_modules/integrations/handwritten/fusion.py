"""Turns a product, the steps after it and a second product into one call of `attention`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_modules.core.torch_internals import needs_gradient, without_autocast
from fa_modules.functional import attention
from fa_modules.integrations.handwritten.products import Product, arranged, permuted
from fa_modules.integrations.handwritten.steps import Step
from fa_modules.integrations.handwritten.weights import Weights, as_dtype, bias_and_mask
from fa_modules.integrations.masks import PADDING_GAP

WIDEST_HEAD = 512  # wider ones are attention between channels, whose scores are small anyway


class Layout(NamedTuple):
    """Which axes of the weights are batch, heads, queries and keys."""

    shape: list[int]
    outer: list[int]  # the batch dimensions, then that of the heads if there are several
    queries: list[int]  # all along which k and v are the same: they count as one longer sequence
    key: int

    def outer_sizes(self, shape: Any) -> list[int]:
        sizes = [shape[dim] for dim in self.outer]
        return sizes + [1] * (2 - len(sizes))

    def tokens(self, x: Tensor, is_query: bool) -> Tensor:
        """q, k or v as `[*batch, length, heads, channels]`."""
        along = self.queries if is_query else [self.key]
        full = [size if dim in self.outer or dim in along else 1 for dim, size in enumerate(self.shape)]
        if list(x.shape[:-1]) != full:
            x = x.expand(*full, -1)
        heads = self.outer[-1:] if len(self.outer) > 1 else []
        order = [*[dim for dim in self.outer if dim not in heads], *self.queries, self.key, *heads, len(full)]
        outer = self.outer_sizes(full)
        return permuted(x, order).reshape(*outer[:-1], -1, outer[-1], x.shape[-1])

    def scores(self, x: Tensor) -> Tensor:
        """A mask or bias as `[*batch, heads, q_len, k_len]`, where any size may be 1."""
        if any(x.shape[dim] != 1 for dim in self.queries):
            x = x.expand([self.shape[dim] if dim in self.queries else -1 for dim in range(x.ndim)])
        order = [*self.outer, *self.queries, self.key]
        return permuted(x, order).reshape(*self.outer_sizes(x.shape), -1, x.shape[self.key])

    def restored(self, out: Tensor, channels: list[int]) -> tuple[Tensor, list[int]]:
        """`attention`'s output with each axis apart again, and where each comes from. The key axis has size 1."""
        order = [*self.outer, *self.queries, self.key]
        return out.transpose(-3, -2).reshape(*[self.shape[dim] for dim in order[:-1]], 1, *channels), order


class Fused(NamedTuple):
    """One call of `attention`, and how its output becomes the second product's."""

    q: Tensor
    k: Tensor
    v: Tensor
    arguments: dict[str, Any]
    layout: Layout
    product: Product
    weight_axes: str

    def run(self) -> Tensor:
        product = self.product
        channels = [axis for axis in product.axes if axis not in self.weight_axes]
        # `attention` keeps v and its output for the backward pass. The layer may go on to change either in place, since
        # a product doesn't keep its output, and often keeps only a copy of v.
        is_kept = needs_gradient(self.q, self.k, self.v, self.arguments.get("bias"))
        with without_autocast(self.q.device):  # the operands have the dtypes that it gave each product
            out = attention(self.q, self.k, self.v.clone() if is_kept else self.v, **self.arguments)
        out, dims = self.layout.restored(out, [product.sizes[axis] for axis in channels])
        axes = [*[self.weight_axes[dim] for dim in dims], *channels]
        stored = [*product.memory_order(), self.weight_axes[self.layout.key]]
        out = permuted(out, [axes.index(axis) for axis in stored]).squeeze(-1)
        out = out.to(product.dtype, memory_format=torch.contiguous_format, copy=is_kept).contiguous()
        return permuted(out, [stored.index(axis) for axis in product.axes])

    def dropout_mask(self, rewind: Callable[[], None]) -> Tensor:
        """The weights that `run` kept, given a way back to the random state before it.

        Dropout depends on seed and position alone, so a call with equal weights and one-hot values shows them.
        """
        k_len, width = self.v.shape[-3], self.v.shape[-1]
        keys, pieces = torch.arange(k_len, device=self.v.device), []
        arguments = dict(self.arguments)
        if "bias" in arguments:
            arguments["bias"] = torch.zeros_like(arguments["bias"])
        for start in range(0, k_len, width):
            one_hot = keys[:, None, None] == torch.arange(start, start + width, device=keys.device)
            v = one_hot.to(self.v.dtype).expand_as(self.v).contiguous()
            rewind()
            with without_autocast(self.q.device):
                pieces.append(attention(torch.zeros_like(self.q), self.k.detach(), v, **arguments) != 0)
        kept, dims = self.layout.restored(torch.cat(pieces, -1)[..., :k_len], [k_len])
        return kept.squeeze(-2).permute([dims.index(dim) for dim in range(len(dims))])


def fuse(
    first: Product, steps: list[Step], second: Product, weights_are_left: bool, options: dict[str, Any]
) -> Fused | str:
    """The call that gives `second`, one of whose operands is the result of the steps; or the reason that none does."""
    weights = Weights(first)
    for step in steps:
        if obstacle := weights.take(step):
            return obstacle
    own, values = (second.left, second.right) if weights_are_left else (second.right, second.left)
    axes, key = own.axes, weights.key_dim
    assert key is not None
    if second.summed != [axes[key]]:
        return "its softmax is over another axis than the one that it sums over"
    q, k = (weights.left, weights.right) if weights.left.shape[key] == 1 else (weights.right, weights.left)
    if q.shape[key] != 1:
        return "both factors of its scores vary along the axis of its softmax"
    if second.addend is not None:
        return "it adds to its second product in the same call"
    if not all(term.value <= -PADDING_GAP for term in weights.terms if term.is_fill):
        return f"it masks with a value above {-PADDING_GAP:.0f}, which leaves the masked keys some weight"
    if weights.dropout_p > 0 and any(
        size != second.sizes[axis] for size, axis in zip(weights.shape, axes, strict=True)
    ):
        return "several heads or samples share its attention map, and so one draw of its dropout"
    v = as_dtype(arranged(values, axes, [axis for axis in second.axes if axis not in axes]), second.dtype)
    for factor in weights.factors or ():
        if any(factor.shape[dim] != 1 and k.shape[dim] == v.shape[dim] == 1 for dim in range(len(axes))):
            return "it masks or scales its attention map query by query"
        v = as_dtype(v * factor[..., None], second.dtype)
    if max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD:
        return f"its heads are wider than {WIDEST_HEAD}"

    others = [dim for dim in range(len(axes)) if dim != key]
    queries = [dim for dim in others if k.shape[dim] == 1 and v.shape[dim] == 1]
    layout = Layout([second.sizes[axis] for axis in axes], [dim for dim in others if dim not in queries], queries, key)
    bias, keep, flat_rows, flat_keys = bias_and_mask(weights.terms, key, k.shape[:-1])
    if flat_rows is not None:
        q = torch.where(flat_rows[..., None], 0, q)
    if flat_keys is not None:
        k = torch.where(flat_keys[..., None], 0, k)
    arguments = {"scale": weights.scale, "dropout_p": weights.dropout_p, **options}
    if bias is not None:
        arguments["bias"] = layout.scores(bias)
    if keep is not None:
        keep = layout.scores(keep)
        is_per_key = keep.shape[-3] == keep.shape[-2] == 1 and keep.shape[-1] == layout.shape[key]
        arguments.update({"key_mask": keep[..., 0, 0, :]} if is_per_key else {"mask": keep})
    q, k, v = layout.tokens(q, True), layout.tokens(k, False), layout.tokens(v, False)
    return Fused(q, k, v, arguments, layout, second, axes)
