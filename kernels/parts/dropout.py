"""The dropout mask: a function of the seed and an element's position alone."""

import triton
import triton.language as tl

from fa_modules.core.problem import SEED_STEP_PER_SAMPLE

from ..arguments import Call
from .sequences import SeqInfo

SAMPLE_STEP = tl.constexpr(SEED_STEP_PER_SAMPLE)


@triton.jit
def dropout_state(call: Call, seq: SeqInfo, V: tl.constexpr) -> tl.tuple:
    """Two random words for this sample and head, from Philox, and the threshold below which a hash means keep."""
    if V.dropout:
        seed = tl.load(call.seed) + tl.cast(seq.batch, tl.int64) * SAMPLE_STEP + seq.head
        row_word, column_word, _, _ = tl.randint4x(seed, tl.cast(0, tl.int32))
        level = tl.minimum(tl.cast(call.keep_rate, tl.float32) * 4294967296.0, 4294967040.0).to(tl.uint32)
        rng = (row_word.to(tl.uint32, bitcast=True), column_word.to(tl.uint32, bitcast=True), level)
    else:
        rng = (seq.head, seq.head, seq.head)  # never read
    return rng


@triton.jit
def survives(rng: tl.tuple, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Philox for each element would cost more than the attention, so elements take one folded multiplication."""
    row_code = (seq.queries.origin + rows).to(tl.uint32) * 0x61C88647 + rng[0]
    column_code = (seq.keys.origin + columns).to(tl.uint32) * 0x2C1B3C6D + rng[1]
    wide = (row_code ^ column_code).to(tl.uint64) * 0x7FEB352D
    folded = (wide >> 32).to(tl.uint32) ^ wide.to(tl.uint32) ^ row_code
    return folded * 0x297A2D39 < rng[2]


@triton.jit
def drop(x: tl.tensor, rng: tl.tuple, seq: SeqInfo, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Zero the dropped elements. Dividing by the keep rate is left to the final scale."""
    if V.dropout:
        x = tl.where(survives(rng, seq, rows, columns), x, 0.0)
    return x
