"""Checks of the values in padding masks, offsets and indices. They read the tensor, so on a GPU they wait for it."""

from typing import Any

import torch
from torch import Tensor

from fa_modules.core.checks import check_tensor
from fa_modules.core.problem import Inputs
from fa_modules.core.torch_internals import is_free_to_read, is_readable


def checked_inputs(inputs: Inputs) -> Inputs:
    """Raise on wrong values. Go on with the result: a compiler would drop a check whose result nothing uses."""
    if inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None:
        return inputs._replace(
            cu_seqlens_q=_checked("cu_seqlens_q", inputs.cu_seqlens_q, inputs.q.shape[0]),
            cu_seqlens_k=_checked("cu_seqlens_k", inputs.cu_seqlens_k, inputs.k.shape[0]),
        )
    if inputs.key_mask is not None:
        inputs = inputs._replace(key_mask=checked_mask("key_mask", inputs.key_mask))
    if inputs.query_mask is not None:
        inputs = inputs._replace(query_mask=checked_mask("query_mask", inputs.query_mask))
    return inputs


def checked_mask(name: str, mask: Tensor) -> Tensor:
    return _checked(name, mask, None) if mask.dtype.is_signed else mask


def checked_indices(indices: Tensor, rows: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Indices that all lie among `rows`, and the `x` to move by them. Where raising needs a wait, `x` turns NaN."""
    check_tensor("indices", indices)
    if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be a vector of int32 or int64, got {indices.dtype} {list(indices.shape)}")
    if indices.device != x.device:
        raise ValueError(f"indices must be on the tokens' device, {x.device}, got {indices.device}")
    wrong = (indices < 0) | (indices >= rows)
    if rows and x.is_floating_point() and not is_free_to_read(indices):
        return indices.clamp(0, rows - 1).long(), x.masked_fill(wrong.any(), torch.nan)
    if not x.is_meta and wrong.any():
        raise ValueError(f"indices must lie among the {rows} rows, got {indices[wrong][0].item()}")
    return indices.long(), x


def _checked(name: str, x: Tensor, tokens: int | None) -> Tensor:
    if not is_readable(x):
        return _checked_copy(x.detach(), name, tokens)
    _check(x, name, tokens)
    return x


def _check(x: Tensor, name: str, tokens: int | None) -> None:
    """Check a padding mask, or offsets into `tokens` tokens."""
    if x.numel() == 0:
        return
    lowest = x.min().item()
    if tokens is None:
        if not lowest >= 0:
            raise ValueError(
                f"{name} must hold 1 (keep) and 0 (hide), got the value {lowest}; an additive mask goes in bias="
            )
        return
    highest = x.max().item()
    if lowest < 0 or highest > tokens:
        raise ValueError(f"{name} must lie between 0 and the {tokens} tokens, got {lowest if lowest < 0 else highest}")
    falls = x.diff() < 0
    if falls.any():
        before, after = x[..., :-1][falls][0].item(), x[..., 1:][falls][0].item()
        raise ValueError(f"{name} must never decrease, got {after} after {before}")


@torch.library.custom_op("fa_modules::checked_copy", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _checked_copy(x: Tensor, name: str, tokens: int | None) -> Tensor:
    _check(x, name, tokens)
    return x.clone()


@_checked_copy.register_fake
def _(x: Tensor, name: str, tokens: int | None) -> Tensor:
    return torch.empty_like(x)


@_checked_copy.register_vmap
def _(info: Any, in_dims: tuple[int, ...], x: Tensor, name: str, tokens: int | None) -> tuple[Tensor, int]:
    return _checked_copy(x.movedim(in_dims[0], 0), name, tokens), 0
