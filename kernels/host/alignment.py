"""Copies of the tensors that kernels can't read as they are. Which those are depends on layouts alone."""

from typing import Any

import torch
from torch import Tensor

from fa_modules.core.problem import Inputs

from ..arguments import ALIGNMENT, ceil_div


def _is_readable(tensor: Tensor, tokens: bool) -> bool:
    """Whether every row can be read 16 bytes at a time.

    Tokens must also be distinct rows, as TMA needs, and near enough for a tile of them to span under 2**31 elements.
    """
    step = ALIGNMENT // tensor.itemsize
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return (
        tensor.stride(-1) == 1
        and tensor.shape[-1] % step == 0
        and tensor.data_ptr() % ALIGNMENT == 0
        and all(stride % step == 0 for stride in strides)
        and (not tokens or tensor.shape[-3] == 1 or 0 < tensor.stride(-3) < 2**23)
    )


def readable(tensor: Any, tokens: bool = True) -> Any:
    """`[*batch, length, heads, dim]` if `tokens`, else a bias or mask, or None.

    A copy has its rows padded with zeros to a multiple of 16 bytes. Expanded dimensions stay so, except the tokens'.
    """
    if tensor is None or _is_readable(tensor, tokens):
        return tensor
    width, step = tensor.shape[-1], ALIGNMENT // tensor.itemsize
    kept = [slice(1 if stride == 0 else None) for stride in tensor.stride()[:-1]]
    if tokens:
        kept[-2] = slice(None)
    compact = tensor[tuple(kept)]
    allocate = torch.zeros if width % step else torch.empty
    copy = allocate((*compact.shape[:-1], ceil_div(width, step) * step), dtype=tensor.dtype, device=tensor.device)
    return copy[..., :width].copy_(compact).expand(tensor.shape)


def as_written(result: Tensor) -> Tensor:
    """Saved-tensor hooks may hand the forward's results back in another layout."""
    if result.is_contiguous() and result.data_ptr() % ALIGNMENT == 0:
        return result
    return result.clone(memory_format=torch.contiguous_format)


def _slopes_by_sample(inputs: Inputs) -> Tensor | None:
    slopes, (*batch, _, heads, _) = inputs.alibi_slopes, inputs.q.shape
    if slopes is None:
        return None
    if inputs.cu_seqlens_q is None:
        return slopes.expand(*batch, heads).clone(memory_format=torch.contiguous_format)
    return torch.nn.functional.pad(slopes.expand(len(inputs.cu_seqlens_q) - 1, heads), (0, 0, 1, 1)).contiguous()


def readable_inputs(inputs: Inputs, reads_tokens: bool) -> Inputs:
    """Padding masks and offsets are read in any layout, and the seed is one number."""
    if reads_tokens:
        inputs = inputs._replace(q=readable(inputs.q), k=readable(inputs.k), v=readable(inputs.v))
    bias, mask, sparse_mask = (readable(x, tokens=False) for x in (inputs.bias, inputs.mask, inputs.sparse_mask))
    return inputs._replace(bias=bias, mask=mask, sparse_mask=sparse_mask, alibi_slopes=_slopes_by_sample(inputs))
