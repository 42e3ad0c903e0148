"""The attention blocks of AlphaFold 2 (Jumper et al., 2021), with OpenFold's arguments and state-dict keys.

`c_hidden` is per head. Masks are bool or 0/1 and hide keys only. `inf` and `eps` are kept but unused: hidden keys
get no weight at all, and a row without keys attends to nothing. `precision`, `backend` and `deterministic` are
those of `attention`. In inference, `chunk_size` bounds the working memory.

Each `forward` also serves OpenFold's own module after `swap_attention`, so it reads only attributes that both have.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from fa_modules.blocks import axial
from fa_modules.blocks.axial import Sweep
from fa_modules.blocks.base import AttentionBlock, check_beside, check_features, check_sizes, position_mask
from fa_modules.blocks.chunking import in_inference
from fa_modules.blocks.gated import GatedProjections, bias_projection

# With these OpenFold's callers pick a kernel or save memory. None changes the result, so all are ignored.
OPENFOLD_HINTS = (
    "use_memory_efficient_kernel",
    "use_deepspeed_evo_attention",
    "use_cuequivariance_attention",
    "use_lma",
    "use_flash",
    "inplace_safe",
    "_chunk_logits",
    "_checkpoint_chunks",
)


class _EvoformerAttention(AttentionBlock):
    def __init__(
        self, c_hidden: int, no_heads: int, inf: float, precision: str, backend: str, deterministic: bool | None
    ) -> None:
        super().__init__(precision, backend, deterministic)
        check_sizes(c_hidden=c_hidden, no_heads=no_heads)
        if isinstance(inf, bool):  # OpenFold's own TriangleAttention has `starting` in this place
            raise TypeError(f"inf must be a number, got {inf}; the class says which node a triangle block attends to")
        self.c_hidden, self.no_heads, self.inf = c_hidden, no_heads, inf

    def extra_repr(self) -> str:
        return f"c_hidden={self.c_hidden}, no_heads={self.no_heads}, {super().extra_repr()}"


class MSARowAttentionWithPairBias(_EvoformerAttention):
    """Algorithm 7: attention along each sequence, biased by the pair representation."""

    def __init__(
        self,
        c_m: int,
        c_z: int,
        c_hidden: int,
        no_heads: int,
        inf: float = 1e9,
        *,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(c_hidden, no_heads, inf, precision, backend, deterministic)
        check_sizes(c_m=c_m, c_z=c_z)
        self.c_in, self.c_z = c_m, c_z
        self.layer_norm_m = nn.LayerNorm(c_m)
        self.layer_norm_z = nn.LayerNorm(c_z)
        self.linear_z = bias_projection(c_z, no_heads)
        self.mha = GatedProjections(c_m, c_hidden, no_heads)

    def forward(
        self,
        m: Tensor,
        z: Tensor | None = None,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        *positional_hints: object,
        **hints: object,
    ) -> Tensor:
        """The update of `m`, `[*batch, sequences, residues, c_m]`, from `z`, `[*batch, residues, residues, c_z]`."""
        mask = _checked_msa_mask(m, self.c_in, mask, (chunk_size, *positional_hints), hints)
        bias, sweep = None, Sweep(self.attention_options, in_inference(chunk_size, self, m, z))
        if z is not None:
            check_features("z", z, ["residues", "residues"], self.c_z)
            check_beside("z", z, m, m.shape[:-3], [m.shape[-2], m.shape[-2], self.c_z])
            bias = axial.pair_bias(self.layer_norm_z, self.linear_z, z, _residue_pairs(mask), sweep)
        return axial.attend(self.layer_norm_m, self.mha, m, mask, bias, sweep)


class MSAColumnAttention(_EvoformerAttention):
    """Algorithm 8: attention across the sequences, at each residue."""

    def __init__(
        self,
        c_m: int,
        c_hidden: int,
        no_heads: int,
        inf: float = 1e9,
        *,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(c_hidden, no_heads, inf, precision, backend, deterministic)
        check_sizes(c_m=c_m)
        self.c_m = c_m
        self._msa_att = _ColumnLayers(c_m, c_hidden, no_heads)

    def forward(
        self,
        m: Tensor,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        *positional_hints: object,
        **hints: object,
    ) -> Tensor:
        """The update of `m`, `[*batch, sequences, residues, c_m]`."""
        mask = _checked_msa_mask(m, self.c_m, mask, (chunk_size, *positional_hints), hints)
        sweep = Sweep(self.attention_options, in_inference(chunk_size, self, m), down_columns=True)
        return axial.attend(self._msa_att.layer_norm_m, self._msa_att.mha, m, mask, None, sweep)


class _ColumnLayers(nn.Module):
    """OpenFold's keys for column attention lie one level down."""

    def __init__(self, c_m: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = nn.LayerNorm(c_m)
        self.mha = GatedProjections(c_m, c_hidden, no_heads)


class MSAColumnGlobalAttention(_EvoformerAttention):
    """Algorithm 19: column attention from one mean query, whose cost is linear in the number of sequences."""

    def __init__(
        self,
        c_in: int,
        c_hidden: int,
        no_heads: int,
        inf: float = 1e9,
        eps: float = 1e-10,
        *,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(c_hidden, no_heads, inf, precision, backend, deterministic)
        check_sizes(c_in=c_in)
        self.c_in, self.eps = c_in, eps
        self.layer_norm_m = nn.LayerNorm(c_in)
        self.global_attention = GatedProjections(c_in, c_hidden, no_heads, one_kv_head=True)

    def forward(
        self,
        m: Tensor,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        *positional_hints: object,
        _query_weights: Tensor | None = None,  # for the swap: OpenFold weights its mean by the mask's values
        **hints: object,
    ) -> Tensor:
        """The update of `m`, `[*batch, sequences, residues, c_in]`."""
        mask = _checked_msa_mask(m, self.c_in, mask, (chunk_size, *positional_hints), hints)
        sweep = Sweep(self.attention_options, in_inference(chunk_size, self, m), down_columns=True)
        return axial.attend_globally(self.layer_norm_m, self.global_attention, m, mask, _query_weights, sweep)


class _TriangleAttention(_EvoformerAttention):
    starting: bool

    def __init__(
        self,
        c_in: int,
        c_hidden: int,
        no_heads: int,
        inf: float = 1e9,
        *,
        precision: str = "auto",
        backend: str = "auto",
        deterministic: bool | None = None,
    ) -> None:
        super().__init__(c_hidden, no_heads, inf, precision, backend, deterministic)
        check_sizes(c_in=c_in)
        self.c_in = c_in
        self.layer_norm = nn.LayerNorm(c_in)
        self.linear = bias_projection(c_in, no_heads)
        self.mha = GatedProjections(c_in, c_hidden, no_heads)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        *positional_hints: object,
        **hints: object,
    ) -> Tensor:
        """The update of the pair representation `x`, `[*batch, residues, residues, c_in]`."""
        _check_hints((chunk_size, *positional_hints), hints)
        check_features("x", x, ["residues", "residues"], self.c_in)
        if x.shape[-3] != x.shape[-2]:
            raise ValueError(f"x must be square, [*batch, residues, residues, {self.c_in}], got {list(x.shape)}")
        mask = position_mask("mask", mask, x, axes=2)
        sweep = Sweep(self.attention_options, in_inference(chunk_size, self, x), down_columns=not self.starting)
        return axial.attend(self.layer_norm, self.mha, x, mask, self.linear, sweep)


class TriangleAttentionStartingNode(_TriangleAttention):
    """Algorithm 13: edge ij attends to the edges ik, biased by the edge jk."""

    starting = True


class TriangleAttentionEndingNode(_TriangleAttention):
    """Algorithm 14: edge ij attends to the edges kj, biased by the edge ki."""

    starting = False


def _checked_msa_mask(
    m: Tensor, channels: int, mask: Tensor | None, positional: Iterable[object], hints: Iterable[str]
) -> Tensor | None:
    _check_hints(positional, hints)
    check_features("m", m, ["sequences", "residues"], channels)
    return position_mask("mask", mask, m, axes=2)


def _check_hints(positional: Iterable[object], hints: Iterable[str]) -> None:
    """An ignored argument must not swallow a mask that is misnamed or out of place."""
    for value in positional:
        if isinstance(value, Tensor) and value.ndim:
            raise TypeError(f"only chunk_size and flags may follow mask, got a tensor of shape {list(value.shape)}")
    for name in hints:
        if name not in OPENFOLD_HINTS:
            raise TypeError(f"unknown argument {name!r}; expected mask, chunk_size, {', '.join(OPENFOLD_HINTS)}")


def _residue_pairs(msa_mask: Tensor | None) -> Tensor | None:
    """The pairs of residues that each occur in some sequence."""
    if msa_mask is None:
        return None
    present = msa_mask.bool().any(-2)
    return present.unsqueeze(-1) & present.unsqueeze(-2)
