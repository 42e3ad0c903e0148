"""Random masks with every kind of block in them."""

import torch

from fa_modules.core.sparse_layout import BLOCK


def random_pattern(*shape, generator=None, device="cpu", shares=(0.35, 0.3)):
    """Bool `[..., q_len, k_len]`. `shares` of its blocks are hidden and full, and the rest have random densities."""
    *leading, q_len, k_len = shape
    kinds = torch.rand(*leading, -(-q_len // BLOCK), -(-k_len // BLOCK), generator=generator, device=device)
    hidden, full = shares
    densities = (kinds - hidden) / max(1 - hidden - full, 1e-9)
    densities = densities.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :q_len, :k_len]
    return torch.rand(shape, generator=generator, device=device) < densities


def assert_describes(words, dense):
    """Reads `[..., 1, words]` as the kernels would, block by block, and compares with the mask."""
    assert words.dtype == torch.int32 and words.shape[-1] % 4 == 0 and words.shape[:-1] == (*dense.shape[:-2], 1)
    counts = [-(-length // BLOCK) for length in dense.shape[-2:]]
    sizes = [rows * (1 + 2 * columns) for rows, columns in (counts, counts[::-1])]
    for row, plane in zip(words.flatten(0, -2).cpu(), dense.flatten(0, -3).cpu(), strict=True):
        bits = (row[-(-sum(sizes) // 4) * 4 :].view(-1, 2, BLOCK, 4, 1) >> torch.arange(32)).flatten(-2) & 1 == 1
        assert not bits[0].any()
        for side, (table, mask) in enumerate(zip(row[: sum(sizes)].split(sizes), (plane, plane.T), strict=True)):
            columns = counts[1 - side]
            for index, (count, *rest) in enumerate(table.view(counts[side], 1 + 2 * columns).tolist()):
                blocks = mask[index * BLOCK : (index + 1) * BLOCK].split(BLOCK, dim=1)[:columns]
                assert rest[:count] == [column for column, block in enumerate(blocks) if block.any()]
                for state, block in zip(rest[columns:], blocks, strict=True):
                    assert (state == -1) == block.all() and (state == 0) == (not block.any())
                    assert state == -1 or torch.equal(bits[state, side, : len(block), : block.shape[1]], block)
