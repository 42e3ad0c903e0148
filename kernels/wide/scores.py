"""Fill the workspace with P and dS."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, Channels, View, read_size
from ..parts.dropout import drop, dropout_state
from ..parts.rows import clear_rows, load_softmax, row_offset
from ..parts.scales import Gradient, gradient_scales, product_scale
from ..parts.score_grads import load_anchor, score_grads
from ..parts.scores import hide, load_bias, log2_scale, to_logits, weigh
from ..parts.sequences import SeqInfo, read_sizes, runs_here, seq_info, visible
from ..parts.walk import walk
from ..portable.blocks import load_block

TILE = tl.constexpr(128)


class Region(NamedTuple):
    """A rectangle of the scores, in each of several heads. All but the workspace are multiplied by ALIGNMENT."""

    workspace: tl.tensor  # [heads, P or dS, parts, rows, columns]
    first_head: int  # counted over all samples
    first_row: int  # in tiles, like the next three
    first_column: int
    rows: int
    columns: int


class WideTiling(NamedTuple):
    step: int  # tokens that a matmul takes at a time
    qk: Channels  # the channels that a program takes at a time
    v: Channels


@triton.jit
def region_seq(call: Call, region: Region, V: tl.constexpr) -> tl.tuple:
    """The head that the grid's last axis names, and whether it exists and this variant computes it."""
    sizes = read_sizes(call.sizes)
    head = read_size(region.first_head) + tl.program_id(2)
    seq = seq_info(call, sizes, tl.minimum(head // sizes.heads, sizes.samples - 1), head % sizes.heads, V)
    return seq, (head < sizes.samples * sizes.heads) & runs_here(call, seq, V)


@triton.jit
def scores_at(
    region: Region, rows: tl.tensor, columns: tl.tensor, PLANE: tl.constexpr, PART: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    height, width = read_size(region.rows) * TILE, read_size(region.columns) * TILE
    matrix = (tl.program_id(2) * 2 + PLANE) * V.parts + PART
    corner = (matrix * height - read_size(region.first_row) * TILE).to(tl.int64) * width
    return region.workspace + corner - read_size(region.first_column) * TILE + rows.to(tl.int64) * width + columns


@triton.jit
def _contract(
    left: View, right: View, seq: SeqInfo, place: tl.tuple, CHANNELS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """The products of `portable.blocks.contract`, in its order, with the channels streamed."""
    query_start, rows_seen, key_start, columns_seen = place
    total = tl.zeros([TILE, TILE], tl.float32)
    for term in tl.static_range(4 - 2 * V.parts, 3):  # lo * hi, hi * lo, hi * hi
        for channel in range(0, CHANNELS.dim, CHANNELS.width):
            queries = load_block(left, seq, query_start, rows_seen, channel, CHANNELS, False, V)
            keys = load_block(right, seq, key_start, columns_seen, channel, CHANNELS, True, V)
            total = tl.dot(queries[(term == 0) * 1][0], tl.trans(keys[(term == 1) * 1][0]), total)
    return total


@triton.jit
def _store(
    region: Region, rows: tl.tensor, columns: tl.tensor, x: tl.tensor, PLANE: tl.constexpr, V: tl.constexpr
) -> None:
    high = x.to(region.workspace.dtype.element_ty)
    tl.store(scores_at(region, rows, columns, PLANE, 0, V), high)
    if V.parts == 2:
        tl.store(scores_at(region, rows, columns, PLANE, 1, V), (x - high.to(tl.float32)).to(high.dtype))


@triton.jit
def _fill_tile(
    call: Call,
    gradient: Gradient,
    region: Region,
    seq: SeqInfo,
    query_start: tl.tensor,
    key_start: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, columns = query_start + tl.arange(0, TILE), key_start + tl.arange(0, TILE)
    rows_seen = visible(call.queries, seq.queries, rows, V.query_mask)
    columns_seen = visible(call.keys, seq.keys, columns, V.key_mask)
    place = (query_start, rows_seen, key_start, columns_seen)
    row_max, log_weight = load_softmax(call, seq, rows, V)
    delta = tl.load(gradient.delta + row_offset(seq, 1, V) + rows)
    row_max, log_weight, delta = clear_rows(rows_seen, row_max, log_weight, delta)
    anchor = load_anchor(gradient, seq, rows, V)
    rows, columns = rows[:, None], columns[None, :]
    scale, rng = product_scale(call, call.q, call.k, seq, V), dropout_state(call, seq, V)

    products = _contract(call.q, call.k, seq, place, T.qk, V)
    bias = load_bias(call.bias, seq, rows, columns, V)
    logits, cap_slope = to_logits(products, scale, bias, call, seq, rows, columns, V)
    seen = rows_seen[:, None] & columns_seen[None, :]
    logits = hide(logits, seen, seq, rows, columns, V)
    weights = weigh(logits, row_max[:, None], log2_scale(scale, V), log_weight[:, None], V)
    _store(region, rows, columns, drop(weights, rng, seq, rows, columns, V), 0, V)
    grad_weights = drop(_contract(gradient.out, call.v, seq, place, T.v, V), rng, seq, rows, columns, V)
    gain = gradient_scales(call, gradient, seq, V).gain
    grad_scores = score_grads(weights, grad_weights, gain, anchor[:, None], delta[:, None], V) * cap_slope
    _store(region, rows, columns, grad_scores, 1, V)


@triton.jit
def wide_scores(call: Call, gradient: Gradient, region: Region, V: tl.constexpr, T: tl.constexpr) -> None:
    seq, wanted = region_seq(call, region, V)
    key_tile = read_size(region.first_column) + tl.program_id(0)
    query_start = (read_size(region.first_row) + tl.program_id(1)) * TILE
    route = walk(call, seq, query_start, TILE, TILE, False, V)
    if wanted:
        if (route.count > 0) & (key_tile >= route.first) & (key_tile < route.first + route.count + route.skip):
            _fill_tile(call, gradient, region, seq, query_start, key_tile * TILE, V, T)
        else:
            rows, columns = query_start + tl.arange(0, TILE)[:, None], key_tile * TILE + tl.arange(0, TILE)[None, :]
            for plane in tl.static_range(2):
                _store(region, rows, columns, tl.zeros([TILE, TILE], tl.float32), plane, V)
