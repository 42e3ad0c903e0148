"""What the kernels are asked to compute. Importing this file needs no Triton."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Arithmetic = Literal["native", "fp16", "bf16", "fp32", "auto"]
UNBOUNDED = -1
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


INPUT_COUNT = len(Inputs._fields)


class Options(NamedTuple):
    """The settings of one call."""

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


def features(inputs: Inputs, options: Options) -> tuple[str, ...]:
    """The names of the optional tensors that a call has, and of its options that are not at their defaults.

    Each backend and kernel family lists the names that it implements, and never gets a call that uses another.
    """
    tensors = [name for name, x in zip(inputs._fields[3:], inputs[3:], strict=True) if x is not None]
    settings = [name for name, default in type(options)._field_defaults.items() if getattr(options, name) != default]
    return (*tensors, *settings)
