"""Attention as research code writes it. Each function takes q, k and v as `[batch, heads, length, dim]`."""

import math

import einops
import torch
from torch import nn
from torch.nn import functional as F

from tests.integrations.parity import HEAD_DIM

BATCH, HEADS, LENGTH = 2, 2, 6
WIDTH = HEADS * HEAD_DIM
SCALE = HEAD_DIM**-0.5


class Layer(nn.Module):
    """Projections around `mix(layer, q, k, v)`. The second sample has no key that `keep` keeps."""

    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH))
        self.temperature = nn.Parameter(torch.rand(HEADS, 1, 1) / 4)
        self.register_buffer("keep", torch.arange(LENGTH) < torch.tensor([[4], [0]]))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return x + self.mix(self, q, k, v).transpose(1, 2).flatten(2)


def build(mix, device="cpu"):
    x = torch.randn(BATCH, LENGTH, WIDTH).to(device).requires_grad_()
    return Layer(mix).to(device), lambda model: model(x)


def plain(layer, q, k, v):
    return (q @ k.transpose(-2, -1) * SCALE).softmax(dim=-1) @ v


def heads_in_the_batch(layer, q, k, v):
    q, k, v = (einops.rearrange(x, "b h n d -> (b h) n d") for x in (q, k, v))
    scores = torch.einsum("b i d, b j d -> b i j", q, k) * SCALE
    hidden = ~layer.keep.repeat_interleave(HEADS, 0)[:, None]
    scores.masked_fill_(hidden, -torch.finfo(scores.dtype).max)
    return torch.einsum("b i j, b j d -> b i d", scores.softmax(-1), v).unflatten(0, (-1, HEADS))


def channels_first(layer, q, k, v):
    q, k, v = (x.flatten(0, 1).transpose(1, 2) for x in (q, k, v))
    weights = F.softmax(torch.bmm(q.permute(0, 2, 1), k) * SCALE, dim=2)
    return torch.bmm(v, weights.permute(0, 2, 1)).view(BATCH, HEADS, HEAD_DIM, LENGTH).transpose(2, 3)


def softmax_in_fp32(layer, q, k, v):
    scores = einops.einsum(q * SCALE**0.5, k * SCALE**0.5, "b h query c, b h key c -> b h query key")
    weights = torch.softmax(scores.float(), dim=-1).type(scores.dtype)
    return torch.einsum("bhts,bhsc->bhct", weights, v).transpose(2, 3)


def into_an_empty_buffer(layer, q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    buffer = q.new_full((BATCH * HEADS, LENGTH, LENGTH), math.nan)
    weights = torch.baddbmm(buffer, q, k.transpose(1, 2), beta=0, alpha=SCALE).softmax(-1)
    return weights.to(v.dtype).bmm(v).unflatten(0, (-1, HEADS))


def windows(layer, q, k, v):
    scores = F.normalize(q, dim=-1) @ k.transpose(2, 3) * layer.temperature + layer.bias
    scores = scores.view(1, BATCH, HEADS, LENGTH, LENGTH) - 100.0 * ~layer.keep[:, None, None]
    return F.dropout(scores.view(-1, HEADS, LENGTH, LENGTH).softmax(-1), 0.5, training=False) @ v


def biases_in_place(layer, q, k, v):
    scores = torch.matmul(q, k.transpose(2, 3))
    scores /= math.sqrt(HEAD_DIM)
    for bias in (layer.bias, 1e9 * (layer.keep[:, None, None].float() - 1)):
        scores += bias
    return torch.matmul(scores.softmax(-1), v)


def bias_then_fill(layer, q, k, v):
    scores = torch.where(layer.keep[:, None, None], layer.bias + q @ k.transpose(2, 3) * SCALE, -1e9)
    scores = scores - scores.amax(dim=-1, keepdim=True).detach()
    return scores.softmax(-1) @ v


def weights_masked_again(layer, q, k, v):
    keep = layer.keep[:, None, None]
    scores = torch.where(keep, q @ k.transpose(2, 3) * SCALE, torch.tensor(-1e9, device=q.device))
    return (scores.softmax(-1).masked_fill(~keep, 0.0) * layer.temperature) @ v


def bias_that_spares_a_class_token(layer, q, k, v):
    scores = (q * SCALE) @ k.transpose(2, 3)
    scores[..., 2:, 2:] += layer.bias[:, 2:, 2:]
    grid = scores[:, :, 2:, 2:].view(BATCH, HEADS, 2, 2, 2, 2) + q[:, :, 2:, :2].view(BATCH, HEADS, 2, 2, 2, 1)
    scores[:, :, 2:, 2:] = grid.view(BATCH, HEADS, 4, 4)
    return scores.softmax(-1) @ v


def operands_changed_afterwards(layer, q, k, v):
    with torch.no_grad():
        mask = layer.keep[:, None, None].clone()
    bias = layer.bias.clone()
    scores = q @ k.transpose(2, 3) * SCALE + bias - 5.0 * mask
    bias.zero_()
    return scores.softmax(-1) @ v


ATTENTION = [
    plain,
    heads_in_the_batch,
    channels_first,
    softmax_in_fp32,
    into_an_empty_buffer,
    windows,
    biases_in_place,
    bias_then_fill,
    weights_masked_again,
    bias_that_spares_a_class_token,
]


def over_the_queries(layer, q, k, v):
    return (q @ k.transpose(2, 3) * SCALE).softmax(-2) @ v


def linear(layer, q, k, v):
    return q.softmax(-1) @ (k.softmax(-2).transpose(2, 3) @ v)


def gated_map(layer, q, k, v):
    return (0.5 * (q @ k.transpose(2, 3) * SCALE).softmax(-1) + 0.5 * layer.bias.softmax(-1)) @ v


def capped(layer, q, k, v):
    return (q @ k.transpose(2, 3) * SCALE).tanh().softmax(-1) @ v


def softly_filled(layer, q, k, v):
    return (q @ k.transpose(2, 3) * SCALE).masked_fill(~layer.keep[:, None, None], -2.0).softmax(-1) @ v


def scaled_after_the_maximum(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    return ((scores - scores.amax(-1, keepdim=True)) * layer.bias[:, :1]).softmax(-1) @ v


def _masked_and_lifted(layer, q, k):
    scores = (q @ k.transpose(2, 3) + layer.bias).masked_fill(~layer.keep[:, None, None], torch.finfo(q.dtype).min)
    return scores - scores.amax(-1, keepdim=True).detach()


def masked_around_the_maximum(layer, q, k, v):
    return _masked_and_lifted(layer, q, k).masked_fill(_future(q), -1e9).softmax(-1) @ v


def masked_then_sharpened_after_the_maximum(layer, q, k, v):
    return (_masked_and_lifted(layer, q, k) * 2).softmax(-1) @ v


def _future(q):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).triu(1)


def changed_through_a_view(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores.view(-1, LENGTH).mul_(3)
    scores[..., 0] += 1
    return scores.softmax(-1) @ v


def changed_through_data(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores.data.masked_fill_(~layer.keep[:, None, None], -3.0)
    return scores.softmax(-1) @ v


def slice_put_back_elsewhere(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores[..., :2] = scores[..., 2:4] + layer.bias[..., :2]
    return scores.softmax(-1) @ v


def biased_slice_then_through_a_custom_function(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores[..., 1:] = scores[..., 1:] + layer.bias[..., 1:]
    return Doubling.apply(scores).softmax(-1) @ v


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def through_a_custom_function(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores.transpose(2, 3).add_(layer.bias)
    return Doubling.apply(scores).softmax(-1) @ v


def computed_then_through_a_custom_function(layer, q, k, v):
    scores = q @ k.transpose(2, 3) * SCALE
    scores.clamp_(max=0.2)
    scores.add_(layer.bias)
    return Doubling.apply(scores).softmax(-1) @ v


# Each with a part of the reason that `track_attention` gives.
NEAR_MISSES = {
    over_the_queries: "softmax is over another axis",
    linear: "goes through matmul",
    gated_map: "map goes through mul",
    capped: "goes through tanh",
    softly_filled: "leaves the masked keys some weight",
    scaled_after_the_maximum: "after subtracting their maximum",
    masked_around_the_maximum: "both before and after subtracting",
    masked_then_sharpened_after_the_maximum: "both before and after subtracting",
    changed_through_a_view: "goes through",
    changed_through_data: "goes through data",
    slice_put_back_elsewhere: "goes through a slice",
    biased_slice_then_through_a_custom_function: "goes through mul",
    through_a_custom_function: "goes through mul",
    computed_then_through_a_custom_function: "goes through clamp",
}
