"""The pre-pass that turns padding masks and `cu_seqlens` into a table of spans, on the device.

A span is a sample's first and last visible token, and its first gap of padding. The tokens stay where they are:
packing them would cost a copy of k and v, and lose the positions that a bias or a window refers to.
"""

from typing import Any

import triton
import triton.language as tl

from ..arguments import Spans, ceil_div
from ..parts.sequences import SPAN_FIELDS
from ..plan import Plan

_BLOCK = 512


@triton.jit
def _store_span(fields: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(values)):
        tl.store(fields + index, values[index], mask=mask)


@triton.jit(
    do_not_specialize=["outer_stride", "inner_stride", "stride", "inner", "length"],
    do_not_specialize_on_alignment=["mask"],
)
def mask_spans(
    spans: Spans,
    mask: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    stride: tl.tensor,
    inner: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    row = mask + sample // inner * outer_stride + sample % inner * inner_stride
    first, gap_start, gap_end = length, length, length
    end, wrong = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        entries = tl.load(row + positions.to(tl.int64) * stride, mask=positions < length, other=0)
        keep = entries != 0
        words = start // 32 + tl.arange(0, BLOCK // 32)
        bits = tl.reshape(keep.to(tl.int32) << (positions & 31), (BLOCK // 32, 32))
        tl.store(spans.keep + sample * tl.cdiv(length, 32) + words, tl.sum(bits, 1), mask=words * 32 < length)
        wrong = tl.maximum(wrong, tl.max(tl.where(entries.to(tl.float32) >= 0, 0, 1), 0))
        end = tl.maximum(end, tl.max(tl.where(keep, positions + 1, 0), 0))
        first = tl.minimum(first, tl.min(tl.where(keep, positions, length), 0))
        gap_start = tl.minimum(gap_start, tl.min(tl.where(~keep & (positions > first), positions, length), 0))
        gap_end = tl.minimum(gap_end, tl.min(tl.where(keep & (positions > gap_start), positions, length), 0))
    first, gap_start, gap_end = tl.minimum(first, end), tl.minimum(gap_start, end), tl.minimum(gap_end, end)
    _store_span(spans.table + sample * SPAN_FIELDS, (0, length, first, gap_start, gap_end, end, wrong), None)


@triton.jit(do_not_specialize=["stride", "segments", "length"], do_not_specialize_on_alignment=["offsets"])
def packed_spans(
    spans: Spans, offsets: tl.tensor, stride: tl.tensor, segments: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The tokens before the first offset and after the last become two more segments, with nothing visible.

    If the offsets are wrong, the last of them takes every token, and makes it NaN.
    """
    wrong = tl.cast(0, tl.int32)
    for start in range(0, segments + 1, BLOCK):
        index = start + tl.arange(0, BLOCK)
        low = tl.load(offsets + index * stride, mask=index <= segments, other=0)
        high = tl.load(offsets + (index + 1) * stride, mask=index < segments, other=length)
        wrong = tl.maximum(wrong, tl.max(((low < 0) | (high < low)).to(tl.int32), 0))

    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    usable = sample < tl.where(wrong == 0, segments + 2, 0)
    origin = tl.load(offsets + (sample - 1) * stride, mask=usable & (sample > 0), other=0).to(tl.int32)
    stop = tl.load(offsets + sample * stride, mask=usable & (sample <= segments), other=0).to(tl.int32)
    count = tl.where(sample > segments, length, stop) - origin
    end = tl.where((sample == 0) | (sample > segments), 0, count)
    _store_span(spans.table + sample * SPAN_FIELDS, (origin, count, 0, end, end, end, wrong), sample <= segments + 1)


def fill_spans(plan: Plan, spans: Spans, mask: Any, offsets: Any, length: int) -> None:
    if offsets is not None:
        sizes = (*offsets.stride(), offsets.shape[0] - 1, length, _BLOCK)
        plan.script.launch(packed_spans, (ceil_div(plan.samples, _BLOCK),), spans, offsets, *sizes)
    elif mask is not None:
        strides = (0, 0, *(stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride(), strict=True)))
        plan.script.launch(mask_spans, (plan.samples,), spans, mask, *strides[-3:], plan.inner, length, _BLOCK)
