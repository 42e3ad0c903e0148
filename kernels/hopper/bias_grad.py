"""dbias for a bias that the inner batch dimension shares, as rows of an MSA share their pair bias.

It runs where the backward kernel has not made dbias itself, and so computes the scores once more.
A program keeps a 128 x 128 tile of the bias and of its gradient in registers, and the samples stream past it.
"""

from typing import NamedTuple

from ..arguments import Call, read_size
from ..parts.dropout import drop, dropout_state
from ..parts.scales import Gradient, gradient_scales, product_scale
from ..parts.scores import in_window, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, later_seq, read_sizes, runs_here, seq_info, visible_in_tile
from . import tiles
from .blocks import (
    descriptors,
    fetch,
    fetch_vectors,
    in_stage,
    matrix_index,
    new_stages,
    partly_hidden,
    start_contract,
    visible_columns,
    zeros,
)
from .dialect import barrier, gl, gluon, warpgroup_mma_wait
from .layouts import plain_layout, product_layout, vector_layout
from .ring import Ring, claim, new_ring, publish, receive, release, reserve, stage_of

TILE = gl.constexpr(tiles.KEY_TILE)
ROWS = gl.constexpr(tiles.ROWS)  # of a warpgroup, and the keys that it takes at a time
LABEL_WORDS = gl.constexpr(8)


class BiasGradBuffers(NamedTuple):
    q: gl.tuple
    grad_out: gl.tuple
    vectors: gl.tensor
    k: gl.tuple
    v: gl.tuple
    labels: gl.tensor
    ring: Ring


class Label(NamedTuple):
    """What the loading warp finds out about a sample, which spares the warpgroups the wait for global memory."""

    sample: gl.tensor  # -1 after the last
    edges: gl.tensor  # a bit for each half of the keys, set where some pair is hidden
    scale: gl.tensor  # of the products
    gain: gl.tensor  # takes dP to the units of dbias
    delta_scale: gl.tensor


class BiasTask(NamedTuple):
    anchor: SeqInfo  # of the first sample
    last: gl.tensor
    query_start: gl.tensor
    key_start: gl.tensor


@gluon.jit
def _task(call: Call, splits: gl.tensor, V: gl.constexpr) -> BiasTask:
    """Programs that read the same samples are neighbours, so that they meet in the L2 cache."""
    sizes = read_sizes(call.sizes)
    key_tiles, query_tiles, splits = gl.cdiv(sizes.k_len, TILE), gl.cdiv(sizes.q_len, TILE), read_size(splits)
    tile, matrix = gl.program_id(0) % (key_tiles * query_tiles), gl.program_id(0) // (key_tiles * query_tiles)
    split, outer = matrix // sizes.heads % splits, matrix // sizes.heads // splits
    first = outer * sizes.inner + (split.to(gl.int64) * sizes.inner // splits).to(gl.int32)
    last = outer * sizes.inner + ((split + 1).to(gl.int64) * sizes.inner // splits).to(gl.int32)
    anchor = seq_info(call, sizes, first, matrix % sizes.heads, V)
    return BiasTask(anchor, last, tile // key_tiles * TILE, tile % key_tiles * TILE)


@gluon.jit
def _counts(call: Call, seq: SeqInfo, task: BiasTask, V: gl.constexpr) -> gl.tensor:
    queries = (task.query_start < seq.queries.end) & (task.query_start + TILE > seq.queries.first)
    keys = (task.key_start < seq.keys.end) & (task.key_start + TILE > seq.keys.first)
    return queries & keys & runs_here(call, seq, V)


@gluon.jit
def _label_of(call: Call, gradient: Gradient, seq: SeqInfo, task: BiasTask, V: gl.constexpr) -> Label:
    edges = gl.where(partly_hidden(seq.queries, task.query_start, TILE) | V.window, 3, 0)
    for half in gl.static_range(2):
        edges |= partly_hidden(seq.keys, task.key_start + half * ROWS, ROWS).to(gl.int32) << half
    scales = gradient_scales(call, gradient, seq, V)
    return Label(
        seq.sample, edges, product_scale(call, call.q, call.k, seq, V), scales.gain * scales.logits, scales.logits
    )


@gluon.jit
def _write_label(buffers: BiasGradBuffers, count: gl.tensor, fields: gl.tuple) -> None:
    places = gl.arange(0, LABEL_WORDS, gl.BlockedLayout([LABEL_WORDS], [32], [1], [0]))
    words = places * 0
    for index in gl.static_range(len(fields)):
        words = gl.where(places == index, fields[index].to(gl.int32, bitcast=True), words)
    buffers.labels.index(reserve(buffers.ring, count)).store(words)
    barrier()


@gluon.jit
def _read_label(buffers: BiasGradBuffers, count: gl.tensor) -> Label:
    """Waits for the stage. Every thread holds every word, so the sums cost nothing."""
    layout: gl.constexpr = gl.BlockedLayout([LABEL_WORDS], [32], [4], [0])
    words = buffers.labels.index(receive(buffers.ring, count)).load(layout)
    fields = [gl.sum(gl.where(gl.arange(0, LABEL_WORDS, layout) == index, words, 0), 0) for index in (0, 1, 2, 3, 4)]
    scale, gain, delta_scale = [field.to(gl.float32, bitcast=True) for field in fields[2:]]
    return Label(fields[0], fields[1], scale, gain, delta_scale)


@gluon.jit
def _load(
    call: Call, gradient: Gradient, splits: gl.tensor, sources: gl.tuple, buffers: BiasGradBuffers, V: gl.constexpr
) -> None:
    q_source, k_source, v_source, grad_source, vector_sources = sources
    task = _task(call, splits, V)
    count = 0
    for sample in range(task.anchor.sample, task.last):
        seq = later_seq(call, task.anchor, sample, V)
        if _counts(call, seq, task, V):
            _write_label(buffers, count, _label_of(call, gradient, seq, task, V))
            stage, arrival = claim(buffers.ring, count, TILE * (4 * (V.qk.width + V.v.width) + 12))
            k, v = in_stage(buffers.k, stage), in_stage(buffers.v, stage)
            fetch(k_source, matrix_index(call.k, seq, seq.kv_head), task.key_start, arrival, k, V.qk)
            fetch(v_source, matrix_index(call.v, seq, seq.kv_head), task.key_start, arrival, v, V.v)
            q, grad_out = in_stage(buffers.q, stage), in_stage(buffers.grad_out, stage)
            fetch(q_source, matrix_index(call.q, seq, seq.head), task.query_start, arrival, q, V.qk)
            fetch(grad_source, matrix_index(gradient.out, seq, seq.head), task.query_start, arrival, grad_out, V.v)
            fetch_vectors(vector_sources, seq, task.query_start, arrival, buffers.vectors, stage, V)
            count += 1
    _write_label(buffers, count, (gl.cast(-1, gl.int32),))
    publish(buffers.ring, count)


@gluon.jit
def _add_keys(
    total: gl.tensor,
    matmuls: gl.tuple,
    bias: gl.tensor,
    context: gl.tuple,
    call: Call,
    HALF: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    products, grad_weights = matmuls
    task, query_start, label, vectors = context
    row_max, log_weight, delta = vectors
    layout: gl.constexpr = products.type.layout
    key_start = task.key_start + HALF * ROWS
    row_steps, steps = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, ROWS, gl.SliceLayout(0, layout))
    rows, columns = (query_start + row_steps)[:, None], (key_start + steps)[None, :]
    seq = later_seq(call, task.anchor, label.sample, V)
    logits = to_logits(products, label.scale, bias, call, seq, rows, columns, V)[0]
    weights = weigh(logits, row_max[:, None], log2_scale(label.scale, V), log_weight[:, None], V)
    grad_weights = drop(grad_weights, dropout_state(call, seq, V), seq, rows, columns, V)
    excess = grad_weights * label.gain - (delta * label.delta_scale)[:, None]
    # Both branches use the exponentials, or the compiler would put them off and run out of registers.
    if label.edges >> HALF & 1 != 0:
        edge = later_seq(call, task.anchor, label.sample, V)  # again, so that only this branch reads the spans
        rows_seen = visible_in_tile(call.queries, edge.queries, query_start, row_steps, V.query_mask)
        seen = rows_seen[:, None] & visible_columns(call.keys, edge.keys, key_start, steps, V.key_mask)[None, :]
        total += gl.where(in_window(seen, edge, rows, columns, V), weights * excess, 0.0)
    else:
        total = gl.fma(weights, excess, total)
    return total


@gluon.jit
def _half(block: gl.tuple, stage: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    return [chunk.index(stage).slice(HALF * ROWS, ROWS) for chunk in block]


@gluon.jit
def _compute(
    call: Call, splits: gl.tensor, grad_bias: gl.tensor, buffers: BiasGradBuffers, GROUP: gl.constexpr, V: gl.constexpr
) -> None:
    """A warpgroup takes half of the queries."""
    layout: gl.constexpr = product_layout(ROWS)
    task = _task(call, splits, V)
    query_start = task.query_start + GROUP * ROWS
    rows = (query_start + gl.arange(0, ROWS, gl.SliceLayout(1, layout)))[:, None]
    columns = [task.key_start + first + gl.arange(0, ROWS, gl.SliceLayout(0, layout))[None, :] for first in (0, ROWS)]
    biases = [load_bias(call.bias, task.anchor, rows, keys, V) for keys in columns]
    totals = (zeros(ROWS, ROWS), zeros(ROWS, ROWS))
    count = 0
    label = _read_label(buffers, count)
    while label.sample >= 0:
        stage = stage_of(buffers.ring, count)
        q, grad_out = _half(buffers.q, stage, GROUP), _half(buffers.grad_out, stage, GROUP)
        vectors = [buffers.vectors.index(3 * stage + index).slice(GROUP * ROWS, ROWS) for index in (0, 1, 2)]
        context = (task, query_start, label, [vector.load(gl.SliceLayout(1, layout)) for vector in vectors])
        sums = ()
        for half in gl.static_range(2):
            k, v = _half(buffers.k, stage, half), _half(buffers.v, stage, half)
            pending = (start_contract(q, k), start_contract(grad_out, v))
            if half == 1:
                label = _read_label(buffers, count + 1)
            matmuls = warpgroup_mma_wait(0, deps=pending)
            if half == 1:
                release(buffers.ring, count)
            sums += (_add_keys(totals[half], matmuls, biases[half], context, call, half, V),)
        totals = sums
        count += 1

    sizes = task.anchor.sizes
    matrix = task.anchor.outer.to(gl.int64) * sizes.heads + task.anchor.head
    for half in gl.static_range(2):
        pointers = grad_bias + (matrix * sizes.q_len + rows) * sizes.k_len + columns[half]
        gl.atomic_add(pointers, totals[half], mask=(rows < sizes.q_len) & (columns[half] < sizes.k_len), sem="relaxed")


@gluon.jit
def hopper_bias_grad(
    call: Call,
    gradient: Gradient,
    grad_bias: gl.tensor,
    q_first: gl.tensor,
    q_second: gl.tensor,
    k_first: gl.tensor,
    k_second: gl.tensor,
    v_first: gl.tensor,
    v_second: gl.tensor,
    grad_first: gl.tensor,
    grad_second: gl.tensor,
    softmax: gl.tensor,
    delta: gl.tensor,
    splits: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`grad_bias` is zeroed fp32. One split makes the result bit-exact."""
    buffers = BiasGradBuffers(
        new_stages(q_first.dtype, T.stages, TILE, V.qk),
        new_stages(q_first.dtype, T.stages, TILE, V.v),
        gl.allocate_shared_memory(gl.float32, [3 * T.stages, TILE], vector_layout()),
        new_stages(q_first.dtype, T.stages, TILE, V.qk),
        new_stages(q_first.dtype, T.stages, TILE, V.v),
        gl.allocate_shared_memory(gl.int32, [T.stages, LABEL_WORDS], plain_layout()),
        new_ring(T.stages, 2),
    )
    sources = (
        descriptors(q_first, q_second, V.qk),
        descriptors(k_first, k_second, V.qk),
        descriptors(v_first, v_second, V.v),
        descriptors(grad_first, grad_second, V.v),
        (softmax, delta),
    )
    gl.warp_specialize(
        [
            (_compute, (call, splits, grad_bias, buffers, gl.constexpr(0), V)),
            (_compute, (call, splits, grad_bias, buffers, gl.constexpr(1), V)),
            (_load, (call, gradient, splits, sources, buffers, V)),
        ],
        [4, 1],
        [T.registers, T.loader_registers],
    )
