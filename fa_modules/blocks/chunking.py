"""OpenFold's `chunk_size`, which bounds memory in inference by working through a few rows or columns at a time.

OpenFold holds the scores of `chunk_size` lines. We hold no scores, so the same memory serves many more lines, and
taking that many keeps the GPU busy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.core.torch_internals import is_compiling, needs_gradient

ROWS, COLUMNS = -3, -2
LEAST_ELEMENTS = 2**25  # of working memory; smaller steps would save little, and wait for the host

# The most copies of a token's channels, and of one projection's features, that exist at once. fp32 needs the most.
_CHANNEL_COPIES, _FEATURE_COPIES = 4, 12


def in_inference(chunk_size: Any, block: nn.Module, *inputs: Tensor | None) -> int | None:
    """`chunk_size`, or None where chunks would save nothing: a backward keeps them all, and a compiler unrolls them."""
    if not chunk_size or is_compiling():
        return None
    return None if torch.is_grad_enabled() and needs_gradient(*inputs, *block.parameters()) else int(chunk_size)


def lines_at_once(x: Tensor, axis: int, chunk_size: int, features: int, heads: int) -> int:
    """How many lines along `axis` take no more working memory than `chunk_size` of them take with their scores."""
    length = x.shape[ROWS + COLUMNS - axis]
    per_token = _CHANNEL_COPIES * x.shape[-1] + _FEATURE_COPIES * features
    allowed = max(chunk_size * length * max(heads * length, per_token), LEAST_ELEMENTS)
    return max(1, allowed // max(1, x.shape[:-3].numel() * length * per_token))


def in_chunks(
    function: Callable[..., Tensor],
    x: Tensor,
    masks: Sequence[Tensor | None],
    axis: int,
    lines: int,
    out_axis: int | None = None,
) -> Tensor:
    """`function(x, *masks)`, from so many `lines` along `axis` at a time. In the result they run along `out_axis`."""
    total, out_axis = x.shape[axis], out_axis or axis
    if lines >= total:
        return function(x, *masks)
    for start in range(0, total, lines):
        count = min(lines, total - start)
        their_masks = [mask if mask is None else mask.narrow(axis + 1, start, count) for mask in masks]
        part = function(x.narrow(axis, start, count), *their_masks)
        if start == 0:
            shape = list(part.shape)
            shape[out_axis] = total
            out = part.new_empty(shape)
        out.narrow(out_axis, start, count).copy_(part)
        del part
    return out
