"""A class-conditional UNet with attention written by hand. It knows nothing of fa_modules.

In this folder:

    fa-train --config-dir conf model=my_unet data=my_shapes optimizer.lr=2e-3 trainer.max_steps=1500 output_dir=shapes
    fa-sample shapes --prompt 0 1 2
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.GroupNorm(8, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(dim=-1)
        attended = (weights @ v).transpose(1, 2).flatten(2)
        return x + self.out(attended).transpose(1, 2).reshape(x.shape)


class ResBlock(nn.Module):
    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(8, width) for _ in range(2))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.modulation = nn.Linear(embedding_width, 2 * width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, dim=1)
        hidden = self.convs[0](silu(self.norms[0](x)))
        return x + self.convs[1](silu(self.norms[1](hidden) * (1 + scale) + shift))


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int, width: int, heads: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -3, width // 2), persistent=False)
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.label = nn.Embedding(classes, width)
        self.first = nn.Conv2d(channels, width, 3, padding=1)
        self.before, self.after = ResBlock(width, width), ResBlock(width, width)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.attention, self.middle = Attention(2 * width, heads), ResBlock(2 * width, width)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.last = nn.Conv2d(width, channels, 3, padding=1)

    def forward(self, noisy: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        angles = timesteps[:, None] * self.frequencies
        embedding = silu(self.time(torch.cat([angles.sin(), angles.cos()], dim=1)) + self.label(labels))
        skip = self.before(self.first(noisy), embedding)
        coarse = self.middle(self.attention(self.down(skip)), embedding)
        return self.last(self.after(skip + self.up(coarse), embedding))
