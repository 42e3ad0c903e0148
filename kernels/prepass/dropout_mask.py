"""The kernels' dropout mask written out, for derivatives that go through the reference."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..arguments import Call, ceil_div
from ..parts.dropout import dropout_state, survives
from ..parts.sequences import read_sizes, seq_info
from ..plan import Plan

_BLOCK = 64


@triton.jit(do_not_specialize=["first_row", "row_count"])
def write_dropout_mask(
    call: Call, keep: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    sizes = read_sizes(call.sizes)
    tiles = tl.cdiv(row_count, BLOCK)
    matrix = tl.program_id(0) // tiles
    seq = seq_info(call, sizes, matrix // sizes.heads, matrix % sizes.heads, V)
    rng = dropout_state(call, seq, V)
    rows = (tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    for start in range(0, sizes.k_len, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        pointers = keep + (matrix.to(tl.int64) * row_count + rows) * sizes.k_len + columns
        kept = survives(rng, seq, first_row + rows, columns)
        tl.store(pointers, kept.to(tl.int8), mask=(rows < row_count) & (columns < sizes.k_len))


def fill_dropout_mask(plan: Plan, seed: Any, first_row: int, row_count: int) -> None:
    keep = plan.script.result((*plan.batch_shape, plan.heads, row_count, plan.k_len), torch.int8)
    call = Call(seed=seed, sizes=plan.sizes, keep_rate=1.0 - plan.options.dropout_p)
    # A packed call's mask is that of one sample holding all its tokens.
    variant = plan.variant.without_scores()._replace(packed=False, query_mask=False, key_mask=False, dropout=True)
    grid = (plan.batches * plan.heads * ceil_div(row_count, _BLOCK),)
    plan.script.launch(write_dropout_mask, grid, call, keep, first_row, row_count, variant, _BLOCK)
