"""The kernels that raise flags in `Call.hi_lo`. A program judges a key head and the query heads that share it."""

import triton
import triton.language as tl

from ..arguments import Call, read_size
from ..parts.scales import Gradient, Tangents
from ..parts.sequences import SeqInfo, hi_lo_flag, read_sizes, seq_info
from .key_grads import KeySums, read_key_sums
from .noise import gradient_noise, hypot, output_noise, tangent_noise
from .norms import LIMIT, drowns, span_drowns

_ELEMENTS_TO_A_ROW = tl.constexpr(16)  # a tile holds this many times fewer queries' figures than elements of a result


@triton.jit
def _query_head(call: Call, member: tl.tensor, V: tl.constexpr) -> SeqInfo:
    """One of this program's group."""
    sizes = read_sizes(call.sizes)
    kv_heads = sizes.heads // sizes.group
    head = tl.program_id(0) % kv_heads * sizes.group + tl.cast(member, tl.int32)
    return seq_info(call, sizes, tl.program_id(0) // kv_heads, head, V)


@triton.jit
def _raise_unless(fine: tl.tensor, call: Call, seq: SeqInfo) -> None:
    tl.store(hi_lo_flag(call, seq), 1, mask=~fine)
    tl.store(call.hi_lo, 1, mask=~fine)


@triton.jit
def check_output(call: Call, out: tl.tensor, V: tl.constexpr, TILE: tl.constexpr) -> None:
    first = _query_head(call, 0, V)
    fine = tl.cast(True, tl.int1)
    for member in range(first.sizes.group):
        seq = _query_head(call, member, V)
        noise, relative = output_noise(call, seq, TILE // _ELEMENTS_TO_A_ROW, V)
        fine &= (relative <= LIMIT) & drowns(out, noise, seq, V.v.dim, TILE)
    _raise_unless(fine, call, first)


@triton.jit
def check_gradients(
    call: Call,
    forward_hi_lo: tl.tensor,
    gradient: Gradient,
    grad_q: tl.tensor,
    sums: KeySums,
    logit_noise: tl.tensor,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Leaves in `logit_noise`, if given, the noise in dS of each key head that stays on fp16."""
    first = _query_head(call, 0, V)
    fine = tl.load(forward_hi_lo + 1 + tl.program_id(0)) == 0
    zero = tl.cast(0.0, tl.float32)
    of_logits, of_k, of_v, k_per_v = zero, zero, zero, zero
    if fine:
        k_norm, v_norm, attended = read_key_sums(call, sums, first, V)
        for member in range(first.sizes.group):
            seq = _query_head(call, member, V)
            noise = gradient_noise(call, gradient, attended, seq, TILE // _ELEMENTS_TO_A_ROW, V)
            fine &= (noise.relative <= LIMIT) & drowns(grad_q, noise.q, seq, V.qk.dim, TILE)
            of_logits, of_k, of_v = hypot(of_logits, noise.logits), hypot(of_k, noise.k), hypot(of_v, noise.v)
            k_per_v = tl.maximum(k_per_v, noise.k_per_v)
        fine &= (of_k <= k_norm * LIMIT) & (k_per_v * v_norm <= k_norm * LIMIT) & (of_v <= v_norm * LIMIT)
    _raise_unless(fine, call, first)
    if logit_noise is not None:
        tl.store(logit_noise + tl.program_id(0), tl.where(fine, of_logits, 0.0))


@triton.jit
def check_tangent(
    call: Call, forward_hi_lo: tl.tensor, tangents: Tangents, results: tl.tuple, V: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`results` are the tangents of out and lse."""
    first = _query_head(call, 0, V)
    fine = tl.load(forward_hi_lo + 1 + tl.program_id(0)) == 0
    if fine:
        for member in range(first.sizes.group):
            seq = _query_head(call, member, V)
            noise, relative = tangent_noise(call, tangents, results[1], seq, TILE // _ELEMENTS_TO_A_ROW, V)
            fine &= (relative <= LIMIT) & drowns(results[0], noise, seq, V.v.dim, TILE)
    _raise_unless(fine, call, first)


@triton.jit
def _feeders(places: tl.tensor, counts: tl.tuple, shape: tl.tuple) -> tl.tensor:
    """The indices of the key heads that add to this program's part of dbias. Each axis is its own or is shared."""
    own, index, stride = tl.program_id(0), places * 0, 1
    for axis in tl.static_range(2, -1, -1):
        shared = counts[axis] // shape[axis]
        index += (own % shape[axis] + places % shared) * stride
        own, places, stride = own // shape[axis], places // shared, stride * counts[axis]
    return index


@triton.jit(do_not_specialize=["size"])
def check_bias_grad(
    call: Call, logit_noise: tl.tensor, grad_bias: tl.tensor, shape: tl.tuple, size: tl.tensor, TILE: tl.constexpr
) -> None:
    """dbias is `shape` parts of `size` elements, and a key head adds to one part only.

    A sum can't be taken apart again, so a part that fails is cleared, and all heads that add to it rise.
    """
    sizes = read_sizes(call.sizes)
    counts = (sizes.samples // sizes.inner, sizes.inner, sizes.heads // sizes.group)
    shape = (read_size(shape[0]), read_size(shape[1]), read_size(shape[2]))
    feeders = counts[0] * counts[1] * counts[2] // tl.num_programs(0)
    step: tl.constexpr = TILE // 32
    noises = tl.zeros([step], tl.float32)
    for start in range(0, feeders, step):
        places = start + tl.arange(0, step)
        noises = hypot(noises, tl.load(logit_noise + _feeders(places, counts, shape), mask=places < feeders, other=0.0))
    largest = tl.max(noises, 0)
    noises /= tl.where(largest > 0, largest, 1.0)
    part = grad_bias + tl.program_id(0).to(tl.int64) * size
    if not span_drowns(part, size, largest * tl.sqrt(tl.sum(noises * noises, 0)), TILE):
        tl.store(call.hi_lo, 1)
        for start in range(0, feeders, step):
            places = start + tl.arange(0, step)
            tl.store(call.hi_lo + 1 + _feeders(places, counts, shape), 1, mask=places < feeders)
        for tile in range(tl.cdiv(size, TILE)):
            elements = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
            tl.store(part + elements, 0.0, mask=elements < size)
