"""Padding masks, and the packed form of what they describe."""

import torch
from torch import Tensor

from fa_modules.core.checks import check_tensor
from fa_modules.core.value_checks import checked_mask


class Padding:
    """Which positions of a padded batch hold tokens. Pass it as `key_mask=` or `query_mask=`, or pack with it.

    Each row of the mask is one segment, in row-major order. Padding may be left, right or holes.
    Only `max_seqlen`, `indices`, `pack` and `unpack` wait for the GPU, and only the first time.
    """

    def __init__(self, mask: Tensor, cu_seqlens: Tensor) -> None:
        """Use `Padding.from_mask`."""
        self.mask = mask
        self.cu_seqlens = cu_seqlens
        self._indices: Tensor | None = None
        self._max_seqlen: int | None = None

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Padding":
        """From a `[*batch, length]` mask, bool or 0/1 in any dtype, in which non-zero means a token."""
        check_tensor("mask", mask)
        if mask.ndim == 0:
            raise ValueError("mask must have the shape [*batch, length], got []")
        if mask.dtype.is_complex:
            raise TypeError(f"mask must be bool, or 0/1 in a real dtype, got {mask.dtype}")
        if mask.numel() >= 2**31:
            raise ValueError(f"mask must have fewer than 2**31 entries for int32 offsets, got {mask.numel():,}")
        # A copy, so that the offsets stay true when the caller reuses its buffer.
        mask = (checked_mask("mask", mask) if mask.is_cpu else mask).detach().clone()
        lengths = (mask != 0).sum(-1).flatten()
        cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        if mask.dtype.is_signed:
            # Wrong entries can't raise without a wait. Wrong offsets turn the attention that uses them into NaN.
            cu_seqlens = torch.where((mask >= 0).all(), cu_seqlens, -1)
        return cls(mask, cu_seqlens)

    @property
    def max_seqlen(self) -> int:
        """The number of tokens in the longest row."""
        if self._max_seqlen is None:
            lengths = (self.mask != 0).sum(-1)
            self._max_seqlen = int(lengths.max()) if lengths.numel() else 0
        return self._max_seqlen

    @property
    def indices(self) -> Tensor:
        """The position of each token in the flattened mask."""
        if self._indices is None:
            self._indices = checked_mask("mask", self.mask).flatten().nonzero().flatten()
        return self._indices

    def pack(self, x: Tensor) -> Tensor:
        """`[*batch, length, ...]` to `[tokens, ...]`."""
        self._check_device(x)
        if x.shape[: self.mask.ndim] != self.mask.shape:
            raise ValueError(f"x must begin with the mask's shape {list(self.mask.shape)}, got {list(x.shape)}")
        return x.flatten(0, self.mask.ndim - 1).index_select(0, self.indices)

    def unpack(self, x: Tensor) -> Tensor:
        """`[tokens, ...]` to `[*batch, length, ...]`, with zeros as padding."""
        self._check_device(x)
        tokens = self.indices.shape[0]
        if x.ndim == 0 or x.shape[0] != tokens:
            raise ValueError(f"x must have the shape [{tokens}, ...], one row for each token, got {list(x.shape)}")
        padded = x.new_zeros(self.mask.numel(), *x.shape[1:]).index_copy(0, self.indices, x)
        return padded.unflatten(0, self.mask.shape)

    def _check_device(self, x: Tensor) -> None:
        check_tensor("x", x)
        if x.device != self.mask.device:
            raise ValueError(f"x must be on the mask's device, {self.mask.device}, got {x.device}")

    def __repr__(self) -> str:
        return f"Padding(shape={list(self.mask.shape)}, device='{self.mask.device}')"
