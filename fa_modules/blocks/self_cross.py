"""Self- and cross-attention blocks, with their parts named as in diffusers."""

from typing import Any

from torch import Tensor, nn

from fa_modules.blocks.base import (
    AttentionBlock,
    autocast_once,
    check_beside,
    check_features,
    check_sizes,
    cleared,
    position_mask,
)
from fa_modules.blocks.fused.linears import project_together
from fa_modules.blocks.fused.qk import normalize_and_rotate
from fa_modules.blocks.rotary import rotate
from fa_modules.core.checks import check_flags, check_positive, check_share
from fa_modules.functional import attention
from fa_modules.padding import Padding
from fa_modules.sparse_mask import SparseMask

QK_NORMS = {None: None, "rms_norm": nn.RMSNorm, "layer_norm": nn.LayerNorm}


class _ProjectedAttention(AttentionBlock):
    """What the two blocks share: the projections, the qk norm and the call to `attention`."""

    def __init__(
        self,
        dim: int,
        context_dim: int,
        heads: int,
        *,
        head_dim: int | None = None,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        qk_norm: str | None = None,
        norm_eps: float = 1e-5,
        qkv_bias: bool = False,
        out_bias: bool = True,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(precision, backend, deterministic)
        check_sizes(dim=dim, context_dim=context_dim, heads=heads)
        if head_dim is None and dim % heads:
            raise ValueError(f"dim must be a multiple of heads unless head_dim is given, got {dim=} and {heads=}")
        head_dim = dim // heads if head_dim is None else head_dim
        kv_heads = heads if kv_heads is None else kv_heads
        check_sizes(head_dim=head_dim, kv_heads=kv_heads)
        if heads % kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {heads=} and {kv_heads=}")
        check_share("dropout", dropout)
        if qk_norm not in QK_NORMS:
            raise ValueError(f"qk_norm must be one of {', '.join(map(repr, QK_NORMS))}, got {qk_norm!r}")
        check_positive("norm_eps", norm_eps)
        check_flags(qkv_bias=qkv_bias, out_bias=out_bias)

        self.dim, self.context_dim = dim, context_dim
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.dropout = dropout
        self.to_q = nn.Linear(dim, heads * head_dim, bias=qkv_bias)
        self.to_k = nn.Linear(context_dim, kv_heads * head_dim, bias=qkv_bias)
        self.to_v = nn.Linear(context_dim, kv_heads * head_dim, bias=qkv_bias)
        self.to_out = nn.Sequential(nn.Linear(heads * head_dim, dim, bias=out_bias))
        norm = QK_NORMS[qk_norm]
        self.norm_q = None if norm is None else norm(head_dim, eps=norm_eps)
        self.norm_k = None if norm is None else norm(head_dim, eps=norm_eps)

    def _project(
        self, x: Tensor, context: Tensor, rotary_base: float = 0, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, with the qk norm and, unless its base is 0, the rotary embedding."""
        together = context is x and project_together(x, (self.to_q, self.to_k, self.to_v), self.attention_options)
        q, k, v = together or (self.to_q(x), self.to_k(context), self.to_v(context))
        q = q.unflatten(-1, (self.heads, self.head_dim))
        k, v = (y.unflatten(-1, (self.kv_heads, self.head_dim)) for y in (k, v))
        norms = [] if self.norm_q is None or self.norm_k is None else [self.norm_q, self.norm_k]
        if not (norms or rotary_base):
            return q, k, v
        fused = normalize_and_rotate(q, k, norms, rotary_base, positions, self.attention_options)
        if fused is not None:
            return fused[0], fused[1], v
        if norms:  # under autocast the projections give half values, and the norms keep fp32 weights
            q, k = (norm(y.to(norm.weight.dtype)) for norm, y in zip(norms, (q, k), strict=True))
        if rotary_base:
            q, k = rotate(q, k, positions, rotary_base)
        return q, k, v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, query_mask: Tensor | None, **options: Any) -> Tensor:
        dropout_p = self.dropout if self.training else 0.0
        out = attention(q, k, v, query_mask=query_mask, dropout_p=dropout_p, **options, **self.attention_options)
        return cleared(self.to_out(out.flatten(-2)), query_mask)

    def extra_repr(self) -> str:
        sizes = f"heads={self.heads}, kv_heads={self.kv_heads}, head_dim={self.head_dim}"
        return f"{sizes}, dropout={self.dropout}, {super().extra_repr()}"


class CrossAttention(_ProjectedAttention):
    """Multi-head attention from a sequence to a context. The input norm and the residual are the caller's.

    Args:
        dim: Channels of the input and the output.
        context_dim: Channels of the context.
        heads: Number of query heads.
        head_dim: Channels of a head; `dim // heads` by default.
        kv_heads: Number of key and value heads. Fewer than `heads` gives grouped-query attention.
        dropout: The share of attention weights to drop in training mode.
        qk_norm: `"rms_norm"` or `"layer_norm"` normalises each head of q and k.
        norm_eps: The epsilon of those norms.
        qkv_bias: Whether `to_q`, `to_k` and `to_v` have a bias.
        out_bias: Whether `to_out.0` has one.
        precision, backend, deterministic: As in `attention`.
    """

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        *,
        context_mask: Tensor | Padding | None = None,
        query_mask: Tensor | Padding | None = None,
        mask: Tensor | SparseMask | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Returns a tensor shaped like `x`. What the two padding masks hide affects nothing, even if it is NaN.

        Args:
            x: `[*batch, length, dim]`.
            context: `[*batch, context_length, context_dim]`; a batch size may be 1.
            context_mask: `[*batch, context_length]`, non-zero at tokens.
            query_mask: `[*batch, length]`, non-zero at tokens. The output is zero elsewhere.
            mask: Bool, `[*batch, heads, length, context_length]`; any size may be 1. Or a `SparseMask`.
            bias: Added to the scores; shaped like a dense `mask`.
        """
        check_features("x", x, ["length"], self.dim)
        check_features("context", context, ["context_length"], self.context_dim)
        batch = x.shape[:-2]
        check_beside("context", context, x, batch, context.shape[-2:])
        context_mask = position_mask("context_mask", context_mask, context.expand(*batch, -1, -1))
        query_mask = position_mask("query_mask", query_mask, x)

        q, k, v = self._project(cleared(x, query_mask), autocast_once(cleared(context, context_mask)))
        k, v = k.expand(*batch, -1, -1, -1), v.expand(*batch, -1, -1, -1)
        return self._attend(q, k, v, query_mask, key_mask=context_mask, mask=mask, bias=bias)


class SelfAttention(_ProjectedAttention):
    """Multi-head attention from a sequence to itself. The input norm and the residual are the caller's.

    Args:
        dim: Channels of the input and the output.
        heads: Number of query heads.
        causal: Whether a position sees only itself and those before it.
        rotary: Whether q and k get a rotary position embedding, after the qk norm.
        rotary_base: The base of its wavelengths.
        **options: Every keyword argument of `CrossAttention`, from `head_dim` to `deterministic`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        causal: bool = False,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        **options: Any,
    ) -> None:
        super().__init__(dim, dim, heads, **options)
        check_flags(causal=causal, rotary=rotary)
        if rotary and self.head_dim % 2:
            raise ValueError(f"head_dim must be even, since rotary turns pairs of channels, got {self.head_dim}")
        check_positive("rotary_base", rotary_base)
        self.causal, self.rotary, self.rotary_base = causal, rotary, rotary_base

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | Padding | None = None,
        mask: Tensor | SparseMask | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Returns a tensor shaped like `x`. What `padding_mask` hides affects nothing, even if it is NaN.

        Args:
            x: `[*batch, length, dim]`.
            padding_mask: `[*batch, length]`, non-zero at tokens. The output is zero elsewhere.
            mask: Bool, `[*batch, heads, length, length]`, true where a query may see a key; any size may be 1.
                Or a `SparseMask`.
            bias: Added to the scores; shaped like a dense `mask`.
            positions: `[*batch, length]`, for the rotary embedding; 0, 1, 2, ... by default.
        """
        check_features("x", x, ["length"], self.dim)
        padding_mask = position_mask("padding_mask", padding_mask, x)
        if positions is not None and not self.rotary:
            raise ValueError("positions needs a block built with rotary=True, got one with rotary=False")

        x = autocast_once(cleared(x, padding_mask))
        q, k, v = self._project(x, x, self.rotary_base if self.rotary else 0, _positions(positions, x, padding_mask))
        return self._attend(q, k, v, padding_mask, key_mask=padding_mask, mask=mask, bias=bias, causal=self.causal)

    def extra_repr(self) -> str:
        return f"causal={self.causal}, rotary={self.rotary}, {super().extra_repr()}"


def _positions(positions: Tensor | None, x: Tensor, padding_mask: Tensor | None) -> Tensor | None:
    if positions is None:
        return None
    check_beside("positions", positions, x, x.shape[:-2], x.shape[-2:-1])
    return cleared(positions.unsqueeze(-1), padding_mask).squeeze(-1)
