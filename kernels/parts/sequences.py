"""Which sample and head a program works on, and which of its tokens are padding."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Sizes, Spans, read_size
from .mask_rules import read_rules

SPAN_FIELDS = tl.constexpr(7)


class Span(NamedTuple):
    """One sample's queries or keys. Positions count from `origin`; only [first, end) holds visible tokens."""

    origin: tl.tensor
    length: tl.tensor
    first: tl.tensor
    gap_start: tl.tensor  # the first run of padding inside the span; both are `end` where there is none
    gap_end: tl.tensor
    end: tl.tensor
    validity: tl.tensor  # 1, or NaN if the mask or the offsets held a wrong value
    keep_offset: tl.tensor  # of this sample in `Spans.keep`


class SeqInfo(NamedTuple):
    """One head of one sample (or packed segment): where its tensors lie, and the spans of its queries and keys."""

    sizes: Sizes
    sample: tl.tensor
    batch: tl.tensor  # the sample, or 0 when packed
    outer: tl.tensor  # `batch` as an index into the two batch dimensions
    inner: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    queries: Span
    keys: Span
    diagonal: tl.tensor  # the position of the key that faces query 0


@triton.jit
def read_sizes(sizes: Sizes) -> Sizes:
    return Sizes(
        read_size(sizes.samples),
        read_size(sizes.inner),
        read_size(sizes.heads),
        read_size(sizes.group),
        read_size(sizes.q_len),
        read_size(sizes.k_len),
        read_rules(sizes.rules),
    )


@triton.jit
def read_span(spans: Spans, sample: tl.tensor, length: tl.tensor, MASKED: tl.constexpr, PACKED: tl.constexpr) -> Span:
    zero = tl.cast(0, tl.int32)
    keep_offset = sample.to(tl.int64) * ((length + 31) >> 5)
    if MASKED or PACKED:
        fields = spans.table + sample.to(tl.int64) * SPAN_FIELDS
        origin = tl.load(fields) if PACKED else zero
        own_length = tl.load(fields + 1) if PACKED else length
        validity = tl.where(tl.load(fields + 6) != 0, float("nan"), 1.0)
        first, end = tl.load(fields + 2), tl.load(fields + 5)
        span = Span(origin, own_length, first, tl.load(fields + 3), tl.load(fields + 4), end, validity, keep_offset)
    else:
        span = Span(zero, length, zero, length, length, length, tl.cast(1.0, tl.float32), keep_offset)
    return span


@triton.jit
def seq_info(call: Call, sizes: Sizes, sample: tl.tensor, head: tl.tensor, V: tl.constexpr) -> SeqInfo:
    batch = tl.cast(0, tl.int32) if V.packed else sample
    queries = read_span(call.queries, sample, sizes.q_len, V.query_mask, V.packed)
    keys = read_span(call.keys, sample, sizes.k_len, V.key_mask, V.packed)
    diagonal = (keys.length - queries.length) * sizes.rules.bottom_right
    outer, inner = batch // sizes.inner, batch % sizes.inner
    return SeqInfo(sizes, sample, batch, outer, inner, head, head // sizes.group, queries, keys, diagonal)


@triton.jit
def later_seq(call: Call, anchor: SeqInfo, sample: tl.tensor, V: tl.constexpr) -> SeqInfo:
    """A later sample with the anchor's outer index and head, found without the divisions of `seq_info`."""
    seq = seq_info(call, anchor.sizes, sample, anchor.head, V)
    outer, inner = anchor.outer, anchor.inner + seq.batch - anchor.batch
    head, kv_head = anchor.head, anchor.kv_head
    return SeqInfo(seq.sizes, sample, seq.batch, outer, inner, head, kv_head, seq.queries, seq.keys, seq.diagonal)


@triton.jit
def with_key_heads(seq: SeqInfo) -> SeqInfo:
    """With as many heads as k has, to address a result that is summed over the group."""
    old, head = seq.sizes, seq.kv_head
    sizes = Sizes(old.samples, old.inner, old.heads // old.group, old.group, old.q_len, old.k_len, old.rules)
    return SeqInfo(sizes, seq.sample, seq.batch, seq.outer, seq.inner, head, head, seq.queries, seq.keys, seq.diagonal)


@triton.jit
def last_segment(spans: Spans, count: tl.tensor, limit: tl.tensor, tile: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The last segment whose `origin // tile + STEP * index` is at most `limit`."""
    low = tl.cast(0, tl.int32)
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(spans.table + middle * SPAN_FIELDS) // tile + STEP * middle <= limit
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def tiles_per_head(sizes: Sizes, length: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Packed segments count theirs together, plus one each for a ragged end, so no longest length is needed."""
    return length // tile + sizes.samples if V.packed else (length + (tile - 1)) // tile


@triton.jit
def locate(call: Call, index: tl.tensor, tile: tl.tensor, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The `SeqInfo` and first position of tile `index`. Tiles are numbered by sample, then head, then position."""
    sizes = read_sizes(call.sizes)
    tiles = tiles_per_head(sizes, sizes.k_len if OF_KEYS else sizes.q_len, tile, V)
    # Under a causal mask the first keys and the last queries have the most work, so they start first.
    place = index % tiles if OF_KEYS else tiles - 1 - index % tiles
    head = index // tiles % sizes.heads
    if V.packed:
        segment = last_segment(call.keys if OF_KEYS else call.queries, sizes.samples, place, tile, 1)
        seq = seq_info(call, sizes, segment, head, V)
        place -= (seq.keys.origin if OF_KEYS else seq.queries.origin) // tile + segment
    else:
        seq = seq_info(call, sizes, index // tiles // sizes.heads, head, V)
    return seq, place * tile


@triton.jit
def _inside(span: Span, positions: tl.tensor) -> tl.tensor:
    return (positions - span.first).to(tl.uint32) < (span.end - span.first).to(tl.uint32)  # one comparison for two


@triton.jit
def visible(spans: Spans, span: Span, positions: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    seen = _inside(span, positions)
    if MASKED:
        words = tl.load(spans.keep + span.keep_offset + (positions >> 5), mask=seen, other=0)
        seen = words & (1 << (positions & 31)) != 0
    return seen


@triton.jit
def visible_in_tile(spans: Spans, span: Span, start: tl.tensor, steps: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """`visible` at `start + steps`, for inner loops: it reads a few scalars, and only if the sample has holes."""
    seen = _inside(span, start + steps)
    if MASKED:
        words = steps * 0
        for index in tl.static_range((steps.shape[0] + 31) // 32):
            word = tl.cast(-1, tl.int32)
            if (span.gap_start < span.end) & (start + 32 * index < span.end):
                word = tl.load(spans.keep + span.keep_offset + (start >> 5) + index) >> (start & 31)
            words = tl.where(steps >> 5 == index, word, words)
        seen &= words & (1 << (steps & 31)) != 0
    return seen


@triton.jit
def hi_lo_flag(call: Call, seq: SeqInfo) -> tl.tensor:
    """Query heads that share a key head share a flag."""
    return call.hi_lo + 1 + seq.sample * (seq.sizes.heads // seq.sizes.group) + seq.kv_head


@triton.jit
def runs_here(call: Call, seq: SeqInfo, V: tl.constexpr) -> tl.tensor:
    """Whether this variant computes the head. Under "auto" a head runs as fp16 until its flag is raised."""
    return tl.load(hi_lo_flag(call, seq)) == V.parts - 1 if V.auto else tl.cast(True, tl.int1)
