"""`torch.nn.functional.scaled_dot_product_attention`, on our backends."""

import math

import torch
from torch import Tensor

from fa_modules.core.checks import FLOATS, check_tensor
from fa_modules.core.problem import Causal, Inputs, Request
from fa_modules.core.torch_internals import autocast_dtype, is_transformed, needs_gradient
from fa_modules.functional.interface import run
from fa_modules.sparse_mask import SparseMask, with_sparse_mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | SparseMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "auto",
    backend: str = "auto",
    deterministic: bool | None = None,
) -> Tensor:
    """PyTorch's function, with its `[..., heads, length, head_dim]` layout, broadcasting and top-left causal corner.

    Unlike PyTorch's, it accepts a query, key and value of different dtypes, and a `SparseMask`.
    `precision`, `backend` and `deterministic` are those of `attention`.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim < 2:
            raise ValueError(f"{name} must have the shape [..., length, head_dim], got {list(x.shape)}")
        if enable_gqa and x.ndim < 3:
            raise ValueError(f"with enable_gqa=True, {name} must have a heads dimension, got {list(x.shape)}")
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be True or False, got {is_causal!r}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head_dim, {query.shape[-1]}, got the shape {list(key.shape)}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have key's length, {key.shape[-2]}, got the shape {list(value.shape)}")
    rank = max(query.ndim, key.ndim, value.ndim)
    if query.ndim < 3 or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        query, key, value = _broadcast(query, key, value, enable_gqa)

    causal: Causal = "top_left" if is_causal else False
    masks: dict[str, Tensor] = {}
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing that class imports the compiler
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias, got True")
        causal = "top_left" if attn_mask.variant.name == "UPPER_LEFT" else "bottom_right"  # type: ignore[union-attr]
    elif attn_mask is not None and not isinstance(attn_mask, SparseMask):
        masks = _as_our_masks(_full_rank_mask(attn_mask, query, key, rank), query.shape[-2], key.shape[-2])

    inputs = Inputs(query.transpose(-3, -2), key.transpose(-3, -2), value.transpose(-3, -2), **masks)
    if isinstance(attn_mask, SparseMask):
        words = attn_mask.words[(None,) * (query.ndim - attn_mask.words.ndim)]
        inputs = with_sparse_mask(inputs, SparseMask(words, attn_mask.q_len, attn_mask.k_len))
    out, _ = run(inputs, Request(causal, scale, dropout_p, precision, backend, deterministic))
    return out.squeeze(-2) if rank == 2 else laid_out_like(query, out)


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Our output with heads first. Callers `view` PyTorch's, which is contiguous if the query is."""
    out = out.transpose(-3, -2)
    return out.contiguous() if query.is_contiguous() else out


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give all three a heads dimension and the same batch dimensions, and key and value the same heads."""
    shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    rank = max(query.ndim, key.ndim, value.ndim, 3)
    query, key, value = (x[(None,) * (rank - x.ndim)] for x in (query, key, value))
    leading = []
    for dim in range(rank - 3 if enable_gqa else rank - 2):
        sizes = [x.shape[dim] for x in (query, key, value) if x.shape[dim] != 1]
        if any(size != sizes[0] for size in sizes):
            advice = "; grouped heads need enable_gqa=True" if dim == rank - 3 else ""
            raise ValueError(f"the dimensions before [length, head_dim] must broadcast, got {shapes}{advice}")
        leading.append(sizes[0] if sizes else 1)
    batch, heads = leading[: rank - 3], query.shape[-3] if enable_gqa else leading[-1]
    for x in (key, value):
        if x.shape[-3] != heads and (x.shape[-3] == 0 or heads % x.shape[-3] != 0):
            raise ValueError(f"the heads of key and value must divide those of query, got {shapes}")
    if key.shape[-3] != value.shape[-3]:
        key, value = (x.repeat_interleave(heads // x.shape[-3], dim=-3) for x in (key, value))
    return query.expand(*batch, heads, -1, -1), key.expand(*batch, -1, -1, -1), value.expand(*batch, -1, -1, -1)


def _as_our_masks(attn_mask: Tensor, q_len: int, k_len: int) -> dict[str, Tensor]:
    """Padding is known by its shape. As a padding mask, it is skipped and may hold NaN."""
    is_bool = attn_mask.dtype == torch.bool
    if not needs_gradient(attn_mask) and not is_transformed():
        for dim in (-3, -2):  # undo `expand`
            if attn_mask.shape[dim] > 1 and attn_mask.stride(dim) == 0:
                attn_mask = attn_mask.narrow(dim, 0, 1)
    heads, rows, columns = attn_mask.shape[-3:]
    if heads == 1 and rows == 1 and columns == k_len:
        per_key = attn_mask[..., 0, 0, :]
        # A finite bias hides nothing for certain, however low it is: a query may see no other key.
        return {"key_mask": per_key} if is_bool else {"key_mask": per_key != -math.inf, "bias": attn_mask}
    if is_bool and heads == 1 and rows == q_len and columns == 1:
        return {"query_mask": attn_mask[..., 0, :, 0]}
    return {"mask" if is_bool else "bias": attn_mask}


def _full_rank_mask(attn_mask: Tensor, query: Tensor, key: Tensor, rank: int) -> Tensor:
    check_tensor("attn_mask", attn_mask)
    cast_by_autocast = attn_mask.dtype in FLOATS[:3] and autocast_dtype(query.device) is not None
    if attn_mask.dtype not in (torch.bool, torch.float32, query.dtype) and not cast_by_autocast:
        raise TypeError(f"attn_mask must be bool, float32 or query's dtype, {query.dtype}, got {attn_mask.dtype}")
    if attn_mask.device != query.device:
        raise ValueError(f"attn_mask must be on query's device, {query.device}, got {attn_mask.device}")
    scores = [*query.shape[:-1], key.shape[-2]][-rank:]
    sizes = zip(attn_mask.shape[::-1], scores[::-1], strict=False)
    if attn_mask.ndim > rank or any(size != full and size != 1 for size, full in sizes):
        raise ValueError(f"attn_mask must broadcast to the scores' shape {scores}, got {list(attn_mask.shape)}")
    return attn_mask if attn_mask.ndim == query.ndim else attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
