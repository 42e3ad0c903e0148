"""One pass over dk and dv: their norms, and from each key's share of them, which keys got the weight.

The longest key would be a safe stand-in for those, but it would raise a quarter of the heads of trained models.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call, read_size
from ..cast.summary import load_row_squares, load_summary
from ..parts.operands import key_norms_at
from ..parts.scales import Gradient, gradient_scales
from ..parts.sequences import SeqInfo, read_sizes, runs_here, seq_info
from .margins import Attended
from .norms import row_squares

MOST_CHUNKS = tl.constexpr(32)
SUM_FIELDS = tl.constexpr(11)


class KeySums(NamedTuple):
    """Several programs share a key head, each with a chunk of its keys and a record of sums.

    A record holds the units in which dk and dv are measured. Then, with dk, dv, k and v standing for a row's squared
    norm, the sums of dk, dv, dk * k, dk * v, dv * v, dk², (dk * k)², dv * v * k and dk * k².
    """

    records: tl.tensor  # fp32 [samples, kv_heads, chunks, SUM_FIELDS]
    chunks: int  # multiplied by ALIGNMENT


@triton.jit
def _units(call: Call, gradient: Gradient, first: SeqInfo, V: tl.constexpr) -> tl.tuple:
    """Of roughly the size of dk and dv, so that their squares fit in fp32."""
    k_unit, v_unit = tl.cast(1e-36, tl.float32), tl.cast(1e-36, tl.float32)
    for head in range(first.head, first.head + first.sizes.group):
        seq = seq_info(call, first.sizes, first.sample, tl.cast(head, tl.int32), V)
        q, grad = load_summary(call.q, seq, V.qk.dim, False, V), load_summary(gradient.out, seq, V.v.dim, False, V)
        logit_scale = gradient_scales(call, gradient, seq, V).logits * 2.0**V.weight_shift
        if not V.lse:  # a head with no gradient has scales of 1, which may dwarf the others'
            logit_scale = tl.where(grad.longest > 0, logit_scale, 0.0)
        k_unit = tl.maximum(k_unit, q.longest * call.softmax_scale * logit_scale)
        v_unit = tl.maximum(v_unit, grad.longest)
    return k_unit, v_unit


@triton.jit
def _squares(
    gradient: Gradient,
    grad: tl.tensor,
    seq: SeqInfo,
    keys: tl.tensor,
    unit: tl.tensor,
    OF_K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The squared norms of some rows of dk or dv. They are measured here unless the backward has left them."""
    if gradient.key_norms is None:
        return row_squares(grad, seq, keys, unit, V.qk.dim if OF_K else V.v.dim, True)
    else:
        norms = tl.load(key_norms_at(gradient.key_norms, seq, OF_K) + keys, mask=keys < seq.keys.end, other=0.0)
        return (norms * (1.0 / unit)) * (norms * (1.0 / unit))


@triton.jit
def measure_key_grads(
    call: Call, gradient: Gradient, grads: tl.tuple, sums: KeySums, V: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Heads vary fastest, since they are neighbours in memory."""
    step: tl.constexpr = TILE // (triton.next_power_of_2(max(V.qk.dim, V.v.dim)) if gradient.key_norms is None else 8)
    sizes, chunks = read_sizes(call.sizes), read_size(sums.chunks)
    kv_heads = sizes.heads // sizes.group
    chunk, sample = tl.program_id(0) // kv_heads % chunks, tl.program_id(0) // kv_heads // chunks
    seq = seq_info(call, sizes, sample, tl.program_id(0) % kv_heads * sizes.group, V)
    if runs_here(call, seq, V):
        k, v = load_summary(call.k, seq, V.qk.dim, True, V), load_summary(call.v, seq, V.v.dim, True, V)
        k_unit, v_unit = _units(call, gradient, seq, V)
        zeros = tl.zeros([step], tl.float32)
        dk, dv, dk_k, dk_v, dv_v = zeros, zeros, zeros, zeros, zeros
        dk_dk, dk_k_dk_k, dv_v_k, dk_k_k = zeros, zeros, zeros, zeros
        for start in range(seq.keys.first + chunk * step, seq.keys.end, chunks * step):
            keys = start + tl.arange(0, step)
            k_squares = load_row_squares(call.k, k, seq, keys, True)
            v_squares = load_row_squares(call.v, v, seq, keys, True)
            dk_squares = _squares(gradient, grads[1], seq, keys, k_unit, True, V)
            dv_squares = _squares(gradient, grads[2], seq, keys, v_unit, False, V)
            dk += dk_squares
            dv += dv_squares
            dk_k += dk_squares * k_squares
            dk_v += dk_squares * v_squares
            dv_v += dv_squares * v_squares
            dk_dk += dk_squares * dk_squares
            dk_k_dk_k += dk_squares * k_squares * dk_squares * k_squares
            dv_v_k += dv_squares * v_squares * k_squares
            dk_k_k += dk_squares * k_squares * k_squares
        record = sums.records + ((sample.to(tl.int64) * kv_heads + seq.kv_head) * chunks + chunk) * SUM_FIELDS
        tl.store(record, k_unit)
        tl.store(record + 1, v_unit)
        totals = (dk, dv, dk_k, dk_v, dv_v, dk_dk, dk_k_dk_k, dv_v_k, dk_k_k)
        for index in tl.static_range(len(totals)):
            tl.store(record + 2 + index, tl.sum(totals[index], 0))


@triton.jit
def _total(records: tl.tensor, sums: KeySums, FIELD: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, MOST_CHUNKS)
    return tl.sum(tl.load(records + chunks * SUM_FIELDS + FIELD, mask=chunks < read_size(sums.chunks), other=0.0), 0)


@triton.jit
def _share(weighted: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """1 if the weights tell nothing."""
    mean = weighted / weights
    return tl.where((mean > 0) & (mean < 1), mean, 1.0)


@triton.jit
def read_key_sums(call: Call, sums: KeySums, seq: SeqInfo, V: tl.constexpr) -> tl.tuple:
    """The norms of dk and dv, and the `Attended` keys, which count for no less than the mean row."""
    head = seq.sample.to(tl.int64) * (seq.sizes.heads // seq.sizes.group) + seq.kv_head
    records = sums.records + head * read_size(sums.chunks) * SUM_FIELDS
    k, v = load_summary(call.k, seq, V.qk.dim, True, V), load_summary(call.v, seq, V.v.dim, True, V)
    dk, dv, dk_k = _total(records, sums, 2), _total(records, sums, 3), _total(records, sums, 4)
    v_square = tl.maximum(_share(_total(records, sums, 5), dk), _share(_total(records, sums, 6), dv))
    attended = Attended(
        tl.maximum(_share(dk_k, dk), tl.sum(k.squares, 0)),
        tl.maximum(v_square, tl.sum(v.squares, 0)),
        _share(_total(records, sums, 9), dv),
        _share(_total(records, sums, 10), dk_k),
        _share(_total(records, sums, 7) / dk, dk),
        _share(_total(records, sums, 8) / dk_k, dk_k),
    )
    return tl.sqrt(dk) * tl.load(records), tl.sqrt(dv) * tl.load(records + 1), attended
