"""The pre-pass that turns a plain bool mask into a block-sparse one (`core/sparse_layout.py`), on the device.

Every block has a place for its bits, used or not, so the size follows from the shape and nothing waits for the host.
The result is scratch, and each pass makes it anew: layers share one bool mask, but would each save a quarter of it.
"""

import dataclasses
import math
from typing import Any

import torch
import triton
import triton.language as tl

from fa_modules.core import sparse_layout
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.sparse_layout import block_count, table_words

from ..arguments import ALIGNMENT, View, ceil_div, view_of
from ..parts.mask_rules import MaskRules, mask_rules, reach, read_rules
from ..parts.sparse import BLOCK, FULL
from ..runtime.buffers import contiguous_strides
from ..runtime.script import Script

_HIDDEN = tl.constexpr(sparse_layout.HIDDEN)
_ROW_BYTES = tl.constexpr(sparse_layout.BLOCK // 8)
_BIT_BLOCK_WORDS = tl.constexpr(sparse_layout.BIT_BLOCK_WORDS)
_STATES_AT_ONCE = 256

LEAST_LENGTH = sparse_layout.BLOCK  # a walk over blocks visits whole ones
LEAST_SCORES = 2**25  # below it, two more launches cost the host what the GPU could gain
_WIDEST_HEAD = 256  # the kernels for wider ones take only a bool mask


@triton.jit
def _plane_at(words: tl.tensor, plane: tl.tensor, query_blocks: tl.tensor, key_blocks: tl.tensor) -> tl.tuple:
    """Where the queries' table, the keys' table and the bit blocks of one sample and head begin."""
    blocks = query_blocks.to(tl.int64) * key_blocks
    tables = (query_blocks + key_blocks + 4 * blocks + 3) // 4 * 4
    start = words + plane * (tables + (1 + blocks) * _BIT_BLOCK_WORDS)
    return start, start + query_blocks + 2 * blocks, start + tables


@triton.jit
def _store_bits(words: tl.tensor, ones: tl.tensor) -> None:
    """Packs each row of a block of 0 and 1. A matmul adds eight of them into a byte, with no sums across threads."""
    steps, places = tl.arange(0, BLOCK)[:, None], tl.arange(0, _ROW_BYTES)[None, :]
    bit_values = tl.where(steps // 8 == places, 1 << (steps & 7), 0).to(tl.float16)
    packed = tl.dot(ones, bit_values).to(tl.int32).to(tl.uint8)
    tl.store(words.to(tl.pointer_type(tl.uint8)) + steps * _ROW_BYTES + places, packed)


@triton.jit(do_not_specialize=["inner", "heads", "q_len", "k_len"])
def classify_blocks(
    mask: View,
    words: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    padded_k_len: tl.tensor,
    rules: MaskRules,
) -> None:
    """One program for each block: writes its state into both tables and, if it is partial, its bits.

    A block that the causal mask or the window hides is not read, and is hidden here too.
    """
    query_blocks, key_blocks = tl.cdiv(q_len, BLOCK), tl.cdiv(k_len, BLOCK)
    plane = (tl.program_id(0) // (query_blocks * key_blocks)).to(tl.int64)
    block = tl.program_id(0) % (query_blocks * key_blocks)
    query_block, key_block = block // key_blocks, block % key_blocks
    steps = tl.arange(0, BLOCK)
    queries, keys = (query_block * BLOCK + steps)[:, None], (key_block * BLOCK + steps)[None, :]

    sample = plane // heads
    start = (
        sample // inner * mask.strides.outer + sample % inner * mask.strides.inner + plane % heads * mask.strides.head
    )
    pointers = mask.data + start + queries.to(tl.int64) * mask.strides.row + keys
    rules, tile = read_rules(rules), (query_block * BLOCK, query_block * BLOCK + BLOCK)
    low, high, _, _ = reach(rules, (k_len - q_len) * rules.bottom_right, tile, (0, k_len), False)
    in_reach = (low < key_block * BLOCK + BLOCK) & (high > key_block * BLOCK)
    # Rows are padded with zeros to 16 bytes, and a bound that is known to be aligned keeps the loads wide.
    exists = (queries < q_len) & (keys < padded_k_len)
    sees = tl.load(pointers, mask=exists & in_reach, other=0) != 0
    visible = tl.sum(sees.to(tl.int32))
    pairs = tl.minimum(q_len - query_block * BLOCK, BLOCK) * tl.minimum(k_len - key_block * BLOCK, BLOCK)
    state = tl.where(visible == pairs, FULL, tl.where(visible == 0, _HIDDEN, 1 + block))

    query_table, key_table, bit_blocks = _plane_at(words, plane, query_blocks, key_blocks)
    tl.store(query_table + query_block * (1 + 2 * key_blocks) + 1 + key_blocks + key_block, state)
    tl.store(key_table + key_block * (1 + 2 * query_blocks) + 1 + query_blocks + query_block, state)
    if block == 0:
        tl.store(bit_blocks + tl.arange(0, _BIT_BLOCK_WORDS), 0)
    if state > _HIDDEN:
        bits = bit_blocks + state.to(tl.int64) * _BIT_BLOCK_WORDS
        ones = tl.where(sees, 1.0, 0.0).to(tl.float16)
        _store_bits(bits, ones)
        _store_bits(bits + _BIT_BLOCK_WORDS // 2, tl.trans(ones))


@triton.jit(do_not_specialize=["query_blocks", "key_blocks"])
def list_blocks(words: tl.tensor, query_blocks: tl.tensor, key_blocks: tl.tensor, STEP: tl.constexpr) -> None:
    """One program for each row of either table: from its states, to its count and its slots."""
    plane = (tl.program_id(0) // (query_blocks + key_blocks)).to(tl.int64)
    index = tl.program_id(0) % (query_blocks + key_blocks)
    query_table, key_table, _ = _plane_at(words, plane, query_blocks, key_blocks)
    if index < query_blocks:
        row, columns = query_table + index * (1 + 2 * key_blocks), key_blocks
    else:
        row, columns = key_table + (index - query_blocks) * (1 + 2 * query_blocks), query_blocks

    count = tl.cast(0, tl.int32)
    for start in range(0, columns, STEP):
        blocks = start + tl.arange(0, STEP)
        is_seen = (tl.load(row + 1 + columns + blocks, mask=blocks < columns, other=_HIDDEN) != _HIDDEN).to(tl.int32)
        seen_before = count + tl.cumsum(is_seen, 0) - is_seen
        # Hidden blocks fill the slots from the end, so that a kernel which reads ahead finds a block that exists.
        slots = tl.where(is_seen != 0, seen_before, columns - 1 - (blocks - seen_before))
        tl.store(row + 1 + slots, blocks, mask=blocks < columns)
        count += tl.sum(is_seen, 0)
    tl.store(row, count)


def _pays(inputs: Inputs) -> bool:
    mask = inputs.mask
    if mask is None or inputs.cu_seqlens_q is not None or mask.stride()[-2] == 0:
        return False
    if max(inputs.q.shape[-1], inputs.v.shape[-1]) > _WIDEST_HEAD:
        return False
    scores = math.prod(inputs.q.shape[:-1]) * inputs.k.shape[-3]
    return min(mask.shape[-2:]) >= LEAST_LENGTH and scores >= LEAST_SCORES


def as_attended(script: Script, inputs: Inputs) -> Inputs:
    """The inputs that the attention kernels get: where it pays, with room for a sparse mask in the bool one's place."""
    mask: Any = inputs.mask
    if not _pays(inputs):
        return inputs
    *leading, q_len, k_len = mask.shape
    planes = [size if stride else 1 for size, stride in zip(leading, mask.stride(), strict=False)]
    bit_blocks = 1 + block_count(q_len) * block_count(k_len)
    shape = (*planes, 1, table_words(q_len, k_len) + bit_blocks * sparse_layout.BIT_BLOCK_WORDS)
    strides = contiguous_strides(shape)
    words = dataclasses.replace(script.scratch.take(shape, torch.int32), strides=strides)
    return inputs._replace(mask=None, sparse_mask=words)


def with_block_lists(script: Script, inputs: Inputs, options: Options) -> Inputs:
    """`as_attended`, and the launches that fill the sparse mask."""
    attended: Any = as_attended(script, inputs)
    mask: Any = inputs.mask
    if attended.mask is mask:
        return inputs
    words, (q_len, k_len) = attended.sparse_mask, mask.shape[-2:]
    planes, (inner, heads) = math.prod(words.shape[:-2]), (1, *words.shape[:-2])[-2:]
    query_blocks, key_blocks = block_count(q_len), block_count(k_len)
    view = view_of(dataclasses.replace(mask, dtype=torch.int8), tokens=False)
    sizes = inner, heads, q_len, k_len, ceil_div(k_len, ALIGNMENT) * ALIGNMENT, mask_rules(options, q_len, k_len)
    script.launch(classify_blocks, (planes * query_blocks * key_blocks,), view, words, *sizes, num_warps=8)
    script.launch(
        list_blocks, (planes * (query_blocks + key_blocks),), words, query_blocks, key_blocks, _STATES_AT_ONCE
    )
    return attended
