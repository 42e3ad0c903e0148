"""Checks of a call's shapes and dtypes. None of them reads a tensor's values: `value_checks.py` does that."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fa_modules.core.checks import FLOATS, check_tensor
from fa_modules.core.limits import check_limits
from fa_modules.core.problem import Inputs, Request, check_request


def check_call(inputs: Inputs, request: Request, shared_offsets: bool) -> None:
    """Raise on anything wrong with a call that shows without reading its tensors."""
    check_request(request)
    if type(inputs.mask).__name__ == "BlockMask":  # importing that class imports the compiler
        raise TypeError(
            "mask must be a tensor or a SparseMask, got BlockMask: convert it with SparseMask.from_block_mask"
        )
    for name, x in zip(Inputs._fields, inputs, strict=True):
        if x is not None or name in ("q", "k", "v"):
            check_tensor(name, x)
        if x is not None and x.device != inputs.q.device:
            argument, advice = ("mask", "; move it with mask.to(q.device)") if name == "sparse_mask" else (name, "")
            raise ValueError(f"{argument} must be on q's device, {inputs.q.device}, got {x.device}{advice}")
    packed = inputs.cu_seqlens_q is not None
    _check_qkv(inputs.q, inputs.k, inputs.v, packed)
    if packed:
        _check_offsets(inputs)
    _check_masks(inputs)
    _check_slopes(inputs)
    if request.causal and not isinstance(request.causal, str):
        _check_corner_is_clear(inputs, shared_offsets)
    check_limits(inputs)


def _check_float(name: str, x: Tensor, advice: str = "") -> None:
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}{advice}")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    layout = "[tokens, heads, head_dim]" if packed else "[*batch, length, heads, head_dim]"
    for name, x in (("q", q), ("k", k), ("v", v)):
        _check_float(name, x)
        if x.ndim < 3 or (packed and x.ndim > 3):
            raise ValueError(f"{name} must have the shape {layout}, got {list(x.shape)}")
        if x.shape[:-3] != q.shape[:-3]:
            raise ValueError(
                f"{name} must have q's batch dimensions {list(q.shape[:-3])} in {layout}, got the shape {list(x.shape)}"
            )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k must have q's head_dim, {q.shape[-1]}, got {k.shape[-1]} in the shape {list(k.shape)}")
    if v.shape[-3:-1] != k.shape[-3:-1]:
        raise ValueError(
            f"v must have k's length and heads, {list(k.shape[-3:-1])}, got {list(v.shape[-3:-1])} "
            f"in the shape {list(v.shape)}"
        )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"k and v must have a number of heads that divides q's {heads} in {layout}, got {kv_heads}")


def _check_offsets(inputs: Inputs) -> None:
    shapes = []
    for name, offsets in (("cu_seqlens_q", inputs.cu_seqlens_q), ("cu_seqlens_k", inputs.cu_seqlens_k)):
        if offsets is None or offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(offsets, 'dtype', None)}")
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise ValueError(f"{name} must have the shape [segments + 1], got {list(offsets.shape)}")
        shapes.append(list(offsets.shape))
    if shapes[0] != shapes[1]:
        raise ValueError(f"cu_seqlens_k must have the shape of cu_seqlens_q, {shapes[0]}, got {shapes[1]}")


def _fits(shape: Sequence[int], may_be_one: Sequence[int], exact: Sequence[int]) -> bool:
    expected = [*may_be_one, *exact]
    fits = len(shape) == len(expected)
    for dim, (size, full) in enumerate(zip(shape, expected, strict=False)):
        fits = fits and (size == full or (size == 1 and dim < len(may_be_one)))
    return fits


def _check_shape(name: str, x: Tensor, layout: str, may_be_one: Sequence[int], exact: Sequence[int] = ()) -> None:
    if not _fits(x.shape, may_be_one, exact):
        expected = [*may_be_one, *exact]
        freedom = "a batch size may be 1" if exact else "any size may be 1"
        raise ValueError(f"{name} must have the shape {layout} = {expected} ({freedom}), got {list(x.shape)}")


def _check_masks(inputs: Inputs) -> None:
    *batch, q_len, heads, _ = inputs.q.shape
    k_len = inputs.k.shape[-3]
    for name, x, side, length in (
        ("key_mask", inputs.key_mask, "k_len", k_len),
        ("query_mask", inputs.query_mask, "q_len", q_len),
    ):
        if x is not None:
            if x.dtype.is_complex:
                raise TypeError(f"{name} must be bool, or 0/1 in a real dtype, got {x.dtype}")
            _check_shape(name, x, f"[*batch, {side}]", batch, [length])
    if inputs.mask is not None and inputs.mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, got {inputs.mask.dtype}; an additive mask goes in bias=")
    if inputs.bias is not None:
        _check_float("bias", inputs.bias, "; a bool mask goes in mask=")
    for name, x in (("mask", inputs.mask), ("bias", inputs.bias)):
        if x is not None:
            _check_shape(name, x, "[*batch, heads, q_len, k_len]", [*batch, heads, q_len, k_len])
    if inputs.sparse_mask is not None:
        check_sparse_shape([*inputs.sparse_mask.shape[:-2], q_len, k_len], inputs)


def check_sparse_shape(shape: Sequence[int], inputs: Inputs) -> None:
    """Of the dense mask that a `SparseMask` stands for."""
    *batch, q_len, heads, _ = inputs.q.shape
    lengths = [q_len, inputs.k.shape[-3]]
    if not _fits(shape, [*batch, heads], lengths):
        raise ValueError(
            f"mask must have the shape [*batch, heads, q_len, k_len] = {[*batch, heads, *lengths]} "
            f"(a batch size or heads may be 1), got a SparseMask of {list(shape)}"
        )


def _check_slopes(inputs: Inputs) -> None:
    slopes = inputs.alibi_slopes
    if slopes is None:
        return
    _check_float("alibi_slopes", slopes)
    if slopes.requires_grad:
        raise ValueError(
            "alibi_slopes must be constant, got a tensor that requires a gradient: "
            "detach it, or pass learned slopes as part of bias="
        )
    heads = inputs.q.shape[-2]
    if slopes.ndim == 1:
        _check_shape("alibi_slopes", slopes, "[heads]", [heads])
    elif inputs.cu_seqlens_q is not None:
        _check_shape("alibi_slopes", slopes, "[heads] or [segments, heads]", [inputs.cu_seqlens_q.shape[0] - 1, heads])
    else:
        _check_shape("alibi_slopes", slopes, "[heads] or [*batch, heads]", [*inputs.q.shape[:-3], heads])


def _check_corner_is_clear(inputs: Inputs, shared_offsets: bool) -> None:
    advice = 'name the corner, with causal="top_left" or causal="bottom_right"'
    q_len, k_len = inputs.q.shape[-3], inputs.k.shape[-3]
    if inputs.cu_seqlens_q is not None:
        if not shared_offsets:
            raise ValueError(f"causal=True needs one tensor as both cu_seqlens_q and cu_seqlens_k, got two: {advice}")
    elif q_len != k_len:
        raise ValueError(f"causal=True needs equal lengths, got q_len {q_len} and k_len {k_len}: {advice}")
