"""Masks whose hidden blocks the kernels never visit."""

import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fa_modules.core.checks import check_tensor
from fa_modules.core.input_checks import check_sparse_shape
from fa_modules.core.problem import Inputs
from fa_modules.core.sparse_encoding import ReadPiece, encode
from fa_modules.core.sparse_layout import FULL, HIDDEN, block_states, dense_rows
from fa_modules.core.torch_internals import attribute_key, is_readable, register_container

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class SparseMask:
    """A bool mask `[*batch, heads, q_len, k_len]`, kept as lists of its 128 x 128 blocks. Pass it as `mask=`.

    Hidden blocks are skipped, full ones cost what they would without a mask, and only the others keep their bits.
    Building one waits for the GPU, so do it once, outside compiled code and CUDA graphs.
    """

    def __init__(self, words: Tensor, q_len: int, k_len: int) -> None:
        """Use `from_dense`, `from_function` or `from_block_mask`."""
        self.words = words  # see `core.sparse_layout`
        self.q_len, self.k_len = q_len, k_len

    @classmethod
    def from_dense(cls, mask: Tensor) -> "SparseMask":
        """From bool `[*batch, heads, q_len, k_len]`, true where a query sees a key. A batch size or heads may be 1."""
        check_tensor("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be bool, got {mask.dtype}; an additive mask goes in bias=")
        if mask.ndim < 3:
            raise ValueError(
                f"mask must have the shape [*batch, heads, q_len, k_len], got {list(mask.shape)}; "
                "mask[None, None] serves every sample and head of a call with one batch dimension"
            )
        # What `expand` repeats is stored once.
        compact = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:-2])]

        def read(planes: slice, queries: slice, keys: slice) -> Tensor:
            places = torch.arange(planes.start, planes.stop, device=mask.device)
            return compact[..., queries, keys][torch.unravel_index(places, compact.shape[:-2])]

        words = _encoded(read, compact.shape, mask.device)
        return cls(words.expand(*mask.shape[:-2], -1, -1), *mask.shape[-2:])

    @classmethod
    def from_function(
        cls,
        mask_mod: MaskFunction,
        batch: int | None,
        heads: int | None,
        q_len: int,
        k_len: int,
        *,
        device: torch.device | str | int | None = None,
    ) -> "SparseMask":
        """A `[batch, heads, q_len, k_len]` from FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, a piece at a time.

        With `batch` or `heads` 1 or None, the function is asked about index 0, and its answer serves all.
        `device` is PyTorch's default device unless given. The tensors that the function reads must lie there.
        """
        from torch.nn.attention.flex_attention import create_mask  # imports the compiler

        if not callable(mask_mod):
            raise TypeError(f"mask_mod must be a function of (b, h, q_idx, kv_idx), got {type(mask_mod).__name__}")
        shape = (1 if batch is None else batch, 1 if heads is None else heads, q_len, k_len)
        for name, size in zip(("batch", "heads", "q_len", "k_len"), shape, strict=True):
            _check_size(name, size)
        target = torch.empty(0, device=device).device

        def read(planes: slice, queries: slice, keys: slice) -> Tensor:
            def in_piece(plane: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
                plane = plane + planes.start
                answer = mask_mod(plane // shape[1], plane % shape[1], query + queries.start, key + keys.start)
                return _checked(answer, target)

            sizes = [part.stop - part.start for part in (planes, queries, keys)]
            return create_mask(in_piece, sizes[0], 1, sizes[1], sizes[2], target)[:, 0]

        return cls(_encoded(read, shape, target), int(q_len), int(k_len))

    @classmethod
    def from_block_mask(
        cls, block_mask: "BlockMask", *, batch: int | None = None, heads: int | None = None
    ) -> "SparseMask":
        """From FlexAttention's `BlockMask`, of any block size: its full blocks, and `mask_mod` in the partial ones.

        Where all samples or heads share the lists, `mask_mod` is asked about index 0 alone. If it tells them apart
        all the same, pass the call's `batch` or `heads`, which a `BlockMask` does not know.
        """
        from torch.nn.attention.flex_attention import BlockMask

        if not isinstance(block_mask, BlockMask):
            raise TypeError(f"block_mask must be FlexAttention's BlockMask, got {type(block_mask).__name__}")
        (q_len, k_len), (q_block, k_block) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
        key_blocks = -(-k_len // k_block)
        partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, key_blocks)
        full = torch.zeros_like(partial)
        if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
            full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, key_blocks)
        planes = list(torch.broadcast_shapes(partial.shape, full.shape)[:2])
        for dim, (name, size) in enumerate((("batch", batch), ("heads", heads))):
            if size is not None:
                _check_size(name, size)
                if planes[dim] not in (1, size):
                    raise ValueError(f"{name} must be the BlockMask's, {planes[dim]}, got {size}")
                planes[dim] = size
            elif planes[dim] == 1 and q_len and k_len and _reads_argument(block_mask.mask_mod, dim, partial.device):
                warnings.warn(
                    f"The BlockMask has one set of lists, but its mask_mod reads {'bh'[dim]}. It is asked about "
                    f"index 0 alone: pass {name}= with the size that the attention call will have, even if that is 1.",
                    stacklevel=2,
                )
        partial, full = partial.expand(*planes, -1, -1), full.expand(*planes, -1, -1)

        def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            block = sample, head, query // q_block, key // k_block
            return full[block] | (partial[block] & block_mask.mask_mod(sample, head, query, key))

        return cls.from_function(sees, full.shape[0], full.shape[1], q_len, k_len, device=full.device)

    @property
    def shape(self) -> torch.Size:
        """That of the dense mask."""
        return torch.Size([*self.words.shape[:-2], self.q_len, self.k_len])

    @property
    def device(self) -> torch.device:
        return self.words.device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "SparseMask":
        """The same mask on another device."""
        return SparseMask(self.words.to(device=device, non_blocking=non_blocking), self.q_len, self.k_len)

    def to_dense(self) -> Tensor:
        """The bool tensor that it stands for."""
        return dense_rows(self.words, torch.arange(self.q_len, device=self.device), self.q_len, self.k_len)

    def __repr__(self) -> str:
        facts = f"shape={list(self.shape)}, device='{self.device}'"
        if is_readable(self.words) and 0 not in self.shape:
            states = block_states(self.words, self.q_len, self.k_len)
            full, hidden = (int((states == state).sum()) for state in (FULL, HIDDEN))
            facts += f", blocks: {full} full, {states.numel() - full - hidden} partial, {hidden} hidden"
        return f"SparseMask({facts})"


torch.serialization.add_safe_globals([SparseMask])  # or a checkpoint that holds one would not load
register_container(
    SparseMask,
    lambda mask: ([mask.words], [mask.q_len, mask.k_len]),
    lambda tensors, lengths: SparseMask(*tensors, *lengths),
    serialized_type_name="fa_modules.SparseMask",
    flatten_with_keys_fn=lambda mask: ([(attribute_key("words"), mask.words)], [mask.q_len, mask.k_len]),
)


def with_sparse_mask(inputs: Inputs, mask: SparseMask) -> Inputs:
    """The mask's words don't say which lengths they were laid out for, so those are checked here, at every call."""
    if inputs.cu_seqlens_q is not None:
        raise TypeError("a packed call takes no SparseMask: put the segments into the mask, and call attention instead")
    q, k = inputs.q, inputs.k
    have_lengths = isinstance(q, Tensor) and isinstance(k, Tensor) and q.ndim >= 3 and k.ndim >= 3  # else they raise
    if have_lengths and (mask.q_len != q.shape[-3] or mask.k_len != k.shape[-3]):
        check_sparse_shape(mask.shape, inputs)
    return inputs._replace(mask=None, sparse_mask=mask.words)


def _encoded(read: ReadPiece, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type == "meta":
        raise ValueError("a SparseMask is built from values, which the meta device lacks: build it on a real device")
    *leading, q_len, k_len = shape
    with torch.inference_mode(False):  # a mask that a validation step builds and keeps must serve training too
        words = encode(read, math.prod(leading), q_len, k_len, device)
    return words.view(*leading, 1, words.shape[-1])


def _reads_argument(mask_mod: MaskFunction, position: int, device: torch.device) -> bool:
    """Under `vmap` over that argument alone, the answer has a batch dimension only if it was computed from it."""
    from torch.nn.attention.flex_attention import create_mask

    zero = torch.zeros((), dtype=torch.int64, device=device)

    def answer(index: Tensor) -> Tensor:
        return mask_mod(*[index if place == position else zero for place in range(4)])

    try:  # within `create_mask`, a function may index tensors by its arguments
        create_mask(lambda b, h, q, k: torch.vmap(answer, out_dims=None)(zero[None]), 1, 1, 1, 1, device)
    except ValueError:
        return True
    return False


def _check_size(name: str, size: int) -> None:
    if not isinstance(size, Integral) or isinstance(size, bool):
        raise TypeError(f"{name} must be an integer, got {size!r}")
    if size < 0:
        raise ValueError(f"{name} must be at least 0, got {size}")


def _checked(answer: Any, device: torch.device) -> Tensor:
    if not isinstance(answer, Tensor) or answer.dtype != torch.bool or answer.ndim > 0:
        got = f"{answer.dtype} {list(answer.shape)}" if isinstance(answer, Tensor) else type(answer).__name__
        raise TypeError(f"mask_mod must return a bool tensor of one value for each pair, got {got}")
    if answer.device != device:
        raise ValueError(f"mask_mod answers on {answer.device}, and the mask is built on {device}: pass device=")
    return answer


def _listed(counts: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
    """One of a `BlockMask`'s lists, as bool `[batch, heads, query blocks, key_blocks]`."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    grid = indices.new_zeros(*counts.shape, key_blocks + 1, dtype=torch.bool)  # the last column takes the unused slots
    grid.scatter_(-1, torch.where(is_listed, indices.clamp(max=key_blocks), key_blocks).long(), True)
    return grid[(None,) * (4 - grid.ndim)][..., :key_blocks]
