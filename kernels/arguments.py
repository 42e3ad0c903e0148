"""The records that kernels take as arguments, and how buffers become them.

Triton compiles a kernel anew whenever an integer inside a tuple turns 1 or stops being a multiple of 16. So strides
travel in bytes, over rows aligned to 16 bytes, and sizes travel multiplied by 16: no length can cause a compilation.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16
SIZE_SHIFT = tl.constexpr(ALIGNMENT.bit_length() - 1)


@triton.jit
def read_size(size: tl.tensor) -> tl.tensor:
    """In a kernel, a size that the host multiplied by ALIGNMENT."""
    return (size >> SIZE_SHIFT).to(tl.int32)


class Strides(NamedTuple):
    """In bytes; 0 where a dimension is broadcast."""

    outer: int
    inner: int
    head: int
    row: int
    low: int = 0  # from the hi part of a hi + lo operand to its lo part


class Statistics(NamedTuple):
    """Of an operand that was cast under "auto". `cast/summary.py` reads them."""

    summary: Any  # fp32 [samples, heads, SUMMARY_FIELDS + 2 * dim]
    row_squares: Any  # fp32 [batches, heads, length]


class View(NamedTuple):
    """A matrix for each sample and head, with contiguous rows."""

    data: Any
    strides: Strides
    scales: Any = None  # if cast, [samples, heads, 2]: the dequantisation scale, and the largest norm of a stored row
    statistics: Any = None


class Sizes(NamedTuple):
    """Each multiplied by ALIGNMENT."""

    samples: int  # batch entries, or packed segments
    inner: int  # the second batch dimension
    heads: int
    group: int  # query heads to a key head
    q_len: int
    k_len: int
    rules: Any  # a `parts.mask_rules.MaskRules`


class Spans(NamedTuple):
    """Which tokens of each sample count, among the queries or among the keys."""

    table: Any = None  # int32 [samples, SPAN_FIELDS]
    keep: Any = None  # int32 [samples, length / 32]: a padding mask, a bit for each token


class Call(NamedTuple):
    """What every kernel of one attention call needs. Absent parts are None."""

    q: Any = None
    k: Any = None
    v: Any = None
    bias: Any = None
    mask: Any = None
    sparse_mask: Any = None
    slopes: Any = None  # ALiBi's; fp32 [samples, heads]
    queries: Spans = Spans()
    keys: Spans = Spans()
    seed: Any = None
    hi_lo: Any = None  # under "auto", int32 [1 + samples * kv_heads]: whether any head runs as hi + lo, then each
    softmax: Any = None  # each query's row maximum and log-weight; see `parts.rows`
    largest_weights: Any = None  # under "auto", each query's; laid out like one plane of `softmax`
    residual: Any = None  # int8, like the output; see `parts.residual`
    sizes: Any = None  # a `Sizes`
    softmax_scale: float = 1.0
    softcap: float = 0.0
    keep_rate: float = 1.0  # 1 - dropout_p

    def without_scores(self) -> "Call":
        """For kernels that read no scores, so that calls which differ only in these share them."""
        unread = (
            "q",
            "k",
            "v",
            "bias",
            "mask",
            "sparse_mask",
            "slopes",
            "seed",
            "softmax",
            "largest_weights",
            "residual",
        )
        return self._replace(**dict.fromkeys(unread))  # type: ignore[arg-type]


class Channels(NamedTuple):
    """A head's channels, as chunks whose widths are powers of two."""

    dim: int
    starts: tuple[int, ...]
    widths: tuple[int, ...]
    width: int  # of all chunks


class Extent(NamedTuple):
    """Along which axes of the score matrix a bias or mask varies."""

    present: bool = False
    by_query: bool = False
    by_key: bool = False


class Variant(NamedTuple):
    """What a kernel is compiled for. A feature that is off costs nothing."""

    qk: Channels
    v: Channels
    scaled: bool  # operands were cast, and have scales
    parts: int  # 2 for hi + lo
    auto: bool  # one of the two variants of precision "auto"; `Call.hi_lo` says which heads each computes
    weight_shift: int  # softmax weights are scaled by 2**weight_shift, to use the range of fp16
    packed: bool
    query_mask: bool
    key_mask: bool
    window: bool  # some rule of `parts.mask_rules` hides pairs
    bias: Extent
    mask: Extent
    sparse: bool
    alibi: bool
    softcap: bool
    dropout: bool
    lse: bool
    residual: bool

    def without_scores(self) -> "Variant":
        off = dict.fromkeys(("window", "sparse", "alibi", "softcap", "dropout", "lse", "residual"), False)
        return self._replace(bias=Extent(), mask=Extent(), **off)  # type: ignore[arg-type]


def ceil_div(count: int, step: int) -> int:
    return (count + step - 1) // step


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def one_chunk(dim: int, width: int | None = None) -> Channels:
    width = width or max(16, next_power_of_two(dim))
    return Channels(dim, (0,), (width,), width)


def channels(dim: int) -> Channels:
    """Cover `dim` with at most two chunks, so that 72 channels cost 64 + 16 and not 128."""
    whole = max(16, next_power_of_two(dim))
    first = whole // 2
    second = max(16, next_power_of_two(dim - first))
    if second >= first:
        return one_chunk(dim)
    return Channels(dim, (0, first), (first, second), first + second)


def view_of(buffer: Any, tokens: bool = True) -> View:
    """Of a readable `[*batch, length, heads, dim]` if `tokens`, else of `[*batch, heads, q_len, k_len]`."""
    sized = zip(buffer.shape[:-1], buffer.stride(), strict=False)
    outer, inner, first, second = [0, 0, *(stride * buffer.itemsize if size > 1 else 0 for size, stride in sized)][-4:]
    return View(buffer, Strides(outer, inner, second, first) if tokens else Strides(outer, inner, first, second))


def extent(tensor: Tensor | None) -> Extent:
    return Extent() if tensor is None else Extent(True, tensor.shape[-2] > 1, tensor.shape[-1] > 1)
