"""Attention in plain PyTorch: the specification that every other backend is tested against.

It computes in fp32 (fp64 for fp64 inputs), holds the whole score matrix, and takes any number of batch dimensions.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fa_modules.core.problem import UNBOUNDED, Inputs, Options
from fa_modules.core.sparse_layout import dense_rows
from fa_modules.core.torch_internals import is_free_to_read, without_autocast


class Rows(NamedTuple):
    """Says that q holds only some queries of a longer sequence."""

    positions: Tensor  # [q_len]: where each lies in that sequence
    total: int  # its length


def attention(
    inputs: Inputs, options: Options, rows: Rows | None = None, dropout_keep: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if asked for. Dropout draws its own mask unless one is given."""
    with without_autocast(inputs.q.device):
        query_keep, key_keep = kept_tokens(inputs, rows)
        weights, lse = softmax(scores(inputs, options, rows), options.return_lse)
        if dropout_keep is not None:
            weights = weights * dropout_keep / (1 - options.dropout_p)
        elif options.dropout_p > 0:
            weights = torch.nn.functional.dropout(weights, options.dropout_p)
        v = _by_head(clear(inputs.v, key_keep), inputs, weights.dtype)
        out = clear((weights @ v).transpose(-3, -2), query_keep)
        poison = poison_of_wrong_values(inputs, out.dtype, rows)
        if poison is not None:
            out = out * poison[..., None, None, None]
            lse = None if lse is None else lse * poison[..., None, None]
        return out.to(options.out_dtype).contiguous(), lse


def working_dtype(inputs: Inputs) -> torch.dtype:
    return torch.float64 if torch.float64 in (inputs.q.dtype, inputs.k.dtype, inputs.v.dtype) else torch.float32


def scores(inputs: Inputs, options: Options, rows: Rows | None = None) -> Tensor:
    """`[*batch, heads, q_len, k_len]`, with −inf where a query doesn't see a key."""
    dtype = working_dtype(inputs)
    query_keep, key_keep = kept_tokens(inputs, rows)
    q = _by_head(clear(inputs.q, query_keep), inputs, dtype)
    k = _by_head(clear(inputs.k, key_keep), inputs, dtype)
    result = (q * options.scale) @ k.mT
    if options.softcap:
        result = options.softcap * torch.tanh(result / options.softcap)
    if inputs.bias is not None:
        result = result + inputs.bias.to(dtype)
    if inputs.alibi_slopes is not None:
        result = result - _slopes(inputs, inputs.alibi_slopes, rows).to(dtype) * lags(inputs, options, rows).abs()

    visible = [dense_mask(inputs, rows), band(inputs, options, rows)]
    if key_keep is not None:
        visible.append(key_keep[..., None, None, :])
    if query_keep is not None:
        visible.append(query_keep[..., None, :, None])
    if inputs.cu_seqlens_q is not None:
        q_segment, k_segment = _segments(inputs, rows)
        visible.append(q_segment[:, None] == k_segment)
    keep = all_of(visible)
    return result if keep is None else torch.where(keep, result, -math.inf)


def softmax(scores: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Weights and log-sum-exp. A row with no key to see has zero weights, −inf, and no gradient."""
    if scores.shape[-1] == 0:
        return scores, scores.logsumexp(-1) if return_lse else None
    row_max = scores.detach().amax(-1, keepdim=True)
    empty = row_max == -math.inf
    may_be_empty = not is_free_to_read(empty) or bool(empty.any())
    if may_be_empty:
        scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)
    lse = None
    if return_lse:
        # The row maximum is added last: beside a bias of -1e9, a log-sum-exp has no digits left for the gradient.
        lse = row_max.squeeze(-1) + (scores - row_max.masked_fill(empty, 0)).logsumexp(-1)
    return weights.masked_fill(empty, 0) if may_be_empty else weights, lse


def dense_mask(inputs: Inputs, rows: Rows | None = None) -> Tensor | None:
    """What was passed as `mask=`, with a sparse one written out for the queries that q holds."""
    if inputs.sparse_mask is None:
        return inputs.mask
    positions, q_len = rows or _all_rows(inputs.q)
    return dense_rows(inputs.sparse_mask, positions, q_len, inputs.k.shape[-3])


def band(inputs: Inputs, options: Options, rows: Rows | None = None) -> Tensor | None:
    """`[q_len, k_len]`: what the window and the causal mask let through."""
    if options.window_left == UNBOUNDED and options.window_right == UNBOUNDED:
        return None
    lag = lags(inputs, options, rows)
    return all_of(
        [
            None if options.window_left == UNBOUNDED else lag <= options.window_left,
            None if options.window_right == UNBOUNDED else lag >= -options.window_right,
        ]
    )


def lags(inputs: Inputs, options: Options, rows: Rows | None) -> Tensor:
    """`[q_len, k_len]`: how far each key lies behind each query, counted from the corner."""
    q_position, q_len = rows or _all_rows(inputs.q)
    k_position, k_len = _all_rows(inputs.k)
    if inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None:
        # The corner is where the segment starts, or where it ends.
        q_segment, k_segment = _segments(inputs, rows)
        last = inputs.cu_seqlens_q.shape[0] - 1
        q_position = q_position - inputs.cu_seqlens_q[(q_segment + int(options.bottom_right)).clamp(0, last)]
        k_position = k_position - inputs.cu_seqlens_k[(k_segment + int(options.bottom_right)).clamp(0, last)]
    elif options.bottom_right:
        q_position = q_position + (k_len - q_len)
    return q_position.int()[:, None] - k_position.int()


def kept_tokens(inputs: Inputs, rows: Rows | None = None) -> tuple[Tensor | None, Tensor | None]:
    """`[*batch, q_len]` and `[*batch, k_len]`: the queries and keys that are not padding. None means all."""
    if inputs.cu_seqlens_q is not None:
        count = inputs.cu_seqlens_q.shape[0] - 1
        q_segment, k_segment = _segments(inputs, rows)
        return (q_segment >= 0) & (q_segment < count), (k_segment >= 0) & (k_segment < count)
    return (
        None if inputs.query_mask is None else inputs.query_mask.bool(),
        None if inputs.key_mask is None else inputs.key_mask.bool(),
    )


def clear(x: Tensor, keep: Tensor | None) -> Tensor:
    """Zeros in place of hidden tokens. Multiplying by zero would let NaN through."""
    return x if keep is None else torch.where(keep[..., None, None], x, 0)


def all_of(masks: list[Tensor | None]) -> Tensor | None:
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else result & mask
    return result


def poison_of_wrong_values(inputs: Inputs, dtype: torch.dtype, rows: Rows | None = None) -> Tensor | None:
    """`[*batch]`: NaN for each sample whose padding mask or offsets are wrong, else 1. None if none can be."""
    sound: list[Tensor | None] = [
        (mask >= 0).all(-1)
        for mask in (inputs.key_mask, inputs.query_mask)
        if mask is not None and mask.dtype.is_signed
    ]
    q_len = inputs.q.shape[-3] if rows is None else rows.total
    for offsets, tokens in ((inputs.cu_seqlens_q, q_len), (inputs.cu_seqlens_k, inputs.k.shape[-3])):
        if offsets is not None:
            sound.append((offsets >= 0).all() & (offsets <= tokens).all() & (offsets.diff() >= 0).all())
    is_sound = all_of(sound)
    return None if is_sound is None else torch.where(is_sound, 1.0, math.nan).to(dtype)


def _by_head(x: Tensor, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """`[*batch, heads, length, dim]`, with a grouped head repeated for each query head that uses it."""
    x = x.to(dtype).transpose(-3, -2)
    heads = inputs.q.shape[-2]
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], dim=-3)


def _all_rows(x: Tensor) -> Rows:
    return Rows(torch.arange(x.shape[-3], device=x.device), x.shape[-3])


def _segments(inputs: Inputs, rows: Rows | None) -> tuple[Tensor, Tensor]:
    """The segment of each query and key: −1 before the first offset, and the number of segments after the last."""
    assert inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None
    q_position, k_position = (rows or _all_rows(inputs.q))[0], _all_rows(inputs.k)[0]
    return (
        torch.searchsorted(inputs.cu_seqlens_q.long().contiguous(), q_position, right=True) - 1,
        torch.searchsorted(inputs.cu_seqlens_k.long().contiguous(), k_position, right=True) - 1,
    )


def _slopes(inputs: Inputs, slopes: Tensor, rows: Rows | None) -> Tensor:
    """ALiBi's slopes, shaped to multiply the scores."""
    if inputs.cu_seqlens_q is None:
        return slopes[..., None, None]
    if slopes.shape[0] == 0:
        return slopes.new_zeros(())
    return slopes[_segments(inputs, rows)[0].clamp(0, slopes.shape[0] - 1)].T[..., None]
