"""The gate and the output projection, `linear(sigmoid(gate) * attended)`, in one pass each way."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fa_modules.core.stages import Gate

from ..arguments import ceil_div
from ..host.alignment import as_written
from ..runtime import flat
from ..runtime.program import Routine, Tensors
from ..runtime.script import Script
from .stage import Layouts, Stage, new_gradients
from .sums import add_column_sums, add_parts, column_sums, new_parts
from .tiles import padded, tile_for, walkers
from .tokens import (
    Strided,
    TokenGrid,
    grid_shape,
    load_tile,
    load_vector,
    readable_tokens,
    store_tile,
    strided,
    token_count,
    token_grid,
    token_pointers,
)

LOG2_E = tl.constexpr(math.log2(math.e))


class GateWidths(NamedTuple):
    channels: int
    padded_channels: int
    features: int


def _widths_of(weight: Any) -> GateWidths:
    channels, features = weight.shape
    return GateWidths(channels, padded(channels), features)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In a third of the instructions of `tl.sigmoid`, whose exponential and division both guard their range."""
    root = tl.rsqrt(1 + tl.exp2(x.to(tl.float32) * -LOG2_E))
    return root * root


@triton.jit
def gate_and_project(
    attended: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: Strided,
    grid: TokenGrid,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * T.tokens + tl.arange(0, T.tokens)
    count = token_count(grid)
    channels = tl.arange(0, W.padded_channels)
    result = tl.zeros([T.tokens, W.padded_channels], tl.float32)
    for start in tl.range(0, W.features, T.features, num_stages=T.stages):
        features = start + tl.arange(0, T.features)
        opening = _sigmoid(load_tile(gate, tokens, count, features, W.features))
        gated = opening * load_tile(attended, tokens, count, features, W.features)
        weights = load_tile(weight, channels, W.channels, features, W.features)
        result = tl.dot(gated.to(weights.dtype), tl.trans(weights), result)
    if bias is not None:
        result += load_vector(bias, channels, W.channels)[None, :]
    inside = (tokens[:, None] < count) & (channels[None, :] < W.channels)
    tl.store(token_pointers(out, grid, tokens) + channels[None, :], result.to(out.data.dtype.element_ty), mask=inside)


@triton.jit
def gate_and_project_grad(
    attended: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    grad_out: Strided,
    grad_attended: tl.tensor,
    grad_gate: tl.tensor,
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    grid: TokenGrid,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A program keeps some features' weights and the sums of their gradient, and walks over its share of the tokens."""
    count = token_count(grid)
    channels = tl.arange(0, W.padded_channels)
    features = tl.program_id(0) * T.features + tl.arange(0, T.features)
    dtype: tl.constexpr = gate.dtype.element_ty
    weights = load_tile(weight, channels, W.channels, features, W.features).to(dtype)

    grad_weight = tl.zeros([W.padded_channels, T.features], tl.float32)
    grad_bias = tl.zeros([W.padded_channels, 16], tl.float32)
    for start in tl.range(tl.program_id(1) * T.tokens, count, tl.num_programs(1) * T.tokens, num_stages=T.stages):
        tokens = start + tl.arange(0, T.tokens)
        inside = (tokens[:, None] < count) & (channels[None, :] < W.channels)
        grad = tl.load(token_pointers(grad_out, grid, tokens) + channels[None, :], mask=inside, other=0.0)
        opening = _sigmoid(load_tile(gate, tokens, count, features, W.features))
        gated = opening * load_tile(attended, tokens, count, features, W.features)
        if bias_parts is not None:
            grad_bias = add_column_sums(grad, grad_bias)
        grad_weight = tl.dot(tl.trans(grad), gated.to(dtype), grad_weight)
        grad_gated = tl.dot(grad, weights)
        store_tile(grad_attended, tokens, count, features, W.features, grad_gated * opening)
        store_tile(grad_gate, tokens, count, features, W.features, grad_gated * (gated - gated * opening))

    part = tl.program_id(1)
    store_tile(weight_parts + part * W.channels * W.features, channels, W.channels, features, W.features, grad_weight)
    if bias_parts is not None:
        stores = (tl.program_id(0) == 0) & (channels < W.channels)
        tl.store(bias_parts + part * W.channels + channels, column_sums(grad_bias), mask=stores)


def _prepare(tensors: Tensors, settings: Gate) -> Tensors:
    """`attended` and `gate`, both `[*batch, rows, columns, heads, head_dim]`; the layer's weight and bias; None."""
    return [x if x is None else as_written(x) for x in tensors]


def _results(tensors: Tensors, settings: Gate) -> Layouts:
    attended, _, weight = tensors[:3]
    return [((*grid_shape(attended.shape[:-2], settings.transposed), weight.shape[0]), attended.dtype)]


def _write(script: Script, settings: Gate) -> None:
    attended, gate, weight, bias, _ = script.given
    (out,) = (script.result(*result) for result in _results(script.given, settings))
    widths, shape = _widths_of(weight), attended.shape[:-2]
    if weight.dtype != out.dtype:  # every program reads all of it
        original, weight = weight, script.scratch.take(weight.shape, out.dtype)
        flat.copy(script, weight, original)
    tile = tile_for("gate", script.device, widths.channels, widths.features)
    arguments = (attended, gate, weight, bias, strided(out, settings.transposed), token_grid(shape), widths, tile)
    script.launch(gate_and_project, (ceil_div(math.prod(shape), tile.tokens),), *arguments, **tile.options)


def _prepare_grad(tensors: Tensors, settings: Gate) -> Tensors:
    return *_prepare(tensors[:-1], settings), readable_tokens(tensors[-1])


def _write_grad(script: Script, settings: Gate) -> None:
    attended, gate, weight, bias, _, grad_out = script.given
    grad_attended, grad_gate, *grad_layer = new_gradients(script, (attended, gate, weight, bias))
    widths, shape = _widths_of(weight), attended.shape[:-2]
    tile = tile_for("gate_grad", script.device, widths.channels, widths.features)
    jobs = ceil_div(widths.features, tile.features)
    part_count = walkers(script.device, tile, math.prod(shape), jobs)
    parts = [new_parts(script, part_count, total) for total in grad_layer]
    script.launch(
        gate_and_project_grad,
        (jobs, part_count),
        *(attended, gate, weight, strided(grad_out, settings.transposed), grad_attended, grad_gate, *parts),
        *(token_grid(shape), widths, tile),
        **tile.options,
    )
    add_parts(script, parts, grad_layer)


STAGE = Stage(Routine(_prepare, _write), Routine(_prepare_grad, _write_grad), _results)
