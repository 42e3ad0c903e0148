"""TMA descriptors of a call's tensors, in the order in which the kernels take them."""

import functools
from typing import Any

from ..arguments import ALIGNMENT, Call, Channels, Variant, View
from ..family import Backward
from ..plan import Plan
from ..portable.pre_and_post import SumLayout
from ..runtime.buffers import Buffer
from .dialect import TensorDescriptor
from .layouts import shared_layout, vector_layout
from .tiles import ROWS


@functools.cache
def _layout(rank: int, width: int, itemsize: int) -> Any:
    return vector_layout() if rank == 1 else shared_layout(width, itemsize * 8, rank)


def _descriptor(data: Buffer, sizes: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...]) -> Any:
    """`strides` are in bytes, and leave out the last dimension's."""
    shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=False)] + [sizes[-1]]
    elements = [(stride or ALIGNMENT) // data.itemsize for stride in strides] + [1]
    block_shape = [1] * (len(sizes) - len(block)) + list(block)
    return TensorDescriptor(data, shape, elements, block_shape, _layout(len(sizes), block[-1], data.itemsize))


def _tokens(plan: Plan, view: View, rows: int, head: Channels, of_keys: bool) -> list[Any]:
    """Always two: one for each chunk of channels, and None where there is only one chunk."""
    heads, length = (plan.kv_heads, plan.k_len) if of_keys else (plan.heads, plan.q_len)
    sizes = (plan.batches // plan.inner, plan.inner, heads, length, head.dim)
    return [*(_descriptor(view.data, sizes, view.strides[:4], (rows, width)) for width in head.widths), None][:2]


def operands(plan: Plan, variant: Variant, call: Call, queries: int, keys: int) -> list[Any]:
    """q, k and v, in blocks of so many tokens."""
    q = _tokens(plan, call.q, queries, variant.qk, False)
    return q + _tokens(plan, call.k, keys, variant.qk, True) + _tokens(plan, call.v, keys, variant.v, True)


def backward_operands(job: Backward, variant: Variant, queries: int, keys: int) -> list[Any]:
    """q, k, v and dO."""
    grad_out = _tokens(job.plan, job.gradient.out, queries, variant.v, False)
    return operands(job.plan, variant, job.call, queries, keys) + grad_out


def bias(plan: Plan, call: Call, keys: int) -> Any:
    if call.bias is None:
        return None
    sizes = (plan.batches // plan.inner, plan.inner, plan.heads, plan.q_len, plan.k_len)
    return _descriptor(call.bias.data, sizes, call.bias.strides[:4], (ROWS, keys))


def vectors(job: Backward, count: int) -> list[Any]:
    """The softmax statistics and the deltas."""
    return [_descriptor(rows, (rows.shape[0],), (), (count,)) for rows in (job.call.softmax, job.gradient.delta)]


def _result(plan: Plan, buffer: Buffer, length: int, heads: int, width: int) -> Any:
    """A contiguous `[batch, length, heads, channels]`, in blocks of `width` channels."""
    row = buffer.shape[-1] * buffer.itemsize
    sizes = (plan.batches, heads, length, buffer.shape[-1])
    return _descriptor(buffer, sizes, (length * heads * row, row, heads * row), (ROWS, width))


def sums(plan: Plan, layout: SumLayout, buffers: tuple[Buffer, ...]) -> list[Any]:
    """dq's accumulator; two, as for tokens."""
    chunks = zip(buffers, layout.chunks.widths, strict=True)
    return [*(_result(plan, buffer, plan.q_len, plan.heads, width) for buffer, width in chunks), None][:2]


def key_grads(job: Backward, width: int) -> list[Any]:
    """dk and dv."""
    return [_result(job.plan, grad, job.plan.k_len, job.plan.kv_heads, width) for grad in job.grads[1:]]
