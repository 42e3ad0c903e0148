"""The training functions of the `flash_attn` package, with its signatures and causal corner, for any float dtype.

Each also takes `precision=` and `backend=`. With `return_attn_probs=True` the result is `(out, lse, None)`.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from fa_modules.core.checks import check_flags, check_packing, check_tensor
from fa_modules.core.problem import Causal, Inputs, Request
from fa_modules.functional.interface import run

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """Attention over `[batch, length, heads, head_dim]`. Masks and ALiBi follow the bottom-right corner."""
    request = _request(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    return _run(Inputs(q, k, v, alibi_slopes=alibi_slopes), request, precision, backend)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with k and v stacked as `[batch, length, 2, heads, head_dim]`."""
    k, v = _unstack("kv", kv)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with q, k and v stacked as `[batch, length, 3, heads, head_dim]`."""
    q, k, v = _unstack("qkv", qkv)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """`flash_attn_func` over sequences packed end to end, as `[tokens, heads, head_dim]`."""
    if block_table is not None:
        raise NotImplementedError("block_table must be None, got a table: paged key-value caches are not supported")
    check_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    inputs = Inputs(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    request = _request(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    return _run(inputs._replace(alibi_slopes=alibi_slopes), request, precision, backend)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as `[tokens, 2, heads, head_dim]`."""
    k, v = _unstack("kv", kv)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as `[tokens, 3, heads, head_dim]`."""
    q, k, v = _unstack("qkv", qkv)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
    *,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """Version 1's packed function. As in that version, the causal mask follows the top-left corner."""
    check_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    inputs = Inputs(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    request = _request(dropout_p, softmax_scale, causal, (-1, -1), 0.0, deterministic, return_attn_probs)
    corner: Causal = "top_left" if causal else False
    return _run(inputs, request._replace(causal=corner, bottom_right=False), precision, backend)


def flash_attn_unpadded_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_unpadded_func` with k and v stacked as `[tokens, 2, heads, head_dim]`."""
    k, v = _unstack("kv", kv)
    return flash_attn_unpadded_func(q, k, v, *args, **kwargs)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_unpadded_func` with q, k and v stacked as `[tokens, 3, heads, head_dim]`."""
    q, k, v = _unstack("qkv", qkv)
    return flash_attn_unpadded_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def _unstack(name: str, x: Tensor) -> tuple[Tensor, ...]:
    check_tensor(name, x)
    if x.ndim < 4 or x.shape[-3] != len(name):
        raise ValueError(f"{name} must have the shape [..., {len(name)}, heads, head_dim], got {list(x.shape)}")
    return x.unbind(-3)


def _request(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool,
    return_lse: bool,
) -> Request:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), with -1 for no bound, got {window_size!r}")
    if isinstance(causal, str):  # a corner would be taken for True
        check_flags(causal=causal)
    left, right = (None if _is_negative(side) else side for side in window_size)
    return Request(
        causal="bottom_right" if causal else False,
        scale=scale,
        dropout_p=dropout_p,
        deterministic=deterministic or None,
        window=(left, right),
        softcap=None if _is_negative(softcap) else softcap or None,
        return_lse=return_lse,
        bottom_right=True,
    )


def _is_negative(value: Any) -> bool:
    """What is no number is left for the checks to name."""
    return isinstance(value, (int, float, Real)) and value < 0


def _run(inputs: Inputs, request: Request, precision: str, backend: str) -> Any:
    out, lse = run(inputs, request._replace(precision=precision, backend=backend))
    return out if lse is None else (out, lse, None)
