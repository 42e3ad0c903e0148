"""What `backend="auto"` runs where the kernels can't: the reference's results, in memory linear in length."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from fa_modules.backends.chunked import ChunkedAttention, block_scores, count_scores, draw_seed
from fa_modules.backends.derivatives import apply
from fa_modules.backends.fallback import fused, pair_bias
from fa_modules.backends.fallback.operators import chunked_operator
from fa_modules.backends.shortcuts import reference_attention
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.schema import flatten
from fa_modules.core.torch_internals import is_compiling, is_free_to_read, is_transformed

PLAIN_BLOCKS = 4  # up to this many blocks' worth of scores, holding them all beats computing them twice


def attention(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    if _can_split_into_segments(inputs):
        return _segment_by_segment(inputs, options)
    if fused.supports(inputs, options):
        out = fused.attention(inputs, options)
        if out is not None:
            return out, None
    if _fits(inputs):
        return reference_attention(inputs, options)
    if pair_bias.supports(inputs, options):
        return pair_bias.attention(inputs, options), None
    if options.dropout_p > 0:
        inputs = inputs._replace(seed=draw_seed(inputs.q.device))
    if is_compiling():
        results = chunked_operator(*flatten(inputs, options))  # opaque, or each length would unroll to a new graph
    else:
        results = apply(ChunkedAttention(inputs, options), inputs)
    return results[0], results[1] if options.return_lse else None


def method(inputs: Inputs, options: Options) -> Literal["fused", "plain", "chunked"]:
    """How `attention` would run. On a CPU the values can still change it; they are not read here."""
    if _can_split_into_segments(inputs):
        inputs = inputs._replace(cu_seqlens_q=None, cu_seqlens_k=None)
    return "fused" if fused.supports(inputs, options) else "plain" if _fits(inputs) else "chunked"


def _fits(inputs: Inputs) -> bool:
    if is_compiling():
        return is_transformed()  # an operator would lose the tangents
    return inputs.q.is_meta or count_scores(inputs) <= PLAIN_BLOCKS * block_scores(inputs.q.device)


def _can_split_into_segments(inputs: Inputs) -> bool:
    offsets = inputs.cu_seqlens_q
    if offsets is None or inputs.bias is not None or inputs.mask is not None:
        return False
    return is_free_to_read(offsets) and offsets.shape[0] > 1


def _segment_by_segment(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """On a CPU the offsets cost nothing to read, and no time goes to queries and keys of different segments."""
    assert inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None
    q_sizes, k_sizes = _sizes(inputs.cu_seqlens_q, inputs.q), _sizes(inputs.cu_seqlens_k, inputs.k)
    pieces = zip(inputs.q.split(q_sizes), inputs.k.split(k_sizes), inputs.v.split(k_sizes), strict=True)
    outs, lses = [], []
    for segment, (q, k, v) in enumerate(pieces, start=-1):
        slopes = inputs.alibi_slopes
        if not 0 <= segment < len(q_sizes) - 2:  # before the first offset or after the last
            if q.shape[0] == 0:
                continue
            k, v, slopes = k[:0], v[:0], None
        elif slopes is not None:
            slopes = slopes[min(segment, slopes.shape[0] - 1)]
        out, lse = attention(Inputs(q, k, v, alibi_slopes=slopes), options)
        outs.append(out)
        if lse is not None:
            lses.append(lse)
    return torch.cat(outs), torch.cat(lses, dim=-1) if lses else None


def _sizes(offsets: Tensor, x: Tensor) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise([0, *offsets.tolist(), x.shape[0]])]
