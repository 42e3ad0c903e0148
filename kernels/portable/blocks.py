"""Blocks of tokens on chip.

An operand block is a tuple of parts (hi alone, or hi and lo), each a tuple of channel chunks. An accumulator is a
tuple of fp32 chunks. `first_channel` moves the chunks along the head, for programs that compute a slice of it.
"""

import triton
import triton.language as tl

from ..arguments import Call, View
from ..parts.centre import load_channels
from ..parts.operands import in_elements, result_at, row_stride, token_at
from ..parts.residual import with_residual
from ..parts.sequences import SeqInfo


@triton.jit
def chunk_channels(first_channel: tl.tensor, INDEX: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    return first_channel + CHANNELS.starts[INDEX] + tl.arange(0, CHANNELS.widths[INDEX])


@triton.jit
def load_block(
    view: View,
    seq: SeqInfo,
    start: tl.tensor,
    seen: tl.tensor,
    first_channel: tl.tensor,
    CHANNELS: tl.constexpr,
    OF_KEYS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Hidden tokens load as zeros, whatever they hold."""
    rows = token_at(view, seq, start, OF_KEYS) + tl.arange(0, seen.shape[0]) * row_stride(view)
    block = ()
    for part in tl.static_range(V.parts):
        chunks = ()
        for index in tl.static_range(len(CHANNELS.widths)):
            channel = chunk_channels(first_channel, index, CHANNELS)
            chunks += (load_channels(rows + part * in_elements(view, view.strides.low), seen, channel, CHANNELS.dim),)
        block += (chunks,)
    return block


@triton.jit
def zero_accumulator(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    chunks = ()
    for index in tl.static_range(len(CHANNELS.widths)):
        chunks += (tl.zeros([ROWS, CHANNELS.widths[index]], tl.float32),)
    return chunks


@triton.jit
def _add_products(total: tl.tensor, left: tl.tuple, right: tl.tuple) -> tl.tensor:
    for index in tl.static_range(len(left)):
        total = tl.dot(left[index], tl.trans(right[index]), total)
    return total


@triton.jit
def contract(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """`left @ right.T`, over all channels."""
    total = tl.zeros([left[0][0].shape[0], right[0][0].shape[0]], tl.float32)
    if len(left) == 2:
        total = _add_products(total, left[1], right[0])
        total = _add_products(total, left[0], right[1])
    return _add_products(total, left[0], right[0])


@triton.jit
def contract_transposed(keys: tl.tuple, queries: tl.tuple) -> tl.tensor:
    """`contract(queries, keys).T` to the bit: the same products, added in the same order."""
    total = tl.zeros([keys[0][0].shape[0], queries[0][0].shape[0]], tl.float32)
    if len(keys) == 2:
        total = _add_products(total, keys[0], queries[1])
        total = _add_products(total, keys[1], queries[0])
    return _add_products(total, keys[0], queries[0])


@triton.jit
def accumulate_parts(total: tl.tuple, weights: tl.tuple, block: tl.tuple) -> tl.tuple:
    """`total + weights @ block`, for weights that are already rounded, or cut into hi and lo."""
    chunks = ()
    for index in tl.static_range(len(total)):
        if len(block) == 2:
            small = tl.dot(weights[0], block[1][index], tl.dot(weights[1], block[0][index]))
            # Tensor cores truncate as they accumulate, so the running sum stays outside them.
            chunks += (total[index] + tl.dot(weights[0], block[0][index], small),)
        else:
            chunks += (tl.dot(weights[0], block[0][index], total[index]),)
    return chunks


@triton.jit
def accumulate(total: tl.tuple, weights: tl.tensor, block: tl.tuple) -> tl.tuple:
    """`total + weights @ block`."""
    high = weights.to(block[0][0].dtype)
    parts = (high,) if len(block) == 1 else (high, (weights - high.to(tl.float32)).to(high.dtype))
    return accumulate_parts(total, parts, block)


@triton.jit
def load_output(
    call: Call, out: tl.tensor, seq: SeqInfo, rows: tl.tensor, seen: tl.tensor, channel: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    inside = seen[:, None] & (channel[None, :] < V.v.dim)
    chunk = tl.load(result_at(out, seq, rows, V.v.dim, False)[:, None] + channel[None, :], mask=inside, other=0.0)
    if V.residual:
        residuals = result_at(call.residual, seq, rows, V.v.dim, False)[:, None] + channel[None, :]
        chunk = with_residual(chunk, tl.load(residuals, mask=inside, other=0))
    return chunk


@triton.jit
def store_result(
    result: tl.tensor,
    seq: SeqInfo,
    positions: tl.tensor,
    chunks: tl.tuple,
    first_channel: tl.tensor,
    CHANNELS: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    rows = result_at(result, seq, positions, CHANNELS.dim, OF_KEYS)[:, None]
    exists = positions[:, None] < (seq.keys.length if OF_KEYS else seq.queries.length)
    for index in tl.static_range(len(chunks)):
        channel = chunk_channels(first_channel, index, CHANNELS)[None, :]
        tl.store(rows + channel, chunks[index].to(result.dtype.element_ty), mask=exists & (channel < CHANNELS.dim))
