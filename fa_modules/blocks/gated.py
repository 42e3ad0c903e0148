"""AlphaFold 2's gated attention, the core of the MSA and triangle blocks.

The functions read their layers by name, so they run on OpenFold's own modules as well.
"""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fa_modules.blocks.base import autocast_once, cleared
from fa_modules.core.torch_internals import is_free_to_read
from fa_modules.functional import attention

LARGEST_NORM = 1e15  # a layer norm can still square this in fp32


class GatedProjections(nn.Module):
    """The layers of one gated attention. A fresh one gives zeros, so a fresh residual block is the identity."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int, *, one_kv_head: bool = False) -> None:
        super().__init__()
        self.c_hidden = c_hidden
        width = c_hidden * no_heads
        kv_width = c_hidden if one_kv_head else width
        self.linear_q = nn.Linear(c_in, width, bias=False)
        self.linear_k = nn.Linear(c_in, kv_width, bias=False)
        self.linear_v = nn.Linear(c_in, kv_width, bias=False)
        # Optimiser states are matched by position, so the last two keep OpenFold's order, which varies.
        if one_kv_head:
            self.linear_g, self.linear_o = nn.Linear(c_in, width), nn.Linear(width, c_in)
        else:
            self.linear_o, self.linear_g = nn.Linear(width, c_in), nn.Linear(c_in, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in (self.linear_q, self.linear_k, self.linear_v):
            nn.init.xavier_uniform_(layer.weight)
        for parameter in (self.linear_g.weight, self.linear_o.weight, self.linear_o.bias):
            nn.init.zeros_(parameter)
        nn.init.ones_(self.linear_g.bias)


def bias_projection(c_z: int, no_heads: int) -> nn.Linear:
    layer = nn.Linear(c_z, no_heads, bias=False)
    nn.init.normal_(layer.weight, std=c_z**-0.5)
    return layer


def normalized(norm: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    return autocast_once(norm(without_poison(x, mask)))


def without_poison(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` with zeros at the masked positions that hold NaN, inf or values that would overflow.

    Those would reach the parameters' gradients as 0 × NaN. Other masked positions stay as they are, because in
    OpenFold they still act as queries and as the triangle bias.
    """
    if mask is None:
        return x
    harmless = torch.linalg.vector_norm(x.detach(), dim=-1).float() < LARGEST_NORM
    keep = mask.bool() | harmless
    is_all_kept = keep.shape == harmless.shape and is_free_to_read(keep) and keep.all()
    return x.clone() if is_all_kept else cleared(x, keep)  # a copy either way, so a caller may write `x += block(x)`


def shared_bias(pair_bias: Tensor) -> Tensor:
    """`[*batch, query, key, heads]` as one bias for all rows. Every row reads it, so a compact copy pays."""
    return rearrange(pair_bias, "... query key heads -> ... 1 heads query key").contiguous()


def attend(
    layers: GatedProjections,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: dict[str, Any],
    *,
    down_columns: bool = False,
) -> Tensor:
    """Attention within each row, or each column, of `x`: `[*batch, rows, columns, channels]`."""
    projections = (layers.linear_q, layers.linear_k, layers.linear_v)
    q, k, v = (project(x).unflatten(-1, (-1, layers.c_hidden)) for project in projections)
    if down_columns:  # views: the kernels follow the strides
        q, k, v = (tensor.transpose(-3, -4) for tensor in (q, k, v))
        mask = None if mask is None else mask.mT
    out = attention(q, k, v, key_mask=mask, bias=bias, **options).flatten(-2)
    return _gated_output(layers, x, out.transpose(-2, -3) if down_columns else out)


def attend_globally(
    layers: GatedProjections, x: Tensor, mask: Tensor | None, options: dict[str, Any], weights: Tensor | None = None
) -> Tensor:
    """Attention down each column of `x` from one query: the mean of its unmasked entries, or one with `weights`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if weights is None:
        total = cleared(x, mask).sum(-3, dtype=wide)
        count = max(x.shape[-3], 1) if mask is None else mask.bool().sum(-2).clamp(min=1).unsqueeze(-1)
    else:
        total = (cleared(x, weights) * weights.to(x.dtype).unsqueeze(-1)).sum(-3, dtype=wide)
        count = weights.sum(-2, dtype=wide).clamp(min=1e-10).unsqueeze(-1)
    # All heads share one k and v, so they can go in as the queries of a single head, and fill one tile.
    q = layers.linear_q((total / count).to(x.dtype)).unflatten(-1, (-1, 1, layers.c_hidden))
    k, v = (project(x).transpose(-2, -3).unsqueeze(-2) for project in (layers.linear_k, layers.linear_v))
    out = attention(q, k, v, key_mask=None if mask is None else mask.mT, **options)
    return _gated_output(layers, x, out.flatten(-3).unsqueeze(-3))


def _gated_output(layers: GatedProjections, x: Tensor, out: Tensor) -> Tensor:
    # A product takes its first factor's memory layout, so a transposed `out` needs no copy of its own.
    return layers.linear_o(layers.linear_g(x).sigmoid() * out)
