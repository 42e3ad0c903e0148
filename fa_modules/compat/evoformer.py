"""The pair-bias attention of cuEquivariance and of DeepSpeed, with their signatures, for any float dtype and size.

Each also takes `precision=` and `backend=`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules.core.checks import check_tensor
from fa_modules.core.torch_internals import is_free_to_read, needs_gradient
from fa_modules.functional import attention
from fa_modules.functional.sdpa import laid_out_like

HIDDEN_SCORE = -1e9  # what cuEquivariance gives a masked key
MASK_GAP = 9000.0  # an additive mask hides a key by lowering it this much or more; -10000 is -9984 in bf16


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """cuEquivariance's function, over `[batch, rows, heads, length, head_dim]`.

    Any argument may lack the batch dimension; the result always has it.

    Args:
        bias: `[batch, 1, heads, q_len, k_len]`.
        mask: `[batch, rows, 1, 1, k_len]`, where true keeps. A row with no key gives the mean of its values.
        return_aux: Return `(out, lse, None)`. The largest score, which is the third in cuEquivariance, is not kept.
        kv_lengths: `[batch, rows, 1, 1, 1]`, in place of a right-padded mask. A row with no key gives zeros.
    """
    if mask is not None and kv_lengths is not None:
        raise ValueError("only one of mask and kv_lengths may be given, got both")
    q, k, v, bias = (_with_batch(name, x) for name, x in (("q", q), ("k", k), ("v", v), ("bias", bias)))
    k_len, keep = k.shape[-2], None
    if mask is not None:
        keep = _per_key("mask", _with_batch("mask", mask), k_len).bool()
    if kv_lengths is not None:
        lengths = _per_key("kv_lengths", _with_batch("kv_lengths", kv_lengths), 1)
        keep = torch.arange(k_len, device=lengths.device) < lengths

    options: Any = {"scale": scale, "return_lse": return_aux, "precision": precision, "backend": backend}
    result = attention(q.transpose(2, 3), k.transpose(2, 3), v.transpose(2, 3), key_mask=keep, bias=bias, **options)
    out, lse = result if return_aux else (result, None)
    if keep is not None and k_len:
        is_empty = ~keep.any(-1)[..., None, None]
        if mask is not None:
            out = out + torch.where(is_empty, v.mean(-2), 0).unsqueeze(2).to(out.dtype)
        if lse is not None:
            lse = lse.masked_fill(is_empty, 0.0 if mask is None else HIDDEN_SCORE)
    out = laid_out_like(q, out)
    return (out, lse, None) if return_aux else out


def DS4Sci_EvoformerAttention(
    Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None], *, precision: str = "auto", backend: str = "auto"
) -> Tensor:
    """DeepSpeed's function, over `[batch, rows, length, heads, head_dim]`.

    Args:
        biases: Up to two, of which either may be None: the additive mask, `[batch, rows, 1, 1, k_len]`, and the pair
            bias, `[batch, 1, heads, q_len, k_len]`.
    """
    if not isinstance(biases, Sequence) or len(biases) > 2:
        came = f"{len(biases)} entries" if isinstance(biases, Sequence) else type(biases).__name__
        raise TypeError(f"biases must be a list of at most two, the additive mask and the pair bias, got {came}")
    check_tensor("K", K)
    additive_mask, pair_bias = [*biases, None, None][:2]
    key_mask = None if additive_mask is None else _as_key_mask(_per_key("biases[0]", additive_mask, K.shape[-3]))
    return attention(Q, K, V, key_mask=key_mask, bias=pair_bias, precision=precision, backend=backend)


def _with_batch(name: str, x: Tensor) -> Tensor:
    check_tensor(name, x)
    if x.ndim not in (4, 5):
        raise ValueError(f"{name} must have five dimensions, or four without the batch, got the shape {list(x.shape)}")
    return x if x.ndim == 5 else x[None]


def _per_key(name: str, x: Tensor, size: int) -> Tensor:
    check_tensor(name, x)
    if tuple(x.shape[-3:]) != (1, 1, size):
        raise ValueError(f"{name} must have the shape [batch, rows, 1, 1, {size}], got {list(x.shape)}")
    return x[..., 0, 0, :]


def _as_key_mask(additive: Tensor) -> Tensor:
    """1 for the highest keys of each row, and 0 for those far below. Any other gets −1, which makes its row NaN.

    Such a soft bias could only be honoured by adding it to the pair bias, which would repeat that for every row.
    """
    advice = "add a soft or learned bias to biases[1] instead"
    if not additive.is_floating_point():
        raise TypeError(f"biases[0] must be an additive mask in a floating-point dtype, got {additive.dtype}")
    if needs_gradient(additive):
        raise ValueError(f"biases[0] must be a constant mask, got a tensor that requires a gradient: {advice}")
    if additive.numel() == 0:
        return additive
    highest = additive.amax(-1, keepdim=True)
    is_kept = additive == highest
    is_soft = ~(is_kept | (highest - additive >= MASK_GAP))
    if is_free_to_read(is_soft) and is_soft.any():
        value = additive[is_soft][0].item()
        raise ValueError(f"biases[0] must hold 0 (keep) and -10000 or less (hide), got the value {value}: {advice}")
    return is_kept.to(torch.int8).masked_fill(is_soft, -1)
