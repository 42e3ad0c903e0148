"""A layer norm and the linear layers that read it, in one pass over the input.

The layers are q, k, v and the gate, or a pair bias, or all five. The norm's scale and shift are first folded into their
weights, `W (scale x̂ + shift) + b = (W scale) x̂ + (W shift + b)`, so the kernels over the tokens deal with x̂ alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fa_modules.core.stages import Projection

from ..arguments import ceil_div, read_size
from ..host.alignment import as_written
from ..runtime.program import Tensors
from ..runtime.script import Script
from .stage import Layouts
from .tiles import padded, tile_for
from .tokens import (
    Strided,
    TokenGrid,
    grid_shape,
    load_per_token,
    load_tile,
    load_vector,
    pick,
    readable_mask,
    readable_tokens,
    store_tile,
    strided,
    strided_mask,
    token_count,
    token_grid,
    token_pointers,
)

LARGEST_SQUARED_NORM = tl.constexpr(1e30)  # as in the unfused block
FOLD_ROWS = tl.constexpr(4)
LAYERS = 5  # q, k, v, the gate and the pair bias
OPERAND_COUNT = 4 + 2 * LAYERS


class Operands(NamedTuple):
    """They arrive as one list, with None for all that is absent. Here `weights` and `biases` skip the absent layers."""

    x: Any
    norm_weight: Any
    norm_bias: Any
    weights: tuple[Any, ...]
    biases: tuple[Any, ...]
    mask: Any

    @classmethod
    def of(cls, tensors: Tensors) -> "Operands":
        x, norm_weight, norm_bias, *layers, mask = tensors[:OPERAND_COUNT]
        present = [layer for layer in zip(layers[::2], layers[1::2], strict=True) if layer[0] is not None]
        weights, biases = zip(*present, strict=True)
        return cls(x, norm_weight, norm_bias, weights, biases, mask)


class ProjectionWidths(NamedTuple):
    """The folded weights are one `[rows, channels]` matrix: the wide layers in turn, then the pair bias's."""

    channels: int
    padded_channels: int
    wide_layers: int  # 4, or 0 for a pair bias alone
    features: int  # of each wide layer
    heads: int  # of the pair bias, or 0
    padded_heads: int
    rows: int


def widths_of(operands: Operands) -> ProjectionWidths:
    channels, weights = int(operands.x.shape[-1]), operands.weights
    wide_layers = 4 if len(weights) >= 4 else 0
    features = int(weights[0].shape[0]) if wide_layers else 0
    heads = int(weights[-1].shape[0]) if len(weights) > wide_layers else 0
    rows = wide_layers * features + heads
    return ProjectionWidths(channels, padded(channels), wide_layers, features, heads, padded(heads), rows)


@triton.jit
def fold_norm(
    weights: tl.tuple,
    biases: tl.tuple,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    folded: tl.tensor,
    folded_bias: tl.tensor,
    W: tl.constexpr,
) -> None:
    channels = tl.arange(0, W.padded_channels)
    rows = tl.program_id(0) * FOLD_ROWS + tl.arange(0, FOLD_ROWS)
    for layer in tl.static_range(len(weights)):
        if tl.program_id(1) == layer:
            count = W.features if layer < W.wide_layers else W.heads
            weight = load_tile(weights[layer], rows, count, channels, W.channels).to(tl.float32)
            bias = tl.zeros([FOLD_ROWS], tl.float32)
            if biases[layer] is not None:
                bias += load_vector(biases[layer], rows, count)
            if norm_bias is not None:
                bias += tl.sum(weight * load_vector(norm_bias, channels, W.channels)[None, :], 1)
            weight *= load_vector(norm_weight, channels, W.channels)[None, :]
            store_tile(folded + layer * W.features * W.channels, rows, count, channels, W.channels, weight)
            tl.store(folded_bias + layer * W.features + rows, bias, mask=rows < count)


@triton.jit
def standardized(values: tl.tensor, mean: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """x̂. An `rstd` of 0 marks a token that is read as zeros, whatever it holds."""
    return tl.where(rstd[:, None] == 0, 0.0, (values - mean[:, None]) * rstd[:, None])


@triton.jit
def pair_bias_pointers(pair_bias: tl.tensor, grid: TokenGrid, tokens: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Into a `[batch, heads, rows, columns]`, as `[tokens, heads]`, and which of them exist."""
    plane = read_size(grid.rows) * read_size(grid.columns)
    heads = tl.arange(0, W.padded_heads)[None, :]
    planes_before = (tokens // plane).to(tl.int64)[:, None] * (W.heads - 1) + heads
    exists = (tokens[:, None] < token_count(grid)) & (heads < W.heads)
    return pair_bias + planes_before * plane + tokens[:, None], exists


@triton.jit
def _project(
    x_hat: tl.tensor, folded: tl.tensor, folded_bias: tl.tensor, rows: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    weight = load_tile(folded, rows, W.rows, tl.arange(0, W.padded_channels), W.channels)
    return tl.dot(x_hat, tl.trans(weight)) + load_vector(folded_bias, rows, W.rows)[None, :]


@triton.jit
def norm_and_project(
    x: Strided,
    mask: Strided,
    folded: tl.tensor,
    folded_bias: tl.tensor,
    outputs: tl.tuple,
    statistics: tl.tensor,
    grid: TokenGrid,
    eps: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * T.tokens + tl.arange(0, T.tokens)
    count = token_count(grid)
    channels = tl.arange(0, W.padded_channels)[None, :]
    inside = (tokens[:, None] < count) & (channels < W.channels)
    values = tl.load(token_pointers(x, grid, tokens) + channels, mask=inside, other=0.0).to(tl.float32)

    mean = tl.sum(values, 1) / W.channels
    centred = tl.where(channels < W.channels, values - mean[:, None], 0.0)
    variance = tl.sum(centred * centred, 1) / W.channels
    rstd = tl.rsqrt(variance + eps)
    if mask is not None:
        harmless = (variance + mean * mean) * W.channels < LARGEST_SQUARED_NORM
        rstd = tl.where((load_per_token(mask, grid, tokens) != 0) | harmless, rstd, 0.0)
    tl.store(statistics + tokens, mean, mask=tokens < count)
    tl.store(statistics + count + tokens, rstd, mask=tokens < count)
    x_hat = tl.where(rstd[:, None] == 0, 0.0, centred * rstd[:, None]).to(folded.dtype.element_ty)

    if W.heads:
        rows = W.wide_layers * W.features + tl.arange(0, W.padded_heads)
        pointers, exists = pair_bias_pointers(outputs[len(outputs) - 1], grid, tokens, W)
        tl.store(pointers, _project(x_hat, folded, folded_bias, rows, W).to(x_hat.dtype), mask=exists)
    if W.wide_layers:
        steps: tl.constexpr = (W.features + T.features - 1) // T.features
        for step in tl.range(W.wide_layers * steps, num_stages=T.stages):
            layer = step // steps
            features = step % steps * T.features + tl.arange(0, T.features)
            result = _project(x_hat, folded, folded_bias, layer * W.features + features, W)
            store_tile(pick(outputs, layer), tokens, count, features, W.features, result)


def prepare(tensors: Tensors, settings: Projection) -> Tensors:
    x, mask = tensors[0], tensors[OPERAND_COUNT - 1]
    parameters, rest = (
        [y if y is None else as_written(y) for y in part]
        for part in (tensors[1 : OPERAND_COUNT - 1], tensors[OPERAND_COUNT:])
    )
    return readable_tokens(x), *parameters, readable_mask(mask, x), *rest


def results(tensors: Tensors, settings: Projection) -> Layouts:
    """Each layer's output; then, for the backward, the folded weights and each token's mean and rstd."""
    operands = Operands.of(tensors)
    widths, shape = widths_of(operands), grid_shape(operands.x.shape[:-1], settings.transposed)
    shapes = [(*shape, widths.features // settings.head_dim, settings.head_dim)] * widths.wide_layers
    if widths.heads:
        shapes.append((*shape[:-2], 1, widths.heads, *shape[-2:]))
    shapes.append((widths.rows, widths.channels))
    return [*((shape, settings.dtype) for shape in shapes), ((2, math.prod(shape)), torch.float32)]


def write(script: Script, settings: Projection) -> None:
    operands = Operands.of(script.given)
    x, norm_weight, norm_bias, weights, biases, mask = operands
    widths, shape = widths_of(operands), grid_shape(x.shape[:-1], settings.transposed)
    *outputs, folded, statistics = (script.result(*result) for result in results(script.given, settings))
    folded_bias = script.scratch.take((widths.rows,), torch.float32)

    programs = (ceil_div(max(widths.features, widths.heads), FOLD_ROWS.value), len(weights))
    script.launch(
        fold_norm, programs, weights, biases, norm_weight, norm_bias, folded, folded_bias, widths, num_warps=4
    )

    tile = tile_for("project", script.device, widths.channels, widths.features)
    script.launch(
        norm_and_project,
        (ceil_div(math.prod(shape), tile.tokens),),
        strided(x, settings.transposed),
        strided_mask(mask, settings.transposed),
        *(folded, folded_bias, tuple(outputs), statistics, token_grid(shape), settings.eps, widths, tile),
        **tile.options,
    )
