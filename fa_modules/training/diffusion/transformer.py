"""A diffusion transformer on our own blocks: DiT's adaLN-Zero (Peebles and Xie, 2023), with captions as in PixArt."""

from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fa_modules import CrossAttention, SelfAttention
from fa_modules.training.attention import Attention
from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.model import LR_TIMES_WIDTH, DiffusionModel
from fa_modules.training.diffusion.text import load_text_encoder
from fa_modules.training.errors import require, require_int, require_number


def dit(
    data: Samples,
    attention: Attention,
    *,
    text_encoder: str | None,
    patch_size: int,
    width: int,
    depth: int,
    heads: int,
    dropout: float,
) -> DiffusionModel:
    for key, value in {"patch_size": patch_size, "width": width, "depth": depth, "heads": heads}.items():
        require_int(f"model.{key}", value)
    require_number("model.dropout", dropout, below=1)
    require(width % 4 == 0 and width % heads == 0, "model.width", f"a multiple of 4 and of {heads} heads", width)
    size = data.image_size
    require(size % patch_size == 0, "data.image_size", f"a multiple of the patch size {patch_size}", size)

    encoder = load_text_encoder(text_encoder)
    options = {"dropout": dropout, "qk_norm": "rms_norm", **({} if attention.is_stock else attention.block_options())}
    self_class, cross_class = (_StockSelf, _StockCross) if attention.is_stock else (SelfAttention, CrossAttention)
    blocks = [
        Block(self_class(width, heads, **options), cross_class(width, width, heads, **options) if encoder else None)
        for _ in range(depth)
    ]
    network = DiffusionTransformer(data.channels, patch_size, width, blocks, encoder.width if encoder else None)
    return DiffusionModel(network, (data.channels, size, size), LR_TIMES_WIDTH / width, encoder)


class Block(nn.Module):
    def __init__(self, attention: SelfAttention, cross_attention: CrossAttention | None) -> None:
        super().__init__()
        width = attention.dim
        self.attention, self.cross_attention = attention, cross_attention
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.modulation = _zero_linear(width, 6 * width)

    def forward(self, x: Tensor, time: Tensor, text: Tensor | None, text_mask: Tensor | None) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time).chunk(6, dim=-1)
        x = x + gate * self.attention(_modulate(x, shift, scale))
        if self.cross_attention is not None:
            x = x + self.cross_attention(layer_norm(x, x.shape[-1:]), text, context_mask=text_mask)
        return x + mlp_gate * self.mlp(_modulate(x, mlp_shift, mlp_scale))


class DiffusionTransformer(nn.Module):
    def __init__(self, channels: int, patch_size: int, width: int, blocks: list[Block], text_width: int | None) -> None:
        super().__init__()
        self.patch_size, self.width, self.checkpointing = patch_size, width, False
        self.patch_in = nn.Linear(channels * patch_size**2, width)
        self.time_in = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.text_in = nn.Linear(text_width, width) if text_width else None
        self.blocks = nn.ModuleList(blocks)
        self.modulation = _zero_linear(width, 2 * width)
        self.patch_out = _zero_linear(width, channels * patch_size**2)

    def enable_gradient_checkpointing(self) -> None:
        self.checkpointing = True

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        return_dict: bool = False,
    ) -> tuple[Tensor]:
        """Has the signature of a diffusers UNet, so that the task treats both alike."""
        patch = {"p": self.patch_size, "q": self.patch_size}
        rows, columns = (size // self.patch_size for size in sample.shape[-2:])
        x = self.patch_in(rearrange(sample, "b c (h p) (w q) -> b (h w) (c p q)", **patch))
        places = torch.arange(rows * columns, device=x.device)
        x = x + torch.cat([_waves(places // columns, self.width // 2), _waves(places % columns, self.width // 2)], -1)
        time = self.time_in(get_timestep_embedding(timestep, self.width)).unsqueeze(1)
        text = None if self.text_in is None else self.text_in(encoder_hidden_states)
        for block in self.blocks:
            inputs = x, time, text, encoder_attention_mask
            x = checkpoint(block, *inputs, use_reentrant=False) if self.checkpointing else block(*inputs)
        x = self.patch_out(_modulate(x, *self.modulation(time).chunk(2, dim=-1)))
        return (rearrange(x, "b (h w) (c p q) -> b c (h p) (w q)", h=rows, **patch),)


def _waves(places: Tensor, width: int) -> Tensor:
    return get_timestep_embedding(places, width, downscale_freq_shift=0, max_period=100)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def _zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _OnStockAttention:
    """A block with the same weights on PyTorch's attention: the baseline that attention=sdpa asks for."""

    def _attend(self: Any, q: Tensor, k: Tensor, v: Tensor, query_mask: Tensor | None, **options: Any) -> Tensor:
        mask = None if options["key_mask"] is None else options["key_mask"][:, None, None]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=self.dropout * self.training)
        return self.to_out(out.transpose(1, 2).flatten(-2))


class _StockSelf(_OnStockAttention, SelfAttention):
    pass


class _StockCross(_OnStockAttention, CrossAttention):
    pass
