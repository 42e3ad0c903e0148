"""Reading a block-sparse mask, whose layout `core/sparse_layout.py` gives. No tile is larger than its blocks."""

import triton
import triton.language as tl

from fa_modules.core import sparse_layout

from ..arguments import Call
from .operands import matrix_at
from .sequences import SeqInfo

BLOCK = tl.constexpr(sparse_layout.BLOCK)
FULL = tl.constexpr(sparse_layout.FULL)
_ROW_WORDS = tl.constexpr(sparse_layout.BLOCK // 32)


@triton.jit
def _block_counts(seq: SeqInfo) -> tl.tuple:
    return (seq.sizes.q_len + (BLOCK - 1)) // BLOCK, (seq.sizes.k_len + (BLOCK - 1)) // BLOCK


@triton.jit
def table_row(call: Call, seq: SeqInfo, start: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    """The row of the queries' table, or of the keys', for the block that holds position `start`."""
    query_blocks, key_blocks = _block_counts(seq)
    if OF_KEYS:
        offset = query_blocks * (1 + 2 * key_blocks) + start // BLOCK * (1 + 2 * query_blocks)
    else:
        offset = start // BLOCK * (1 + 2 * key_blocks)
    return matrix_at(call.sparse_mask, seq, seq.head) + offset


@triton.jit
def listed_before(blocks: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many of the `count` rising indices at `blocks` lie below `limit`."""
    low = tl.cast(0, tl.int32)
    high = count
    while low < high:
        middle = (low + high) // 2
        is_below = tl.load(blocks + middle) < limit
        low = tl.where(is_below, middle + 1, low)
        high = tl.where(is_below, high, middle)
    return low


@triton.jit
def _bit_rows(call: Call, seq: SeqInfo, state: tl.tensor, positions: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    query_blocks, key_blocks = _block_counts(seq)
    tables = (query_blocks + key_blocks + 4 * query_blocks * key_blocks + 3) // 4 * 4
    side = (2 * state.to(tl.int64) + OF_KEYS) * (BLOCK * _ROW_WORDS)
    return matrix_at(call.sparse_mask, seq, seq.head) + tables + side + (positions & (BLOCK - 1)) * _ROW_WORDS


@triton.jit
def hide_sparse(
    logits: tl.tensor,
    call: Call,
    seq: SeqInfo,
    starts: tl.tuple,
    steps: tl.tuple,
    OF_KEYS: tl.constexpr,
) -> tl.tensor:
    """-inf where the mask hides the pair. The tile's rows are queries, or keys if `OF_KEYS`.

    Its rows lie at `starts[0] + steps[0]` and its columns at `starts[1] + steps[1]`.
    """
    other_blocks = _block_counts(seq)[0 if OF_KEYS else 1]
    state = tl.load(table_row(call, seq, starts[0], OF_KEYS) + 1 + other_blocks + starts[1] // BLOCK)
    if state != FULL:
        row_bits = _bit_rows(call, seq, state, starts[0] + steps[0], OF_KEYS) + ((starts[1] & (BLOCK - 1)) >> 5)
        # In a matmul's result, only these two bits of a column depend on the thread. The rest fold into constants.
        by_thread, constant = (steps[1] & 6)[None, :], (steps[1] & ~6)[None, :]
        words = tl.load(row_bits)[:, None]
        if steps[1].shape[0] < 32:
            words >>= starts[1] & 31
        for index in tl.static_range(1, steps[1].shape[0] // 32):
            words = tl.where(constant >> 5 == index, tl.load(row_bits + index)[:, None], words)
        logits = tl.where((words >> by_thread) & (1 << (constant & 31)) != 0, logits, float("-inf"))
    return logits
