"""How a block-sparse mask is laid out in `Inputs.sparse_mask`, an int32 `[*batch, heads, 1, words]`.

The score matrix is cut into Q x K blocks of BLOCK x BLOCK. Each row of the tensor holds, in this order:

1. The queries' table, `[Q, 1 + 2 * K]`. For each block of queries: how many blocks of keys it sees any of; K slots
   that begin with those blocks' indices, in rising order; and the states of all K blocks.
2. The keys' table, `[K, 1 + 2 * Q]`, which is the same the other way round.
3. Padding, up to a multiple of 4 words.
4. Bit blocks, `[n, 2, BLOCK, BLOCK / 32]`: a row of bits for each query, and then one for each key.

A state is FULL, or else the index of a bit block. Bit block 0 is all zeros, and serves every hidden block.
"""

import torch
from torch import Tensor

BLOCK = 128
FULL = -1
HIDDEN = 0
ROW_WORDS = BLOCK // 32  # the bits of one query or key
BIT_BLOCK_WORDS = 2 * BLOCK * ROW_WORDS


def block_count(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def table_words(q_len: int, k_len: int) -> int:
    """Both tables and their padding: where the bit blocks begin."""
    query_blocks, key_blocks = block_count(q_len), block_count(k_len)
    return (query_blocks * (1 + 2 * key_blocks) + key_blocks * (1 + 2 * query_blocks) + 3) // 4 * 4


def block_states(words: Tensor, q_len: int, k_len: int) -> Tensor:
    """`[*batch, heads, Q, K]`."""
    query_blocks, key_blocks = block_count(q_len), block_count(k_len)
    table = words[..., 0, : query_blocks * (1 + 2 * key_blocks)].unflatten(-1, (query_blocks, 1 + 2 * key_blocks))
    return table[..., 1 + key_blocks :]


def dense_rows(words: Tensor, queries: Tensor, q_len: int, k_len: int) -> Tensor:
    """The mask at some positions among the queries, as bool `[*batch, heads, len(queries), k_len]`."""
    states = block_states(words, q_len, k_len).index_select(-2, queries // BLOCK)[..., None]
    within_block = (queries % BLOCK)[:, None, None] * ROW_WORDS + torch.arange(ROW_WORDS, device=words.device)
    places = table_words(q_len, k_len) + states.clamp(min=0).long() * BIT_BLOCK_WORDS + within_block
    bits = words[..., 0, :].gather(-1, places.flatten(-3)).reshape(places.shape)
    bits = torch.where(states == FULL, ~0, bits).flatten(-2)
    bit_values = 1 << torch.arange(32, dtype=torch.int32, device=words.device)
    return ((bits[..., None] & bit_values) != 0).flatten(-2)[..., :k_len]
