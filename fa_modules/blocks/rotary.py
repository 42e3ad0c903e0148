"""Rotary position embedding (Su et al., 2021)."""

import torch
from torch import Tensor

from fa_modules.core.subclasses import has_dtensor


def rotate(q: Tensor, k: Tensor, positions: Tensor | None, base: float) -> tuple[Tensor, Tensor]:
    """Turns channels `i` and `i + head_dim / 2` of every head by the angle `position / base ** (2 * i / head_dim)`.

    q and k are `[*batch, length, heads, head_dim]`, and positions is `[*batch, length]`, or None for 0, 1, 2, ...
    """
    if positions is None:
        positions = torch.arange(q.shape[-3], device=q.device)
    # No buffer holds the frequencies: `model.bfloat16()` would round them, and bf16 cannot count past 256.
    dtype = torch.promote_types(q.dtype, torch.float32)
    pairs = q.shape[-1] // 2
    frequencies = base ** (torch.arange(pairs, device=q.device, dtype=dtype) / -pairs)
    if has_dtensor([q]):
        from fa_modules.functional.sharded import on_mesh_of

        positions, frequencies = on_mesh_of(q, positions), on_mesh_of(q, frequencies)
    angles = positions.to(dtype)[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()

    def turn(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    return turn(q), turn(k)
