"""The attention implementations that ours is compared with, each set up as a careful user would.

Each takes a problem and returns the call to time. Whatever follows from the mask alone (indices, offsets, block
masks) is prepared beforehand and costs a peer nothing; copies of q, k and v are part of its call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_modules.bench.problem import Attend, Problem

FLEX_MIN_HEAD_DIM = 16


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _additive(visible: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if visible is None else torch.where(visible, 0.0, -torch.inf).to(dtype)


def eager(problem: Problem, rows: slice = slice(None), keep: Tensor | None = None) -> Attend:
    """Plain PyTorch. With `rows` it takes only those queries, and `keep` takes the place of a random dropout mask."""
    workload = problem.workload
    mask = _additive(problem.visible(rows), problem.dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if workload.group_size > 1:
            k, v = (x.repeat_interleave(workload.group_size, dim=2) for x in (k, v))
        q, k, v = _heads_first(q, k, v)
        scores = (q * workload.head_dim**-0.5) @ k.mT
        for term in (bias, mask):
            if term is not None:
                scores += term
        weights = scores.softmax(-1)
        del scores
        if workload.dropout:
            weights = F.dropout(weights, workload.dropout) if keep is None else weights * keep / (1 - workload.dropout)
        return (weights @ v).transpose(1, 2)

    return attend


def sdpa(problem: Problem, backend: str, dtype: torch.dtype | None = None) -> Attend:
    """One backend of PyTorch's fused attention; with `dtype`, behind a plain cast."""
    workload = problem.workload
    dtype = dtype or problem.dtype
    is_causal = workload.causal and not (problem.has_pattern or workload.pair_bias or problem.key_mask is not None)
    mask = None if is_causal else _additive(problem.visible(), dtype)
    chosen = getattr(SDPBackend, backend)
    repeats = workload.group_size if backend == "EFFICIENT_ATTENTION" else 1  # it has no grouped heads

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        term = mask
        if bias is not None:
            term = bias.to(dtype) if mask is None else bias.to(dtype) + mask
        if repeats > 1:
            k, v = (x.repeat_interleave(repeats, dim=2) for x in (k, v))
        with sdpa_kernel(chosen):
            query, key, value = _heads_first(q.to(dtype), k.to(dtype), v.to(dtype))
            grouped = workload.group_size > repeats
            out = F.scaled_dot_product_attention(
                query, key, value, term, workload.dropout, is_causal, enable_gqa=grouped
            )
        return out.transpose(1, 2).to(q.dtype)

    return attend


def flash_attention_4(problem: Problem) -> Attend:
    """With padding it gets the padded tensors and each sample's number of keys, so it copies nothing."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    workload = problem.workload
    options: dict[str, Any] = {"causal": workload.causal, "deterministic": workload.deterministic}
    if workload.window is not None:
        options["window_size"] = (workload.window, 0 if workload.causal else None)
    function = flash_attn_func
    if problem.key_mask is not None:
        function, options["seqused_k"] = flash_attn_varlen_func, problem.key_mask.sum(1).int()

    @torch.compiler.disable  # a compiled block calls it between two graphs
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: None = None) -> Tensor:
        out, _ = function(q, k, v, **options)
        return out

    return attend


class _GatherRows(torch.autograd.Function):
    """`index_select` of distinct rows, whose backward can copy where PyTorch's has to add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result = grad.new_zeros(ctx.shape)
        result.flatten(1).view(torch.int64).index_copy_(0, ctx.rows, grad.flatten(1).contiguous().view(torch.int64))
        return result, None


def varlen(problem: Problem) -> Attend:
    """FlashAttention-2 as PyTorch ships it, on gathered keys."""
    from torch.nn.attention.varlen import varlen_attn

    assert problem.key_mask is not None
    workload = problem.workload
    rows = problem.key_mask.flatten().nonzero()[:, 0]
    offsets_k = F.pad(problem.key_mask.sum(1).cumsum(0), (1, 0)).int()
    offsets_q = (torch.arange(workload.batch + 1, device=rows.device) * workload.q_len).int()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (_GatherRows.apply(x.flatten(0, 1), rows) for x in (k, v))
        out = varlen_attn(q.flatten(0, 1), k, v, offsets_q, offsets_k, workload.q_len, workload.k_len)
        assert isinstance(out, Tensor)
        return out.view(q.shape)

    return attend


@functools.cache
def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # one specialisation for each workload
    return torch.compile(function, dynamic=False, mode=mode)


def flex(problem: Problem, mode: str | None = None) -> Attend:
    """Compiled FlexAttention, which skips the blocks that a mask hides. `mode` is that of `torch.compile`."""
    from torch.nn.attention.flex_attention import flex_attention

    workload, block_mask, kernel = problem.workload, block_mask_of(problem), compiled(flex_attention, mode)
    padding = max(0, FLEX_MIN_HEAD_DIM - workload.head_dim)
    options = {"scale": workload.head_dim**-0.5, "enable_gqa": workload.group_size > 1}

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if padding:
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        score_mod = None if bias is None else _add_bias(bias.squeeze(0))
        out = kernel(*_heads_first(q, k, v), score_mod, block_mask, **options).transpose(1, 2)
        return out[..., : workload.head_dim] if padding else out

    return attend


def block_mask_of(problem: Problem) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    workload = problem.workload
    positional = workload.causal or problem.has_pattern
    lengths = None if problem.key_mask is None else problem.key_mask.sum(1).int()
    if lengths is None and not positional:
        return None

    def is_visible(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        if lengths is None:
            return problem.sees(row, column)
        is_token = column < lengths[sample]
        return is_token & problem.sees(row, column) if positional else is_token

    batch = None if lengths is None else workload.batch
    return create_block_mask(is_visible, batch, None, workload.q_len, workload.k_len, problem.device)


def _add_bias(bias: Tensor) -> Callable[..., Tensor]:
    return lambda score, sample, head, row, column: score + bias[head, row, column]


def cuequivariance(problem: Problem) -> Attend:
    """Its `triangle_attention`, with our batch as the rows of one sample."""
    from cuequivariance_torch import triangle_attention

    mask = None if problem.key_mask is None else problem.key_mask[None, :, None, None]

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        operands = [x[None] for x in _heads_first(q, k, v)]
        return triangle_attention(*operands, bias[None], mask).squeeze(0).transpose(1, 2)

    return attend


def trifast(problem: Problem) -> Attend:
    from trifast import triangle_attention

    assert problem.key_mask is not None
    hidden = ~problem.key_mask[None]

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        operands = [x.permute(2, 0, 1, 3)[None].contiguous() for x in (q, k, v)]
        return triangle_attention(*operands, bias, hidden).squeeze(0).permute(1, 2, 0, 3)

    return attend
