"""What the forward pass leaves for the derivatives, as the parts of one tensor of bytes. Sizes may be symbolic."""

import dataclasses
from typing import Any, NamedTuple

import torch

from fa_modules.core.problem import Inputs, Options

from ..arguments import Call, Spans, Statistics, ceil_div, view_of
from ..cast.host import cast_view
from ..cast.summary import SUMMARY_FIELDS
from ..parts.rows import ROW_SLACK, ROW_STEP
from ..parts.sequences import SPAN_FIELDS
from ..plan import Plan, batch_count, operand_dtype, sample_count
from ..runtime.buffers import Arena


class Cast(NamedTuple):
    data: Any  # [parts, batches, heads, length, dim rounded up to 8]
    scales: Any  # see `View.scales`
    statistics: Statistics | None


class Saved(NamedTuple):
    """Of buffers, or of the tensors that they stand for."""

    softmax: Any
    queries: Spans
    keys: Spans
    casts: tuple[Cast, ...]  # of q, k and v; none under "native"
    residual: Any
    hi_lo: Any
    largest_weights: Any


def new_cast(arena: Arena, like: Any, inputs: Inputs, options: Options) -> Cast:
    length, heads, dim = like.shape[-3:]
    parts = 2 if options.arithmetic in ("fp32", "auto") else 1
    shape = (parts, batch_count(inputs), heads, length, ceil_div(dim, 8) * 8)
    data = arena.take(shape, operand_dtype(inputs, options))
    scales = arena.take((sample_count(inputs), heads, 2), torch.float32)
    if options.arithmetic != "auto":
        return Cast(data, scales, None)
    summary = arena.take((sample_count(inputs), heads, SUMMARY_FIELDS.value + 2 * dim), torch.float32)
    return Cast(data, scales, Statistics(summary, arena.take((batch_count(inputs), heads, length), torch.float32)))


def new_rows(arena: Arena, inputs: Inputs, planes: int) -> Any:
    """A buffer laid out as `parts.rows` describes."""
    q_len, heads, _ = inputs.q.shape[-3:]
    step = ROW_STEP.value
    steps = ceil_div(q_len, step) if inputs.cu_seqlens_q is None else q_len // step + sample_count(inputs)
    return arena.take((batch_count(inputs) * heads * planes * steps * step + ROW_SLACK.value,), torch.float32)


def _new_spans(arena: Arena, inputs: Inputs, mask: Any, length: int) -> Spans:
    if mask is None and inputs.cu_seqlens_q is None:
        return Spans()
    samples = sample_count(inputs)
    table = arena.take((samples, SPAN_FIELDS.value), torch.int32)
    return Spans(table, None if mask is None else arena.take((samples, ceil_div(length, 32)), torch.int32))


def lay_out(arena: Arena, inputs: Inputs, options: Options) -> Saved:
    q, k, v = inputs[:3]
    softmax = new_rows(arena, inputs, planes=2)
    queries = _new_spans(arena, inputs, inputs.query_mask, q.shape[-3])
    keys = _new_spans(arena, inputs, inputs.key_mask, k.shape[-3])
    casts = () if options.arithmetic == "native" else tuple(new_cast(arena, x, inputs, options) for x in (q, k, v))
    residual = hi_lo = largest_weights = None
    if options.out_dtype != torch.float32:
        residual = arena.take((*q.shape[:-1], v.shape[-1]), torch.int8)
    if options.arithmetic == "auto":
        hi_lo = arena.take((1 + sample_count(inputs) * k.shape[-2],), torch.int32)
        largest_weights = new_rows(arena, inputs, planes=1)
    return Saved(softmax, queries, keys, casts, residual, hi_lo, largest_weights)


def saved_bytes(inputs: Inputs, options: Options) -> int:
    arena = Arena()
    lay_out(arena, inputs, options)
    return arena.size


def bind(plan: Plan, saved: Any) -> Call:
    """Gather a call's buffers into the record that kernels take."""
    inputs: Any = plan.inputs
    options = plan.options
    parts = lay_out(Arena(saved.base), inputs, options)
    q, k, v = [cast_view(plan, *cast) for cast in parts.casts] or [view_of(x) for x in inputs[:3]]
    return Call(
        q,
        k,
        v,
        None if inputs.bias is None else view_of(inputs.bias, tokens=False),
        None if inputs.mask is None else view_of(dataclasses.replace(inputs.mask, dtype=torch.int8), tokens=False),
        None if inputs.sparse_mask is None else view_of(inputs.sparse_mask, tokens=False),
        inputs.alibi_slopes,
        parts.queries,
        parts.keys,
        inputs.seed if plan.variant.dropout else None,
        parts.hi_lo,
        parts.softmax,
        parts.largest_weights,
        parts.residual,
        plan.sizes,
        float(options.scale),
        float(options.softcap),
        1.0 - options.dropout_p,
    )
