"""Attention through PyTorch's public functions alone, which a tensor subclass can take over."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_modules import reference
from fa_modules.backends.fallback.fused import ACCEPTS, dtype_for
from fa_modules.core.problem import UNBOUNDED, Inputs, Options, implements
from fa_modules.core.torch_internals import without_autocast


def attention(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """`F.scaled_dot_product_attention` where that can express the call, else the reference."""
    if not implements(ACCEPTS, inputs, options):
        return reference.attention(inputs, options)
    dtype = dtype_for(inputs, options)
    query_keep, key_keep = reference.kept_tokens(inputs)
    q = reference.clear(inputs.q, query_keep)
    k, v = (reference.clear(x, key_keep) for x in (inputs.k, inputs.v))

    mask = reference.dense_mask(inputs)
    keep = reference.all_of([mask, None if key_keep is None else key_keep[..., None, None, :]])
    is_causal = keep is None and inputs.bias is None and _is_pytorchs_causal_mask(options)
    if not is_causal:
        keep = reference.all_of([keep, reference.band(inputs, options)])
    attn_mask = None if inputs.bias is None else inputs.bias.to(dtype)
    has_keys = None
    if keep is not None:
        has_keys = keep.any(-1, keepdim=True)
        keep = keep | ~has_keys  # some of PyTorch's kernels give NaN for an empty row
        attn_mask = keep if attn_mask is None else torch.where(keep, attn_mask, -math.inf)

    query, key, value = (x.to(dtype).transpose(-3, -2) for x in (q, k, v))
    grouped = key.shape[-3] != query.shape[-3]
    with without_autocast(q.device):
        out = F.scaled_dot_product_attention(
            query, key, value, attn_mask, options.dropout_p, is_causal, scale=options.scale, enable_gqa=grouped
        )
    if has_keys is not None:
        out = torch.where(has_keys, out, 0)
    out = reference.clear(out.transpose(-3, -2), query_keep)
    poison = reference.poison_of_wrong_values(inputs, out.dtype)
    if poison is not None:
        out = out * poison[..., None, None, None]
    return out.to(options.out_dtype).contiguous(), None


def _is_pytorchs_causal_mask(options: Options) -> bool:
    is_causal = (options.window_left, options.window_right) == (UNBOUNDED, 0)
    return is_causal and not options.bottom_right and options.scale > 0  # PyTorch scales that mask's -inf too
