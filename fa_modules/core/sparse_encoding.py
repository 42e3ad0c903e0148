"""Writes a mask in the form that `sparse_layout` describes, in plain PyTorch and a piece at a time.

A *plane* is the `[q_len, k_len]` mask of one sample and head.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_modules.core.sparse_layout import BIT_BLOCK_WORDS, BLOCK, FULL, HIDDEN, block_count, table_words

# From ranges of planes, queries and keys to that piece of the mask, as bool `[planes, queries, keys]`.
ReadPiece = Callable[[slice, slice, slice], Tensor]

# Of a piece. A mask function may hold several int64 values for each pair, so 1024 blocks can take about 0.5 GiB.
CPU_PIECE_BLOCKS = 128
GPU_PIECE_BLOCKS = 1024


def encode(read: ReadPiece, planes: int, q_len: int, k_len: int, device: torch.device) -> Tensor:
    """int32 `[planes, words]`. It waits for the device, since the number of words depends on the values."""
    # Until `_numbered_by_plane`, a state counts the bit blocks of all pieces.
    states = torch.zeros(planes, block_count(q_len), block_count(k_len), dtype=torch.int32, device=device)
    bit_blocks, count = [states.new_zeros(1, BIT_BLOCK_WORDS)], 1
    for piece in _pieces(states.shape, CPU_PIECE_BLOCKS if device.type == "cpu" else GPU_PIECE_BLOCKS):
        mask = read(piece[0], _positions(piece[1], q_len), _positions(piece[2], k_len))
        blocks = _as_blocks(mask, beyond_the_end=False)
        is_full = _as_blocks(mask, beyond_the_end=True).all(-1).all(-1)
        is_partial = blocks.any(-1).any(-1) & ~is_full
        states[piece].masked_fill_(is_full, FULL)
        if len(partial := blocks[is_partial]):
            distinct, index = _distinct(torch.cat([_packed(partial), _packed(partial.mT)], dim=1))
            states[piece][is_partial] = index + count
            bit_blocks.append(distinct)
            count += len(distinct)

    bits = _numbered_by_plane(states, torch.cat(bit_blocks))
    tables = torch.cat([_table(states), _table(states.mT)], dim=1)
    return torch.cat([F.pad(tables, (0, table_words(q_len, k_len) - tables.shape[1])), bits.flatten(1)], dim=1)


def _pieces(grid: torch.Size, most_blocks: int) -> Iterator[tuple[slice, ...]]:
    """Cuts `[planes, Q, K]`: into whole planes where they fit, else whole rows of blocks, else parts of a row."""
    cuts: list[list[slice]] = []
    for size in reversed(grid):
        cuts.insert(0, [slice(start, min(start + most_blocks, size)) for start in range(0, size, most_blocks)])
        most_blocks = max(most_blocks // max(size, 1), 1)
    return itertools.product(*cuts)


def _positions(blocks: slice, length: int) -> slice:
    return slice(blocks.start * BLOCK, min(blocks.stop * BLOCK, length))


def _as_blocks(mask: Tensor, beyond_the_end: bool) -> Tensor:
    """`[planes, Q, K, BLOCK, BLOCK]`."""
    queries, keys = mask.shape[1:]
    if queries % BLOCK or keys % BLOCK:
        mask = F.pad(mask, (0, -keys % BLOCK, 0, -queries % BLOCK), value=beyond_the_end)
    return mask.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)).transpose(2, 3)


def _packed(blocks: Tensor) -> Tensor:
    """Bool `[n, BLOCK, BLOCK]` as int32 `[n, BLOCK * BLOCK / 32]`."""
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=blocks.device)
    as_bytes = (blocks.reshape(len(blocks), -1, 8) * bit_values).sum(-1, dtype=torch.uint8)
    return as_bytes.view(torch.int32)


def _distinct(bit_blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each bit block once, and where to find each of the given ones among those."""
    distinct, index = bit_blocks.view(torch.int64).unique(dim=0, return_inverse=True)  # half as many to compare
    return distinct.contiguous().view(torch.int32), index.int()


def _numbered_by_plane(states: Tensor, bit_blocks: Tensor) -> Tensor:
    """Gives each plane the bit blocks that it uses, as `[planes, n, words]`, and makes `states` count among those."""
    is_partial = states > HIDDEN
    distinct, index = _distinct(bit_blocks)
    uses = is_partial.nonzero()[:, 0] * len(distinct) + index[states[is_partial]]
    uses, use_of_block = uses.unique(return_inverse=True)  # sorted by plane
    plane = uses // len(distinct)
    number = 1 + torch.arange(len(uses), device=states.device) - torch.searchsorted(plane, plane)
    states[is_partial] = number[use_of_block].int()

    by_plane = states.new_zeros(len(states), 1 + (int(number.max()) if len(number) else 0), BIT_BLOCK_WORDS)
    by_plane[plane, number] = distinct[uses % len(distinct)]
    return by_plane


def _table(states: Tensor) -> Tensor:
    """From `[planes, rows, columns]` to the rows' table, `[planes, rows * (1 + 2 * columns)]`."""
    is_hidden = states == HIDDEN
    counts = (~is_hidden).sum(-1, keepdim=True, dtype=torch.int32)
    slots = is_hidden.byte().argsort(dim=-1, stable=True).int()
    return torch.cat([counts, slots, states], dim=-1).flatten(1)
