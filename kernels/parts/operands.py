"""Addresses of q, k, v and their gradients."""

import triton
import triton.language as tl

from ..arguments import View
from .sequences import SeqInfo


@triton.jit
def in_elements(view: View, byte_count: tl.tensor) -> tl.tensor:
    return byte_count // (view.data.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def row_stride(view: View) -> tl.tensor:
    return in_elements(view, view.strides.row)


@triton.jit
def matrix_at(view: View, seq: SeqInfo, head: tl.tensor) -> tl.tensor:
    return (
        view.data
        + seq.outer.to(tl.int64) * in_elements(view, view.strides.outer)
        + seq.inner.to(tl.int64) * in_elements(view, view.strides.inner)
        + head.to(tl.int64) * in_elements(view, view.strides.head)
    )


@triton.jit
def token_at(view: View, seq: SeqInfo, position: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    origin = seq.keys.origin if OF_KEYS else seq.queries.origin
    matrix = matrix_at(view, seq, seq.kv_head if OF_KEYS else seq.head)
    return matrix + (origin + position).to(tl.int64) * row_stride(view)


@triton.jit
def result_at(
    result: tl.tensor, seq: SeqInfo, positions: tl.tensor, DIM: tl.constexpr, OF_KEYS: tl.constexpr
) -> tl.tensor:
    """Rows of a contiguous `[batch, length, heads, DIM]`. Key gradients too have a head for each query head."""
    length = seq.sizes.k_len if OF_KEYS else seq.sizes.q_len
    origin = seq.keys.origin if OF_KEYS else seq.queries.origin
    tokens = seq.batch.to(tl.int64) * length + origin + positions
    return result + (tokens * seq.sizes.heads + seq.head) * DIM


@triton.jit
def split_offset(seq: SeqInfo, split: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The rows of dk or dv that belong to earlier splits of the queries."""
    batches = 1 if V.packed else seq.sizes.samples
    return split.to(tl.int64) * batches * seq.sizes.k_len * seq.sizes.heads


@triton.jit
def key_norms_at(key_norms: tl.tensor, seq: SeqInfo, OF_K: tl.constexpr) -> tl.tensor:
    """This sample's and head's first key in `Gradient.key_norms`: for dk, or for dv."""
    head = seq.batch.to(tl.int64) * (seq.sizes.heads // seq.sizes.group) + seq.kv_head
    return key_norms + (2 * head + (0 if OF_K else 1)) * seq.sizes.k_len + seq.keys.origin
