"""Blocks of tokens in shared memory and registers, each a tuple of channel chunks."""

from ..arguments import View
from ..parts.rows import plane_length, row_offset
from ..parts.sequences import SeqInfo, Span, Spans, visible_in_tile
from .dialect import barrier, fence_async_shared, gl, gluon, tma_load, warpgroup_mma, warpgroup_mma_wait
from .layouts import copy_layout, operand_layout, product_layout, shared_layout


@gluon.jit
def descriptors(first: gl.tensor, second: gl.tensor, CHANNELS: gl.constexpr) -> gl.tuple:
    """Launchers take no descriptors inside tuples, so each chunk's comes as an argument of its own."""
    return (first,) if len(CHANNELS.widths) == 1 else (first, second)


@gluon.jit
def new_stages(DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, CHANNELS: gl.constexpr) -> gl.tuple:
    chunks = ()
    for index in gl.static_range(len(CHANNELS.widths)):
        chunks += (new_tiles(DTYPE, STAGES, ROWS, CHANNELS.widths[index]),)
    return chunks


@gluon.jit
def new_tiles(DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, WIDTH], shared_layout(WIDTH, DTYPE.primitive_bitwidth))


@gluon.jit
def in_stage(stages: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [chunk.index(stage) for chunk in stages]


@gluon.jit
def matrix_index(view: View, seq: SeqInfo, head: gl.tensor) -> gl.tuple:
    """A descriptor gives a broadcast dimension the size 1."""
    outer = gl.where(view.strides.outer == 0, 0, seq.outer)
    return outer, gl.where(view.strides.inner == 0, 0, seq.inner), gl.where(view.strides.head == 0, 0, head)


@gluon.jit
def fetch(
    sources: gl.tuple, matrix: gl.tuple, row: gl.tensor, arrival: gl.tensor, block: gl.tuple, CHANNELS: gl.constexpr
) -> None:
    """Rows and channels outside the tensor arrive as zeros."""
    for index in gl.static_range(len(CHANNELS.widths)):
        tma_load(sources[index], [matrix[0], matrix[1], matrix[2], row, CHANNELS.starts[index]], arrival, block[index])


@gluon.jit
def fetch_vectors(
    sources: gl.tuple,
    seq: SeqInfo,
    row: gl.tensor,
    arrival: gl.tensor,
    vectors: gl.tensor,
    stage: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Some queries' row maxima, log-weights and deltas. `sources` describe the softmax statistics and the deltas."""
    row_maxes = row_offset(seq, 2, V).to(gl.int32) + row
    tma_load(sources[0], [row_maxes], arrival, vectors.index(3 * stage))
    tma_load(sources[0], [row_maxes + plane_length(seq, V)], arrival, vectors.index(3 * stage + 1))
    tma_load(sources[1], [row_offset(seq, 1, V).to(gl.int32) + row], arrival, vectors.index(3 * stage + 2))


@gluon.jit
def partly_hidden(span: Span, start: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return (start < span.first) | (start + TILE > span.gap_start)


@gluon.jit
def visible_columns(spans: Spans, span: Span, start: gl.tensor, steps: gl.tensor, MASKED: gl.constexpr) -> gl.tensor:
    """`visible_in_tile` for the columns of a product, in a form that leaves nothing to keep in registers over a loop.

    A thread's columns differ from its neighbour's only in two bits, so the rest of each is a constant.
    """
    own, constant = steps & 6, steps & ~6
    words = steps * 0
    for index in gl.static_range(steps.shape[0] // 32):
        first = start + 32 * index
        word = _bits_below(span.end - first) & ~_bits_below(span.first - first)
        if MASKED:
            word &= gl.load(spans.keep + span.keep_offset + (first >> 5), (span.gap_start < span.end) & (word != 0), -1)
        words = gl.where(constant >> 5 == index, word, words)
    return (words >> own) & (1 << (constant & 31)) != 0


@gluon.jit
def _bits_below(count: gl.tensor) -> gl.tensor:
    return ((1 << gl.minimum(gl.maximum(count, 0), 32).to(gl.int64)) - 1).to(gl.int32)


@gluon.jit
def clear_hidden(block: gl.tuple, spans: Spans, span: Span, start: gl.tensor, MASKED: gl.constexpr) -> None:
    """TMA has no mask, and a zero weight does not hide a NaN. Warpgroups that share a block all write the same."""
    for index in gl.static_range(len(block)):
        _clear_chunk(block[index], spans, span, start, MASKED)
    fence_async_shared()
    barrier()


@gluon.jit
def _clear_chunk(chunk: gl.tensor, spans: Spans, span: Span, start: gl.tensor, MASKED: gl.constexpr) -> None:
    layout: gl.constexpr = copy_layout(chunk.shape[1])
    rows: gl.constexpr = min(chunk.shape[0], 4096 // chunk.shape[1])  # a part at a time, to spare registers
    for first in gl.static_range(0, gl.constexpr(chunk.shape[0]), rows):
        seen = visible_in_tile(spans, span, start + first, gl.arange(0, rows, gl.SliceLayout(1, layout)), MASKED)
        part = chunk.slice(first, rows)
        values = part.load(layout)
        part.store(gl.where(seen[:, None], values, gl.zeros_like(values)))


@gluon.jit
def zero_accumulator(ROWS: gl.constexpr, CHANNELS: gl.constexpr) -> gl.tuple:
    chunks = ()
    for index in gl.static_range(len(CHANNELS.widths)):
        chunks += (zeros(ROWS, CHANNELS.widths[index]),)
    return chunks


@gluon.jit
def zeros(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH))


@gluon.jit
def start_contract(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """Begin `left @ right.T`, as one group of matmuls for each chunk."""
    total = zeros(left[0].shape[0], right[0].shape[0])
    for index in gl.static_range(len(left)):
        total = warpgroup_mma(left[index], right[index].permute((1, 0)), total, use_acc=index > 0, is_async=True)
    return total


@gluon.jit
def as_operands(weights: gl.tensor, totals: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """Round a result into the left operand for each chunk of `totals`. They are the same registers."""
    rounded = weights.to(DTYPE)
    return [gl.convert_layout(rounded, operand_layout(total.type.layout), assert_trivial=True) for total in totals]


@gluon.jit
def start_accumulate(totals: gl.tuple, weights: gl.tuple, block: gl.tuple) -> gl.tuple:
    """Begin `totals + weights @ block`, as one group of matmuls for each chunk."""
    pending = ()
    for index in gl.static_range(len(totals)):
        pending += (warpgroup_mma(weights[index], block[index], totals[index], is_async=True),)
    return pending


@gluon.jit
def finish(pending: gl.tuple, operands: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """Wait for `pending`, with `LATER` groups still running. Its register `operands` stay untouched until then."""
    return warpgroup_mma_wait(LATER, deps=pending + operands)[: len(pending)]


@gluon.jit
def by_row(values: gl.tensor, chunk: gl.tensor) -> gl.tensor:
    """A value for each row, shaped to broadcast over `chunk`."""
    return gl.convert_layout(values, gl.SliceLayout(1, chunk.type.layout), assert_trivial=True)[:, None]
