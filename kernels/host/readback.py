"""Reads the forward's saved state with PyTorch operations, for the rarer paths that have no kernel."""

import torch
from torch import Tensor

from fa_modules.core.problem import Inputs, Options

from ..arguments import ALIGNMENT, Spans
from ..parts.rows import ROW_SLACK, ROW_STEP
from ..plan import batch_count, sample_count
from ..runtime.buffers import Arena, with_tensors
from .saved import Cast, Saved, lay_out


def _parts(inputs: Inputs, options: Options, saved: Tensor) -> Saved:
    """It asks for no address, since `saved` may be a fake tensor."""
    if not saved.is_contiguous() or saved.storage_offset() % ALIGNMENT:
        saved = saved.clone(memory_format=torch.contiguous_format)
    return with_tensors(lay_out(Arena(), inputs, options), [saved])


def _segment_of_tokens(spans: Spans, length: int) -> Tensor:
    tokens = torch.arange(length, dtype=torch.int32, device=spans.table.device)
    return torch.searchsorted(spans.table[:, 0].contiguous(), tokens, right=True) - 1


def _live_rows(inputs: Inputs, parts: Saved, segments: Tensor | None) -> Tensor:
    """Which queries saw a key, as bool `[batches, heads, q_len]`."""
    q_len, heads, _ = inputs.q.shape[-3:]
    log_weights = parts.softmax[: -ROW_SLACK.value].view(batch_count(inputs), heads, 2, -1)[:, :, 1]
    places = torch.arange(q_len, device=log_weights.device)
    if segments is not None:
        origins = parts.queries.table[segments, 0]
        places += (origins // ROW_STEP.value + segments) * ROW_STEP.value - origins
    return log_weights[..., places] != -torch.inf


def largest_finite(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim).float()


def lse_gradient(inputs: Inputs, options: Options, saved: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """`Gradient.lse` and `Gradient.lse_absmax`."""
    q_len, heads, _ = inputs.q.shape[-3:]
    parts = _parts(inputs, options, saved)
    segments = None if inputs.cu_seqlens_q is None else _segment_of_tokens(parts.queries, q_len)
    lse = parts.softmax.new_zeros((batch_count(inputs), heads, q_len))
    if grad_lse is not None:
        lse.copy_(grad_lse.reshape(lse.shape)).masked_fill_(~_live_rows(inputs, parts, segments), 0.0)
    if segments is None:
        return lse, largest_finite(lse, -1)
    largest = lse.new_zeros((sample_count(inputs), heads))
    return lse, largest.scatter_reduce_(0, segments[:, None].expand(-1, heads), largest_finite(lse, 0).T, "amax")


def _by_head(inputs: Inputs, flags: Tensor) -> Tensor:
    """From a `Call.hi_lo`, bool `[samples, heads]`."""
    heads, kv_heads = inputs.q.shape[-2], inputs.k.shape[-2]
    raised = (flags[1:].view(-1, kv_heads) != 0).repeat_interleave(heads // kv_heads, dim=1)
    return raised if inputs.cu_seqlens_q is None else raised[1:-1]


def hi_lo_heads(inputs: Inputs, options: Options, saved: Tensor) -> Tensor:
    """Which heads rose to hi + lo in a forward under "auto", as bool `[samples, heads]`."""
    return _by_head(inputs, _parts(inputs, options, saved).hi_lo)


def late_heads(inputs: Inputs, options: Options, saved: Tensor, flags: Tensor) -> Tensor:
    """Likewise, which rose only in the derivative that left these `flags`."""
    return _by_head(inputs, flags) & ~hi_lo_heads(inputs, options, saved)


def cast_inputs(inputs: Inputs, options: Options, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v of a cast call, in fp32, from their casts. k may be shifted where that changes no result."""
    parts = _parts(inputs, options, saved)

    def uncast(cast: Cast, like: Tensor, spans: Spans) -> Tensor:
        length, heads, dim = like.shape[-3:]
        scale = cast.scales[..., 0, None, None]
        if inputs.cu_seqlens_q is not None:
            scale = scale[_segment_of_tokens(spans, length)].permute(2, 1, 0, 3)
        values = cast.data.sum(0, dtype=torch.float32)
        return (values * scale)[..., :dim].transpose(1, 2).reshape(*like.shape[:-3], length, heads, dim)

    q, k, v = map(uncast, parts.casts, inputs[:3], (parts.queries, parts.keys, parts.keys))
    return q, k, v
