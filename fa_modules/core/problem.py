"""The records that describe a call. An option is declared here, and nowhere else.

A `Request` holds the settings as the caller wrote them. `resolve` turns it into the `Options` that every backend and
kernel reads. The operators' schema, the cache keys and `features` follow from the fields, so a new one goes at the end
of its record, with a default that means "off".
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fa_modules.core.checks import (
    check_choice,
    check_count,
    check_flags,
    check_number,
    check_positive,
    check_settings,
    check_share,
)
from fa_modules.core.torch_internals import autocast_dtype

Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]
Arithmetic = Literal["native", "fp16", "bf16", "fp32", "auto"]
UNBOUNDED = -1
MAX_LENGTH = 2**28 - 1
# A head's dropout mask follows from seed + sample * this + head, so a shard can give the mask of the whole.
SEED_STEP_PER_SAMPLE = 2**32


class Inputs(NamedTuple):
    """The tensors of one call, already checked, with any strides.

    `*batch` stands for zero, one or two dimensions, as many in every tensor. Sizes that masks, bias and slopes
    share with q and k may be 1. A packed call has no batch dimensions and no key or query mask.
    """

    q: Tensor  # [*batch, q_len, heads, qk_dim]
    k: Tensor  # [*batch, k_len, kv_heads, qk_dim]
    v: Tensor  # [*batch, k_len, kv_heads, v_dim]
    bias: Tensor | None = None  # [*batch, heads, q_len, k_len]; fp32, fp16 or bf16
    mask: Tensor | None = None  # like bias; bool
    key_mask: Tensor | None = None  # [*batch, k_len]; any real dtype; a negative or NaN entry makes its sample NaN
    query_mask: Tensor | None = None  # [*batch, q_len]; likewise
    alibi_slopes: Tensor | None = None  # [*batch, heads], or [segments, heads] when packed; fp32
    cu_seqlens_q: Tensor | None = None  # [segments + 1]; int32 or int64; wrong values make the whole call NaN
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None  # [1]; int64; given whenever dropout_p > 0
    sparse_mask: Tensor | None = None  # [*batch, heads, 1, words]; int32; see `sparse_layout`; never when packed


INPUT_COUNT = len(Inputs._fields)


class Request(NamedTuple):
    """The arguments of `attention` that are not tensors, before any check."""

    causal: Causal = False
    scale: float | None = None
    dropout_p: float = 0.0
    precision: str = "auto"
    backend: str = "auto"
    deterministic: bool | None = None
    validate: bool = False
    window: Window | None = None
    softcap: float | None = None
    return_lse: bool = False
    bottom_right: bool = False  # aligns the window and ALiBi as FlashAttention does, without a causal mask


class Options(NamedTuple):
    """What to compute, with nothing left to PyTorch's modes or to defaults."""

    scale: float  # positive
    arithmetic: Arithmetic  # "native" takes q, k and v as they are, all fp16 or all bf16
    out_dtype: torch.dtype
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED  # 0 is a causal mask
    bottom_right: bool = False  # the corner that the window and ALiBi's distances follow
    softcap: float = 0.0  # 0 is off
    dropout_p: float = 0.0  # below 1
    return_lse: bool = False
    deterministic: bool = False
    portable: bool = False  # never use the Hopper kernels


OPTION_DEFAULTS = tuple(Options._field_defaults.items())  # PyTorch 2.11's compiler can't trace that dict


def check_request(request: Request) -> None:
    check_settings(request.precision, request.backend, request.deterministic)
    check_choice("causal", request.causal, (False, True, "top_left", "bottom_right"))
    check_flags(validate=request.validate, return_lse=request.return_lse)
    check_share("dropout_p", request.dropout_p)
    if request.scale is not None:
        check_number("scale", request.scale)
    if request.softcap is not None:
        check_positive("softcap", request.softcap, ", or None for no cap")
    if request.window is not None:
        if not isinstance(request.window, Sequence) or len(request.window) != 2:
            raise TypeError(f"window must be a pair (left, right), got {request.window!r}")
        check_count("window's left side", request.window[0])
        check_count("window's right side", request.window[1])


def resolve(request: Request, inputs: Inputs) -> Options:
    """Of a checked call. A field of both records that is not named here is copied as it is."""
    q, k, v = inputs[:3]
    promoted = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    autocast = None if promoted == torch.float64 else autocast_dtype(q.device)  # autocast leaves float64 alone
    shared_dtype = q.dtype if q.dtype == k.dtype == v.dtype else None
    left, right = request.window or (None, None)
    deterministic = request.deterministic
    copied = {name: value for name, value in zip(request._fields, request, strict=True) if name in Options._fields}
    resolved: dict[str, Any] = {
        "scale": max(operator.index(q.shape[-1]), 1) ** -0.5 if request.scale is None else float(request.scale),
        "arithmetic": _arithmetic(request.precision, shared_dtype, autocast),
        "out_dtype": promoted if autocast is None else autocast,
        "window_left": _bound(left),
        "window_right": 0 if request.causal else _bound(right),
        "bottom_right": request.bottom_right or request.causal == "bottom_right",
        "softcap": 0.0 if request.softcap is None else float(request.softcap),
        "dropout_p": float(request.dropout_p),
        "return_lse": bool(request.return_lse),
        "deterministic": torch.are_deterministic_algorithms_enabled() if deterministic is None else bool(deterministic),
        "portable": request.backend == "portable",
    }
    return Options(**{**copied, **resolved})


def _bound(side: int | None) -> int:
    return UNBOUNDED if side is None or side >= MAX_LENGTH else int(side)


def _arithmetic(precision: Any, shared_dtype: torch.dtype | None, autocast: torch.dtype | None) -> Arithmetic:
    if precision != "auto":
        return "native" if precision == "bf16" and shared_dtype == torch.bfloat16 else precision
    target = shared_dtype if autocast is None else autocast
    if target not in (torch.float16, torch.bfloat16):
        return "auto"
    if shared_dtype == target:
        return "native"
    return "fp16" if target == torch.float16 else "bf16"


def features(inputs: Inputs, options: Options) -> tuple[str, ...]:
    """The names of the optional tensors that a call has, and of its options that are not at their defaults.

    Each backend and kernel family lists the names that it implements, and never gets a call that uses another.
    """
    tensors = [name for name, x in zip(inputs._fields[3:], inputs[3:], strict=True) if x is not None]
    settings = [name for name, default in OPTION_DEFAULTS if getattr(options, name) != default]
    return (*tensors, *settings)


def implements(accepted: frozenset[str], inputs: Inputs, options: Options) -> bool:
    return all([name in accepted for name in features(inputs, options)])  # noqa: C419, for the compiler
