"""Swap attention that is written by hand, see where it ran, and compare its gradients with stock's."""

import torch
from einops import rearrange
from torch import Tensor, nn

from fa_modules import restore_attention, swap_attention, track_attention


class TextToImage(nn.Module):
    """Cross-attention as research code writes it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)

    def forward(self, pixels: Tensor, text: Tensor, is_token: Tensor) -> Tensor:
        q = rearrange(self.query(pixels), "b i (h d) -> b h i d", h=self.heads)
        k, v = rearrange(self.key_value(text), "b j (two h d) -> two b h j d", two=2, h=self.heads)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) * q.shape[-1] ** -0.5
        scores.masked_fill_(~is_token[:, None, None], torch.finfo(scores.dtype).min)
        out = torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)
        return pixels + rearrange(out, "b h i d -> b i (h d)")


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layer = TextToImage(width=64, heads=2).to(device)
pixels, text = torch.randn(2, 256, 64, device=device), torch.randn(2, 12, 64, device=device)
is_token = torch.arange(12, device=device) < torch.tensor([[5], [12]], device=device)


def query_gradient() -> Tensor:
    loss = layer(pixels, text, is_token).square().mean()
    return torch.autograd.grad(loss, layer.query.weight)[0]


print(swap_attention(layer))
with track_attention(layer) as usage:
    ours = query_gradient()
print(usage)
restore_attention(layer)
stock = query_gradient()
print(f"The query's gradient differs from stock's by {(ours - stock).norm() / stock.norm():.1e}")
