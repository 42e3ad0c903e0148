"""A small Evoformer-style stack that uses all five protein blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fa_modules.blocks import msa
from fa_modules.training.attention import Attention
from fa_modules.training.errors import require_int
from fa_modules.training.msa.data import AlignmentWindows
from fa_modules.training.msa.tokens import AMINO_ACIDS, TOKENS

FARTHEST_OFFSET = 16  # residues further apart share one embedding
OUTER_CHANNELS = 8


class Evoformer(nn.Module):
    """From tokens and their mask, both `[batch, sequences, residues]`, to each position's logits over amino acids."""

    def __init__(self, depth: int, c_m: int, c_z: int, c_hidden: int, no_heads: int, **options: Any) -> None:
        super().__init__()
        self.embed_token = nn.Embedding(TOKENS, c_m)
        self.embed_offset = nn.Embedding(2 * FARTHEST_OFFSET + 1, c_z)
        self.layers = nn.ModuleList(EvoformerLayer(c_m, c_z, c_hidden, no_heads, **options) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(c_m), nn.Linear(c_m, len(AMINO_ACIDS)))
        self.recompute = False

    def enable_gradient_checkpointing(self) -> None:
        self.recompute = True

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[-1], device=tokens.device)
        offsets = (positions[:, None] - positions).clamp(-FARTHEST_OFFSET, FARTHEST_OFFSET)
        m, z = self.embed_token(tokens), self.embed_offset(offsets + FARTHEST_OFFSET)
        pair_mask = mask[:, 0, :, None] & mask[:, 0, None, :]
        for layer in self.layers:
            inputs = (m, z, mask, pair_mask)
            m, z = checkpoint(layer, *inputs, use_reentrant=False) if self.recompute else layer(*inputs)
        return self.head(m)


class EvoformerLayer(nn.Module):
    """The pair representation goes first, so that the last layer's also reaches the loss."""

    def __init__(self, c_m: int, c_z: int, c_hidden: int, no_heads: int, **options: Any) -> None:
        super().__init__()
        self.outer_product = OuterProductMean(c_m, c_z)
        self.starting_node = msa.TriangleAttentionStartingNode(c_z, c_hidden, no_heads, **options)
        self.ending_node = msa.TriangleAttentionEndingNode(c_z, c_hidden, no_heads, **options)
        self.pair_transition = _transition(c_z)
        self.global_column = msa.MSAColumnGlobalAttention(c_m, c_hidden, no_heads, **options)
        self.row = msa.MSARowAttentionWithPairBias(c_m, c_z, c_hidden, no_heads, **options)
        self.column = msa.MSAColumnAttention(c_m, c_hidden, no_heads, **options)
        self.msa_transition = _transition(c_m)

    def forward(self, m: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor) -> tuple[Tensor, Tensor]:
        z = z + self.outer_product(m, mask)
        z = z + self.starting_node(z, pair_mask)
        z = z + self.ending_node(z, pair_mask)
        z = z + self.pair_transition(z)
        m = m + self.global_column(m, mask)
        m = m + self.row(m, z, mask)
        m = m + self.column(m, mask)
        return m + self.msa_transition(m), z


class OuterProductMean(nn.Module):
    """Tells each pair of columns how their residues vary together."""

    def __init__(self, c_m: int, c_z: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(c_m), nn.Linear(c_m, 2 * OUTER_CHANNELS))
        self.out = nn.Linear(OUTER_CHANNELS**2, c_z)

    def forward(self, m: Tensor, mask: Tensor) -> Tensor:
        left, right = (self.project(m) * mask[..., None]).chunk(2, dim=-1)
        sequences = mask.any(-1).sum(-1)[:, None, None, None]
        # Dividing before the sum keeps a deep alignment within fp16's range.
        return self.out(torch.einsum("bsic,bsjd->bijcd", left / sequences, right).flatten(-2))


def evoformer(
    data: AlignmentWindows, attention: Attention, *, depth: int, c_m: int, c_z: int, c_hidden: int, no_heads: int
) -> Evoformer:
    sizes = {"depth": depth, "c_m": c_m, "c_z": c_z, "c_hidden": c_hidden, "no_heads": no_heads}
    for name, size in sizes.items():
        require_int(f"model.{name}", size)
    return Evoformer(**sizes, **attention.block_options())


def _transition(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(channels), nn.Linear(channels, 2 * channels), nn.ReLU(), nn.Linear(2 * channels, channels)
    )
