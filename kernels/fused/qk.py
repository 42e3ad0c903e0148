"""The norm and the rotary embedding of q and k, in one kernel each way.

A program takes a few tokens of q or of k, computes their angles once, and walks over the heads. It holds each head as
two halves, since the embedding pairs channel i with channel i + head_dim / 2.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fa_modules.core.stages import QueryKey

from ..arguments import ALIGNMENT, ceil_div, next_power_of_two, read_size
from ..host.alignment import as_written
from ..runtime.program import Routine, Tensors
from ..runtime.script import Script
from .stage import Layouts, Stage, new_gradients
from .sums import add_parts, new_parts


class Side(NamedTuple):
    """The queries or the keys, as contiguous `[tokens, heads, head_dim]`."""

    x: Any
    weight: Any
    bias: Any
    result: Any  # the output in the forward pass, and the gradient of x in the backward pass
    tokens: int  # multiplied by ALIGNMENT
    eps: float
    grad: Any = None
    weight_parts: Any = None  # [programs, head_dim]
    bias_parts: Any = None


class Angles(NamedTuple):
    log2_ratio: float  # of each pair's frequency to the one before
    positions: Any  # one for each token, or None to count from 0 in each sequence
    length: int  # multiplied by ALIGNMENT


class QueryKeyLayout(NamedTuple):
    half: int
    padded_half: int
    q_heads: int
    k_heads: int
    centres: bool  # a layer norm, and not an RMS norm
    rotates: bool
    tokens: int  # in a program
    heads: int  # in a step
    stages: int


class QueryKeyTile(NamedTuple):
    pairs: int  # of channels in one step
    heads: int
    warps: int
    stages: int


TILE = QueryKeyTile(512, 1, 4, 3)  # small steps keep many programs resident


@triton.jit
def _locate(side: Side, tile: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """A program's tokens, which of them exist, and the pairs of channels, over the axes `[tokens, heads, pairs]`."""
    tokens = (tile * L.tokens + tl.arange(0, L.tokens))[:, None, None]
    return tokens, tokens < read_size(side.tokens), tl.arange(0, L.padded_half)[None, None, :]


@triton.jit
def _first_halves(
    tokens: tl.tensor, exists: tl.tensor, first_head: tl.tensor, pairs: tl.tensor, HEADS: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """The offsets of one step's heads, and which lie inside the tensor."""
    heads = first_head + tl.arange(0, L.heads)[None, :, None]
    return (tokens.to(tl.int64) * HEADS + heads) * (2 * L.half) + pairs, exists & (heads < HEADS) & (pairs < L.half)


@triton.jit
def _cos_and_sin(angles: Angles, tokens: tl.tensor, exists: tl.tensor, pairs: tl.tensor, L: tl.constexpr) -> tl.tuple:
    if angles.positions is None:
        positions = tokens % read_size(angles.length)
    else:
        positions = tl.load(angles.positions + tokens, mask=exists, other=0)
    angle = positions.to(tl.float32) * tl.exp2(pairs * angles.log2_ratio)
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def _load_halves(pointers: tl.tensor, inside: tl.tensor, L: tl.constexpr) -> tl.tuple:
    first, second = tl.load(pointers, mask=inside, other=0.0), tl.load(pointers + L.half, mask=inside, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_halves(pointers: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor, L: tl.constexpr) -> None:
    tl.store(pointers, first.to(pointers.dtype.element_ty), mask=inside)
    tl.store(pointers + L.half, second.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def _head_mean(pair_sums: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.sum(pair_sums, 2, keep_dims=True) * (0.5 / L.half)


@triton.jit
def _standardize(first: tl.tensor, second: tl.tensor, inside: tl.tensor, eps: tl.tensor, L: tl.constexpr) -> tl.tuple:
    if L.centres:
        mean = _head_mean(first + second, L)
        first, second = tl.where(inside, first - mean, 0.0), tl.where(inside, second - mean, 0.0)
    rstd = tl.rsqrt(_head_mean(first * first + second * second, L) + eps)
    return first * rstd, second * rstd, rstd


@triton.jit
def _forward(side: Side, angles: Angles, tile: tl.tensor, HEADS: tl.constexpr, L: tl.constexpr) -> None:
    tokens, exists, pairs = _locate(side, tile, L)
    if L.rotates:
        cos, sin = _cos_and_sin(angles, tokens, exists, pairs, L)
    if side.weight is not None:
        weight = _load_halves(side.weight + pairs, pairs < L.half, L)
    if side.bias is not None:
        bias = _load_halves(side.bias + pairs, pairs < L.half, L)

    for first_head in tl.range(0, HEADS, L.heads, num_stages=L.stages):
        offsets, inside = _first_halves(tokens, exists, first_head, pairs, HEADS, L)
        first, second = _load_halves(side.x + offsets, inside, L)
        if side.weight is not None:
            first, second, _rstd = _standardize(first, second, inside, side.eps, L)
            first, second = first * weight[0], second * weight[1]
        if side.bias is not None:
            first, second = first + bias[0], second + bias[1]
        if L.rotates:
            first, second = first * cos - second * sin, second * cos + first * sin
        _store_halves(side.result + offsets, first, second, inside, L)


@triton.jit
def _store_part(target: tl.tensor, first: tl.tensor, second: tl.tensor, L: tl.constexpr) -> None:
    pairs = tl.arange(0, L.padded_half)
    _store_halves(target + pairs, tl.sum(tl.sum(first, 0), 0), tl.sum(tl.sum(second, 0), 0), pairs < L.half, L)


@triton.jit
def _backward(side: Side, angles: Angles, tile: tl.tensor, HEADS: tl.constexpr, L: tl.constexpr) -> None:
    tokens, exists, pairs = _locate(side, tile, L)
    if L.rotates:
        cos, sin = _cos_and_sin(angles, tokens, exists, pairs, L)
    if side.weight is not None:
        weight = _load_halves(side.weight + pairs, pairs < L.half, L)
    zeros = tl.zeros([L.tokens, L.heads, L.padded_half], tl.float32)
    grad_weight, grad_bias = (zeros, zeros), (zeros, zeros)

    for first_head in tl.range(0, HEADS, L.heads, num_stages=L.stages):
        offsets, inside = _first_halves(tokens, exists, first_head, pairs, HEADS, L)
        first, second = _load_halves(side.grad + offsets, inside, L)
        if L.rotates:
            first, second = first * cos + second * sin, second * cos - first * sin
        if side.weight is not None:
            x_first, x_second = _load_halves(side.x + offsets, inside, L)
            x_first, x_second, rstd = _standardize(x_first, x_second, inside, side.eps, L)
            grad_weight = (grad_weight[0] + first * x_first, grad_weight[1] + second * x_second)
            if side.bias is not None:
                grad_bias = (grad_bias[0] + first, grad_bias[1] + second)
            first, second = first * weight[0], second * weight[1]
            along_x = _head_mean(first * x_first + second * x_second, L)
            if L.centres:
                along_ones = _head_mean(first + second, L)
                first, second = first - along_ones, second - along_ones
            first, second = (first - x_first * along_x) * rstd, (second - x_second * along_x) * rstd
        _store_halves(side.result + offsets, first, second, inside, L)

    if side.weight is not None:
        _store_part(side.weight_parts + tile.to(tl.int64) * 2 * L.half, grad_weight[0], grad_weight[1], L)
    if side.bias is not None:
        _store_part(side.bias_parts + tile.to(tl.int64) * 2 * L.half, grad_bias[0], grad_bias[1], L)


@triton.jit
def norm_and_rotate(q: Side, k: Side, angles: Angles, L: tl.constexpr) -> None:
    tile, q_tiles = tl.program_id(0), tl.cdiv(read_size(q.tokens), L.tokens)
    if tile < q_tiles:
        _forward(q, angles, tile, L.q_heads, L)
    else:
        _forward(k, angles, tile - q_tiles, L.k_heads, L)


@triton.jit
def norm_and_rotate_grad(q: Side, k: Side, angles: Angles, L: tl.constexpr) -> None:
    tile, q_tiles = tl.program_id(0), tl.cdiv(read_size(q.tokens), L.tokens)
    if tile < q_tiles:
        _backward(q, angles, tile, L.q_heads, L)
    else:
        _backward(k, angles, tile - q_tiles, L.k_heads, L)


def _prepare(tensors: Tensors, settings: QueryKey) -> Tensors:
    """q and k, their norms' weights, their norms' biases and the positions; then any gradients."""
    return [x if x is None else as_written(x) for x in tensors]


def _results(tensors: Tensors, settings: QueryKey) -> Layouts:
    return [(tuple(x.shape), x.dtype) for x in tensors[:2]]


def _layout(script: Script, settings: QueryKey) -> QueryKeyLayout:
    q, k = script.given[:2]
    half = q.shape[-1] // 2
    padded_half = next_power_of_two(half)
    tokens = max(1, TILE.pairs // (TILE.heads * padded_half))
    heads, rotates = (q.shape[-2], k.shape[-2]), bool(settings.rotary_base)
    return QueryKeyLayout(half, padded_half, *heads, settings.centres, rotates, tokens, TILE.heads, TILE.stages)


def _sides(script: Script, settings: QueryKey, results: Sequence[Any]) -> list[Side]:
    given = script.given
    rows = zip(given[:2], given[2:4], given[4:6], results, strict=True)
    return [
        Side(x, weight, bias, result, math.prod(x.shape[:-2]) * ALIGNMENT, settings.eps)
        for x, weight, bias, result in rows
    ]


def _angles(script: Script, settings: QueryKey) -> Angles:
    length, _, head_dim = script.given[0].shape[-3:]
    return Angles(-2 * math.log2(settings.rotary_base or 1) / head_dim, script.given[6], length * ALIGNMENT)


def _programs(side: Side, layout: QueryKeyLayout) -> int:
    return ceil_div(side.tokens // ALIGNMENT, layout.tokens)


def _write(script: Script, settings: QueryKey) -> None:
    q, k = _sides(script, settings, [script.result(*result) for result in _results(script.given, settings)])
    layout = _layout(script, settings)
    programs = (_programs(q, layout) + _programs(k, layout),)
    script.launch(norm_and_rotate, programs, q, k, _angles(script, settings), layout, num_warps=TILE.warps)


def _write_grad(script: Script, settings: QueryKey) -> None:
    grads = new_gradients(script, script.given[:6])
    layout = _layout(script, settings)
    q, k = (
        side._replace(
            grad=grad_out,
            weight_parts=new_parts(script, _programs(side, layout), side.weight),
            bias_parts=new_parts(script, _programs(side, layout), side.bias),
        )
        for side, grad_out in zip(_sides(script, settings, grads[:2]), script.given[7:], strict=True)
    )
    programs = (_programs(q, layout) + _programs(k, layout),)
    angles = _angles(script, settings)
    script.launch(norm_and_rotate_grad, programs, q, k, angles, layout, num_warps=TILE.warps)
    if q.weight is not None:
        add_parts(script, (q.weight_parts, k.weight_parts, q.bias_parts, k.bias_parts), grads[2:])


STAGE = Stage(Routine(_prepare, _write), Routine(_prepare, _write_grad), _results)
