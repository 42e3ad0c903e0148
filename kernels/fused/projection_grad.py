"""The backward of `projection`.

One pass over the tokens gives the input's gradient and writes x̂ out. A second gives the gradients of the folded
weights, from which those of the layers' and the norm's parameters follow without touching a token again.
"""

import math

import torch
import triton
import triton.language as tl

from fa_modules.core.stages import Projection

from ..arguments import ceil_div
from ..runtime.program import Routine
from ..runtime.script import Script
from . import projection
from .projection import OPERAND_COUNT, Operands, pair_bias_pointers, standardized, widths_of
from .stage import Stage, new_gradients
from .sums import add_column_sums, add_parts, column_sums, new_parts
from .tiles import tile_for, walkers
from .tokens import (
    Strided,
    TokenGrid,
    grid_shape,
    load_tile,
    load_vector,
    pick,
    store_tile,
    strided,
    token_count,
    token_grid,
    token_pointers,
)

UNFOLD_ROWS, UNFOLD_CHANNELS = tl.constexpr(128), tl.constexpr(8)


@triton.jit
def _add_products(
    sums: tl.tuple, grad: tl.tensor, folded: tl.tensor, rows: tl.tensor, W: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    updated = ()
    for chunk in tl.static_range(len(sums)):
        weight = load_tile(folded, rows, W.rows, chunk * T.channels + tl.arange(0, T.channels), W.channels)
        updated += (tl.dot(grad, weight, sums[chunk]),)
    return updated


@triton.jit
def _load_x_hat(
    pointers: tl.tensor, exists: tl.tensor, channels: tl.tensor, mean: tl.tensor, rstd: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    values = tl.load(pointers + channels[None, :], mask=exists[:, None] & (channels[None, :] < W.channels), other=0.0)
    return standardized(values.to(tl.float32), mean, rstd)


@triton.jit
def projection_input_grad(
    x: Strided,
    statistics: tl.tensor,
    folded: tl.tensor,
    grads: tl.tuple,
    grad_x: Strided,
    x_hats: tl.tensor,
    head_grads: tl.tensor,
    grid: TokenGrid,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Also fills what `projection_weight_grad` reads: `x_hats`, and `head_grads`, the pair bias's gradient by token."""
    tokens = tl.program_id(0) * T.tokens + tl.arange(0, T.tokens)
    count = token_count(grid)
    exists = tokens < count
    chunks: tl.constexpr = (W.channels + T.channels - 1) // T.channels

    grad_x_hat = ()
    for _ in tl.static_range(chunks):
        grad_x_hat += (tl.zeros([T.tokens, T.channels], tl.float32),)
    if W.heads:
        heads = tl.arange(0, W.padded_heads)
        pointers, inside = pair_bias_pointers(grads[len(grads) - 1], grid, tokens, W)
        head_grad = tl.load(pointers, mask=inside, other=0.0)
        store_tile(head_grads, tokens, count, heads, W.padded_heads, head_grad)
        grad_x_hat = _add_products(grad_x_hat, head_grad, folded, W.wide_layers * W.features + heads, W, T)
    if W.wide_layers:
        steps: tl.constexpr = (W.features + T.features - 1) // T.features
        for step in tl.range(W.wide_layers * steps, num_stages=T.stages):
            layer = step // steps
            features = step % steps * T.features + tl.arange(0, T.features)
            grad = load_tile(pick(grads, layer), tokens, count, features, W.features)
            grad_x_hat = _add_products(grad_x_hat, grad, folded, layer * W.features + features, W, T)

    # The norm's backward: dx = rstd (dx̂ − mean(dx̂) − x̂ mean(dx̂ x̂)).
    mean = load_vector(statistics, tokens, count)
    rstd = load_vector(statistics + count, tokens, count)
    source, target = token_pointers(x, grid, tokens), token_pointers(grad_x, grid, tokens)
    along_ones, along_x_hat = tl.zeros([T.tokens], tl.float32), tl.zeros([T.tokens], tl.float32)
    for chunk in tl.static_range(chunks):
        channels = chunk * T.channels + tl.arange(0, T.channels)
        x_hat = _load_x_hat(source, exists, channels, mean, rstd, W)
        store_tile(x_hats, tokens, count, channels, W.channels, x_hat)
        along_ones += tl.sum(grad_x_hat[chunk], 1) / W.channels
        along_x_hat += tl.sum(grad_x_hat[chunk] * x_hat, 1) / W.channels
    for chunk in tl.static_range(chunks - 1, -1, -1):
        channels = chunk * T.channels + tl.arange(0, T.channels)
        if chunk < chunks - 1:  # registers hold one chunk of x̂, and the cache still has the others
            x_hat = _load_x_hat(source, exists, channels, mean, rstd, W)
        result = (grad_x_hat[chunk] - along_ones[:, None] - x_hat * along_x_hat[:, None]) * rstd[:, None]
        inside = exists[:, None] & (channels[None, :] < W.channels)
        tl.store(target + channels[None, :], result.to(grad_x.data.dtype.element_ty), mask=inside)


@triton.jit
def _sum_over_tokens(
    grad: tl.tensor,
    x_hats: tl.tensor,
    parts: tl.tuple,
    count: tl.tensor,
    features: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """This program's part of `grad.T @ x̂` and `grad.sum(0)`, for some features of one layer."""
    channels = tl.arange(0, W.padded_channels)
    products = tl.zeros([features.shape[0], W.padded_channels], tl.float32)
    sums = tl.zeros([features.shape[0], 16], tl.float32)
    for start in tl.range(tl.program_id(1) * T.tokens, count, tl.num_programs(1) * T.tokens, num_stages=T.stages):
        tokens = start + tl.arange(0, T.tokens)
        tile = load_tile(grad, tokens, count, features, WIDTH)
        products = tl.dot(tl.trans(tile), load_tile(x_hats, tokens, count, channels, W.channels), products)
        sums = add_column_sums(tile, sums)
    first_row += tl.program_id(1) * W.rows
    store_tile(parts[0] + first_row * W.channels, features, row_count, channels, W.channels, products)
    tl.store(parts[1] + first_row + features, column_sums(sums), mask=features < row_count)


@triton.jit
def projection_weight_grad(
    grads: tl.tuple,
    head_grads: tl.tensor,
    x_hats: tl.tensor,
    parts: tl.tuple,
    grid: TokenGrid,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Programs that differ only in their features walk over the same tokens together, and so share x̂ in the cache."""
    count = token_count(grid)
    slices: tl.constexpr = (W.features + T.features - 1) // T.features
    job = tl.program_id(0)
    if W.wide_layers:
        if job < W.wide_layers * slices:
            layer = job // slices
            features = job % slices * T.features + tl.arange(0, T.features)
            grad = pick(grads, layer)
            _sum_over_tokens(grad, x_hats, parts, count, features, layer * W.features, W.features, W.features, W, T)
    if W.heads:
        if job == W.wide_layers * slices:
            heads, first_row = tl.arange(0, W.padded_heads), W.wide_layers * W.features
            _sum_over_tokens(head_grads, x_hats, parts, count, heads, first_row, W.heads, W.padded_heads, W, T)


@triton.jit
def unfold_norm_grad(
    grad_folded: tl.tensor, grad_folded_bias: tl.tensor, given: Operands, grads: Operands, W: tl.constexpr
) -> None:
    """The backward of `fold_norm`, for a few channels."""
    channels = tl.program_id(0) * UNFOLD_CHANNELS + tl.arange(0, UNFOLD_CHANNELS)
    scale, shift = tl.load(given.norm_weight + channels).to(tl.float32), tl.zeros([UNFOLD_CHANNELS], tl.float32)
    if given.norm_bias is not None:
        shift += tl.load(given.norm_bias + channels)

    grad_scale = tl.zeros([UNFOLD_ROWS, UNFOLD_CHANNELS], tl.float32)
    grad_shift = tl.zeros([UNFOLD_ROWS, UNFOLD_CHANNELS], tl.float32)
    for layer in tl.static_range(len(given.weights)):
        count = W.features if layer < W.wide_layers else W.heads
        for first in range(0, count, UNFOLD_ROWS):
            rows = first + tl.arange(0, UNFOLD_ROWS)
            grad = load_tile(grad_folded + layer * W.features * W.channels, rows, count, channels, W.channels)
            grad_bias = load_vector(grad_folded_bias + layer * W.features, rows, count)
            weight = load_tile(given.weights[layer], rows, count, channels, W.channels).to(tl.float32)
            grad_scale += grad * weight
            grad_shift += grad_bias[:, None] * weight
            grad_weight = grad * scale[None, :] + grad_bias[:, None] * shift[None, :]
            store_tile(grads.weights[layer], rows, count, channels, W.channels, grad_weight)
            if grads.biases[layer] is not None:
                tl.store(grads.biases[layer] + rows, grad_bias, mask=(tl.program_id(0) == 0) & (rows < count))

    tl.store(grads.norm_weight + channels, tl.sum(grad_scale, 0))
    if grads.norm_bias is not None:
        tl.store(grads.norm_bias + channels, tl.sum(grad_shift, 0))


def _write(script: Script, settings: Projection) -> None:
    given = Operands.of(script.given)
    folded, statistics, *output_grads = script.given[OPERAND_COUNT:]
    grads = Operands.of([*new_gradients(script, script.given[: OPERAND_COUNT - 1]), None])
    widths, shape = widths_of(given), grid_shape(given.x.shape[:-1], settings.transposed)
    count, grid, take = math.prod(shape), token_grid(shape), script.scratch.take

    x_hats = take((count, widths.channels), settings.dtype)
    head_grads = take((count, widths.padded_heads), settings.dtype) if widths.heads else None
    x, grad_x = strided(given.x, settings.transposed), strided(grads.x, settings.transposed)
    tile = tile_for("input_grad", script.device, widths.channels, widths.features)
    arguments = (x, statistics, folded, tuple(output_grads), grad_x, x_hats, head_grads, grid, widths, tile)
    script.launch(projection_input_grad, (ceil_div(count, tile.tokens),), *arguments, **tile.options)

    tile = tile_for("weight_grad", script.device, widths.channels, widths.features)
    jobs = widths.wide_layers * ceil_div(widths.features, tile.features) + (widths.heads > 0)
    part_count = walkers(script.device, tile, count, jobs)
    totals = take(folded.shape, torch.float32), take((widths.rows,), torch.float32)
    parts = tuple(new_parts(script, part_count, total) for total in totals)
    script.launch(
        projection_weight_grad,
        (jobs, part_count),
        *(tuple(output_grads), head_grads, x_hats, parts, grid, widths, tile),
        **tile.options,
    )
    add_parts(script, parts, totals)

    parameters = (operands._replace(x=None, mask=None) for operands in (given, grads))
    programs = (widths.channels // UNFOLD_CHANNELS.value,)
    script.launch(unfold_norm_grad, programs, *totals, *parameters, widths, num_warps=4)


STAGE = Stage(Routine(projection.prepare, projection.write), Routine(projection.prepare, _write), projection.results)
