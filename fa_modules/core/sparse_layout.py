"""How a block-sparse mask is laid out in `Inputs.sparse_mask`, an int32 `[*batch, heads, 1, words]`.

The score matrix is cut into Q x K blocks of BLOCK x BLOCK. Each row of the tensor holds, in this order:

1. The queries' table, `[Q, 1 + 2 * K]`. For each block of queries: how many blocks of keys it sees any of; K slots
   that begin with those blocks' indices, in rising order; and the states of all K blocks.
2. The keys' table, `[K, 1 + 2 * Q]`, which is the same the other way round.
3. Padding, up to a multiple of 4 words.
4. Bit blocks, `[n, 2, BLOCK, BLOCK / 32]`: a row of bits for each query, and then one for each key.

A state is FULL, or else the index of a bit block. Bit block 0 is all zeros, and serves every hidden block.
"""

BLOCK = 128
FULL = -1
