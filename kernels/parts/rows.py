"""What is kept for each query between the passes: its softmax statistics, and its delta in the backward pass.

Each sample's rows start on a multiple of ROW_STEP, and each buffer ends in ROW_SLACK spare entries. So whole tiles
load as unmasked vectors, and what lies past a sample's end is cleared afterwards, in edge tiles alone.
"""

import triton
import triton.language as tl

from ..arguments import Call
from .scales import LN_2, validity
from .sequences import Site, tile_slots

ROW_STEP = tl.constexpr(4)
ROW_SLACK = tl.constexpr(256)
MODEST_PEAK = tl.constexpr(128.0)  # in powers of two; fp32 then holds a log-weight to 2**-17


@triton.jit
def plane_length(site: Site, V: tl.constexpr) -> tl.tensor:
    return tile_slots(site.sizes, site.sizes.q_len, ROW_STEP, V) * ROW_STEP


@triton.jit
def row_offset(site: Site, PLANES: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Of this site's first query in a `[batch, heads, PLANES, plane_length]` buffer."""
    offset = (site.batch.to(tl.int64) * site.sizes.heads + site.head) * PLANES * plane_length(site, V)
    if V.packed:
        offset += (site.queries.origin // ROW_STEP + site.sample) * ROW_STEP
    return offset


@triton.jit
def lse_offset(site: Site) -> tl.tensor:
    """Of this site's first query in a plain `[batch, heads, q_len]`."""
    return (site.batch.to(tl.int64) * site.sizes.heads + site.head) * site.sizes.q_len + site.queries.origin


@triton.jit
def store_softmax(
    call: Call,
    lse: tl.tensor,
    site: Site,
    rows: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    rate: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A large peak stays apart from the sum: one log-sum-exp near -1e9 would lose the sum.

    A modest one goes into the log-weight and is stored as 0, so that a backward pass may skip a head's peaks.
    """
    exists = rows < site.queries.length
    log_total = tl.log2(tl.where(live, total * 0.5**V.weight_shift, 1.0))
    peak = tl.where(live, peak, 0.0)
    modest = tl.abs(peak * rate) < (MODEST_PEAK if V.parts == 1 else 0.0)
    log_weight = V.weight_shift - log_total - tl.where(modest, peak * rate, 0.0)
    pointers = call.softmax + row_offset(site, 2, V) + rows
    tl.store(pointers, tl.where(modest, 0.0, peak), mask=exists)
    tl.store(pointers + plane_length(site, V), tl.where(live, log_weight, float("-inf")), mask=exists)
    if V.lse:
        value = tl.where(live, peak * (rate * LN_2) + log_total * LN_2, float("-inf"))
        tl.store(lse + lse_offset(site) + rows, value * validity(site), mask=exists)


@triton.jit
def load_softmax(call: Call, site: Site, rows: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The peak and log-weight with which `weigh` gives normalised weights. An empty row's log-weight is -inf."""
    pointers = call.softmax + row_offset(site, 2, V) + rows
    return tl.load(pointers), tl.load(pointers + plane_length(site, V))


@triton.jit
def clear_rows(seen: tl.tensor, peak: tl.tensor, log_weight: tl.tensor, delta: tl.tensor) -> tl.tuple:
    return tl.where(seen, peak, 0.0), tl.where(seen, log_weight, float("-inf")), tl.where(seen, delta, 0.0)
