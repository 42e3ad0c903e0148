"""The records that kernels take as arguments, and how buffers become them.

Triton compiles a kernel anew whenever an integer inside a tuple turns 1 or stops being a multiple of 16. So strides
travel in bytes, over rows aligned to 16 bytes, and sizes travel multiplied by 16: no length can cause a compilation.
"""

from typing import Any, NamedTuple

from torch import Tensor

ALIGNMENT = 16


class Strides(NamedTuple):
    """In bytes; 0 where a dimension is broadcast."""

    outer: int
    inner: int
    head: int
    row: int
    low: int = 0  # from the high part of a split operand to its low part


class View(NamedTuple):
    """A matrix for each sample and head, with contiguous rows."""

    data: Any
    strides: Strides
    units: Any = None  # of a cast operand, [samples, heads, 2]: what a stored 1 is worth, and the longest stored row


class Sizes(NamedTuple):
    """Each multiplied by ALIGNMENT."""

    samples: int  # batch entries, or packed segments
    inner: int  # the second batch dimension
    heads: int
    group: int  # query heads to a key head
    q_len: int
    k_len: int
    window_left: int
    window_right: int
    bottom_right: int


class Spans(NamedTuple):
    """Which tokens of each sample count, among the queries or among the keys."""

    table: Any = None  # int32 [samples, SPAN_FIELDS]
    keep: Any = None  # int32 [samples, length / 32]: a padding mask, a bit for each token


class Call(NamedTuple):
    """What every kernel of one attention call needs. Absent parts are None."""

    q: Any
    k: Any
    v: Any
    bias: Any
    mask: Any
    slopes: Any  # fp32 [samples, heads]
    queries: Spans
    keys: Spans
    seed: Any
    split: Any  # int32 [1 + samples * kv_heads]: whether any head runs as hi + lo, then whether each does
    softmax: Any  # each query's peak and log-weight; see `parts.rows`
    residual: Any  # int8, like the output; see `parts.residual`
    sizes: Sizes
    scale: float
    softcap: float
    keep_rate: float

    def without_scores(self) -> "Call":
        return Call(
            None, None, None, None, None, None, self.queries, self.keys, None, self.split, None, None, *self[-4:]
        )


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
    scaled: bool  # operands were cast, and have units
    parts: int  # 2 for hi + lo
    gated: bool  # runs only the heads that `Call.split` gives to its number of parts
    weight_shift: int  # softmax weights are scaled by 2**weight_shift, to use the range of fp16
    packed: bool
    query_mask: bool
    key_mask: bool
    window: bool
    bias: Extent
    mask: Extent
    alibi: bool
    softcap: bool
    dropout: bool
    lse: bool
    residual: bool

    def without_scores(self) -> "Variant":
        off = {"window": False, "alibi": False, "softcap": False, "dropout": False, "lse": False, "residual": False}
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
