"""`flash_attn.bert_padding`: from padded batches to packed tokens, and back."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from fa_modules.core.checks import check_tensor
from fa_modules.core.value_checks import checked_indices
from fa_modules.padding import Padding

# Programs import einops' two functions from this module too.
__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "repeat",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of `[batch, length, ...]`, their flat positions, `cu_seqlens`, `max_seqlen`, and each row's count.

    Positions in `unused_mask` are packed too, but are left out of the count.
    """
    used = Padding.from_mask(attention_mask)
    padding = used if unused_mask is None else Padding.from_mask(attention_mask + unused_mask)
    return padding.pack(hidden_states), padding.indices, padding.cu_seqlens, padding.max_seqlen, used.cu_seqlens.diff()


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input`, less its last result, for rows that each hold several sequences end to end.

    A row of `attention_mask_in_length`, `[batch, length]`, lists the lengths of its sequences and then zeros.
    """
    check_tensor("attention_mask_in_length", attention_mask_in_length)
    lengths = attention_mask_in_length.long()
    if lengths.ndim != 2 or (lengths < 0).any() or (lengths.sum(-1) > lengths.shape[-1]).any():
        raise ValueError(
            "attention_mask_in_length must be [batch, length], with lengths that are not negative and fit in their "
            f"row, got {attention_mask_in_length}"
        )
    padding = Padding.from_mask(torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True))
    cu_seqlens = F.pad(lengths[lengths > 0].cumsum(0, dtype=torch.int32), (1, 0))
    return padding.pack(hidden_states), padding.indices, cu_seqlens, int(lengths.max()) if lengths.numel() else 0


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros as padding."""
    check_tensor("hidden_states", hidden_states)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """That many rows of zeros, with `values` at `indices`."""
    check_tensor("values", values)
    indices, values = checked_indices(indices, first_axis_dim, values)
    if indices.shape != values.shape[:1]:
        raise ValueError(f"indices must have the shape {list(values.shape[:1])}, got {list(indices.shape)}")
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices, values)


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    """The rows of `x` at `indices`."""
    check_tensor("x", x)
    indices, x = checked_indices(indices, len(x), x)
    return x.index_select(0, indices)


def index_first_axis_residual(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` at `indices`, and `x` itself."""
    return index_first_axis(x, indices), x
