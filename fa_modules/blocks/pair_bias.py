"""The attention block of AlphaFold 3's single track and diffusion transformer (Abramson et al., 2024)."""

from collections.abc import Sequence

from torch import Tensor, nn

from fa_modules.blocks.axial import Sweep, pair_bias
from fa_modules.blocks.base import (
    AttentionBlock,
    autocast_once,
    check_beside,
    check_features,
    check_sizes,
    position_mask,
)
from fa_modules.blocks.gated import bias_projection, normalized, without_poison
from fa_modules.core.checks import check_tensor
from fa_modules.functional import attention
from fa_modules.padding import Padding

OUTPUT_GATE_BIAS = -2.0


class AttentionPairBias(AttentionBlock):
    """Algorithm 24: gated attention among tokens, biased by the pair representation. A fresh one gives zeros.

    Args:
        c_a: The tokens' channels.
        c_z: The pair representation's.
        c_hidden: Those of one head.
        no_heads: The number of heads.
        c_s: The channels of the conditioning, which adapts the norm (algorithm 26) and gates the output.

    `precision`, `backend` and `deterministic` are those of `attention`.
    """

    def __init__(
        self,
        c_a: int,
        c_z: int,
        c_hidden: int,
        no_heads: int,
        *,
        c_s: int | None = None,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(precision, backend, deterministic)
        check_sizes(c_a=c_a, c_z=c_z, c_hidden=c_hidden, no_heads=no_heads)
        self.c_a, self.c_z, self.c_s, self.c_hidden, self.no_heads = c_a, c_z, c_s, c_hidden, no_heads
        width = c_hidden * no_heads
        self.layer_norm_a = nn.LayerNorm(c_a, elementwise_affine=c_s is None)
        self.layer_norm_z = nn.LayerNorm(c_z)
        self.linear_z = bias_projection(c_z, no_heads)
        self.linear_q = nn.Linear(c_a, width)
        self.linear_k = nn.Linear(c_a, width, bias=False)
        self.linear_v = nn.Linear(c_a, width, bias=False)
        self.linear_g = nn.Linear(c_a, width, bias=False)
        self.linear_o = nn.Linear(width, c_a, bias=False)
        if c_s is not None:
            check_sizes(c_s=c_s)
            self.layer_norm_s = nn.LayerNorm(c_s, bias=False)
            self.linear_scale = nn.Linear(c_s, c_a)
            self.linear_shift = nn.Linear(c_s, c_a, bias=False)
            self.linear_output_gate = nn.Linear(c_s, c_a)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in (self.linear_q, self.linear_k, self.linear_v):
            nn.init.xavier_uniform_(layer.weight)
        zeros = [self.linear_q.bias, self.linear_g.weight, self.linear_o.weight]
        if self.c_s is not None:
            zeros += [*self.linear_scale.parameters(), self.linear_shift.weight, self.linear_output_gate.weight]
            nn.init.constant_(self.linear_output_gate.bias, OUTPUT_GATE_BIAS)
        for parameter in zeros:
            nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        return f"c_hidden={self.c_hidden}, no_heads={self.no_heads}, {super().extra_repr()}"

    def forward(self, a: Tensor, z: Tensor, mask: Tensor | Padding | None = None, *, s: Tensor | None = None) -> Tensor:
        """The update of `a`, `[*batch, tokens, c_a]`.

        The last batch dimension may be diffusion samples. Whatever they share may lack it, and is never repeated.

        Args:
            z: `[*batch, tokens, tokens, c_z]`.
            mask: `[*batch, tokens]`, bool or 0/1. It hides keys only.
            s: The conditioning, `[*batch, tokens, c_s]`.
        """
        check_features("a", a, ["tokens"], self.c_a)
        tokens = a.shape[-2]
        check_features("z", z, ["tokens", "tokens"], self.c_z)
        z = _beside("z", z, a, [tokens, tokens, self.c_z])
        if mask is not None:
            mask = mask.mask if isinstance(mask, Padding) else mask
            mask = position_mask("mask", _beside("mask", mask, a, [tokens]), a)
        if (s is None) != (self.c_s is None):
            raise TypeError(f"s must be given if and only if c_s was, got c_s={self.c_s} and {type(s).__name__} for s")

        x = normalized(self.layer_norm_a, a, mask)
        if s is not None and self.c_s is not None:
            check_features("s", s, ["tokens"], self.c_s)
            s = _beside("s", s, a, [tokens, self.c_s])
            # The output gate reads it without a norm, so padding must be harmless even after autocast's cast.
            s = without_poison(autocast_once(s), _in_any_sharer(mask, s))
            condition = self.layer_norm_s(s)
            x = self.linear_scale(condition).sigmoid() * x + self.linear_shift(condition)

        projections = (self.linear_q, self.linear_k, self.linear_v)
        q, k, v = (project(x).unflatten(-1, (-1, self.c_hidden)) for project in projections)
        out = attention(q, k, v, key_mask=mask, bias=self._pair_bias(z, mask), **self.attention_options)
        out = self.linear_o(self.linear_g(x).sigmoid() * out.flatten(-2))
        return out if s is None else self.linear_output_gate(s).sigmoid() * out

    def _pair_bias(self, z: Tensor, mask: Tensor | None) -> Tensor:
        present = _in_any_sharer(mask, z)
        pairs = None if present is None else present.unsqueeze(-1) & present.unsqueeze(-2)
        return pair_bias(self.layer_norm_z, self.linear_z, z, pairs, Sweep(self.attention_options)).squeeze(-4)


def _beside(name: str, x: Tensor, a: Tensor, rest: Sequence[int]) -> Tensor:
    """`x` as `[*batch, *rest]`, with a size of 1 for the samples if it lacks them."""
    check_tensor(name, x)
    batch = a.shape[:-2]
    if batch and x.ndim == len(batch) - 1 + len(rest):
        check_beside(name, x, a, batch[:-1], rest)
        return x.unsqueeze(len(batch) - 1)
    check_beside(name, x, a, batch, rest)
    return x


def _in_any_sharer(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The tokens that any of the samples which share `x` keeps. Their own masks would repeat `x` for each."""
    if mask is None:
        return None
    present = mask.bool()
    for dim in range(mask.ndim - 1):
        if x.shape[dim] == 1:
            present = present.any(dim, keepdim=True)
    return present
