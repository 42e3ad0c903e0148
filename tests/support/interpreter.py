"""Repairs that make Triton's interpreter (3.6 to 3.9) a fair stand-in for a GPU. For tests only.

As shipped it computes on bf16's bit patterns as if they were integers, lets a kernel touch any address, and rounds
a matrix product differently for each tile shape.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.support import quick_arithmetic


@functools.cache
def repair():
    _repair_bfloat16()
    _repair_products()
    _repair_scalars()
    _check_bounds()
    _speed_up()
    _share_shapes()
    quick_arithmetic.install()


def _wraps(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original as its first argument."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def _is_bf16(handle):
    return handle.data.dtype == np.uint16 and handle.dtype.scalar == tl.bfloat16


def _numbers(handle):
    """The handle's values as numbers that numpy understands."""
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if _is_bf16(handle) else handle.data


def _rounded(numbers, dtype):
    """A handle of `dtype`, rounded to nearest even."""
    if dtype != tl.bfloat16:
        return TensorHandle(np.asarray(numbers).astype(interpreter._get_np_dtype(dtype)), dtype)
    single = np.array(numbers, dtype=np.float32, ndmin=1)
    bits = single.view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(single), 0x7FFF, nearest).astype(np.uint16), dtype)


def _repair_bfloat16():
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded([value], tl.bfloat16)

    @_wraps(InterpreterBuilder, "cast_impl")
    def _(original, builder, source, target):
        if _is_bf16(source) or target.scalar == tl.bfloat16:
            return _rounded(_numbers(source), target.scalar)
        return original(builder, source, target)

    @_wraps(InterpreterBuilder, "create_fp_to_fp")
    def _(original, builder, source, target, rounding):
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return original(builder, source, target, rounding)
        return builder.cast_impl(source, target)

    @_wraps(InterpreterBuilder, "binary_op")
    def _(original, builder, left, right, operation):
        if not _is_bf16(left):
            return original(builder, left, right, operation)
        result = operation(_numbers(left), _numbers(right))
        return _rounded(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    @_wraps(InterpreterBuilder, "unary_op")
    def _(original, builder, operand, operation):
        if _is_bf16(operand):
            return _rounded(operation(_numbers(operand)), tl.bfloat16)
        return original(builder, operand, operation)


def _repair_products():
    """Products round once, so that q·k is the same number in every tile and orientation, as on tensor cores."""

    def wide(handle):
        return _numbers(handle).astype(np.float64)

    def dot(builder, left, right, accumulator, *_):
        return _rounded(wide(left) @ wide(right) + wide(accumulator), accumulator.dtype.scalar)

    def fma(builder, left, right, addend):
        return _rounded(wide(left) * wide(right) + wide(addend), addend.dtype.scalar)

    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_fma = fma

    @_wraps(InterpreterBuilder, "create_umulhi")
    def _(original, builder, left, right):
        if left.data.itemsize != 4:
            return original(builder, left, right)
        first, second = (handle.data.astype(np.uint32).astype(np.uint64) for handle in (left, right))
        return _rounded((first * second) >> np.uint64(32), left.dtype.scalar)  # 3.6 extends the sign


@contextlib.contextmanager
def truncating_products():
    """Inside, products add to their accumulator as tensor cores do: 16 terms at a time, rounding towards zero.

    It is slower, so only tests of long sums ask for it.
    """
    lost_bits = np.int64(2 ** (52 - 23) - 1)

    def dot(builder, left, right, accumulator, *_):
        left, right, total = (_numbers(handle).astype(np.float64) for handle in (left, right, accumulator))
        for start in range(0, left.shape[-1], 16):
            total += left[..., start : start + 16] @ right[..., start : start + 16, :]
            total = (total.view(np.int64) & ~lost_bits).view(np.float64)
        return _rounded(total, accumulator.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield


def _repair_scalars():
    @_wraps(interpreter, "_patch_lang_tensor")
    def _(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))  # run-time loop bounds

    @_wraps(interpreter, "_implicit_cvt")
    def _(original, argument):
        for python_type, dtype in ((bool, tl.int1), (float, tl.float32)):  # what a compiled kernel receives
            if isinstance(argument, python_type):
                return tl.tensor(_rounded([argument], dtype), dtype)
        return original(argument)


def _tensors(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple | list):
        for item in argument:
            yield from _tensors(item)
    elif isinstance(getattr(argument, "base", None), torch.Tensor):  # a descriptor, or a reinterpreted tensor
        yield argument.base


def _extent(tensor):
    """The addresses from its first element to past its last. Many tensors are parts of one storage."""
    storage = tensor.untyped_storage()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    stop = tensor.data_ptr() + (last + 1) * tensor.itemsize
    storage_stop = storage.data_ptr() + storage.nbytes()
    is_padded_copy = tensor.data_ptr() == storage.data_ptr() and storage_stop - stop < 16
    return tensor.data_ptr(), storage_stop if is_padded_copy else stop


def _check_bounds():
    """Every access that is not masked must lie inside one of the launch's tensors, whose last row may be padded."""
    extents = set()

    @_wraps(GridExecutor, "_init_args_hst")
    def _(original, executor, args, kwargs):
        args, kwargs = original(executor, args, kwargs)
        extents.clear()
        extents.update(_extent(tensor) for tensor in _tensors([*args, *kwargs.values()]))
        return args, kwargs

    def check(action, pointers, mask=None):
        addresses = pointers.data
        if mask is not None:
            addresses, active = np.broadcast_arrays(addresses, mask.data.astype(bool))
            addresses = addresses[active]
        if addresses.size == 0:
            return
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        first, last = int(addresses.min()), int(addresses.max()) + width
        if not any(start <= first and last <= stop for start, stop in extents):
            program = interpreter.interpreter_builder.grid_idx
            raise IndexError(f"program {program} {action} out of bounds ({pointers.get_element_ty()})")

    @_wraps(InterpreterBuilder, "create_masked_load")
    def _(original, builder, pointers, mask, *args, **kwargs):
        check("loads", pointers, mask)
        return original(builder, pointers, mask, *args, **kwargs)

    @_wraps(InterpreterBuilder, "create_masked_store")
    def _(original, builder, pointers, value, mask, *args, **kwargs):
        check("stores", pointers, mask)
        return original(builder, pointers, value, mask, *args, **kwargs)

    @_wraps(InterpreterBuilder, "create_atomic_rmw")
    def _(original, builder, operation, pointers, value, mask, *args):
        check("updates", pointers, mask)
        return original(builder, operation, pointers, value, mask, *args)

    @_wraps(InterpreterBuilder, "create_atomic_cas")
    def _(original, builder, pointers, *args):
        check("swaps", pointers)
        return original(builder, pointers, *args)


def _speed_up():
    """Drops work that changes no result, and numpy's warnings about the inf and NaN that kernels use on purpose."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its asserts are off anyway

    numpy_dtype = interpreter._get_np_dtype
    known = {}

    def cached_numpy_dtype(dtype):
        if type(dtype) is not tl.dtype:
            return numpy_dtype(dtype)
        if dtype.name not in known:
            known[dtype.name] = numpy_dtype(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = cached_numpy_dtype

    patched_modules = set()  # the interpreter patches the whole language again at every call of a helper

    @_wraps(GridExecutor, "__call__")
    def _(original, executor, *args, **kwargs):
        patched_modules.clear()
        with np.errstate(all="ignore"):
            return original(executor, *args, **kwargs)

    @_wraps(interpreter, "_patch_lang")
    def _(original, function):
        languages = frozenset(name for name, module in (("tl", tl), ("core", tl.core)) if _sees(function, module))
        if languages and languages <= patched_modules:
            return None  # only the launch itself, which comes first, uses the result
        patched_modules.update(languages)
        return original(function)


def _share_shapes():
    """Each value would build its own shape out of constexprs, which costs more than most arithmetic."""
    construct, known = tl.tensor.__init__, {}

    def construct_from_known(tensor, handle, type):
        sizes = tuple(type.shape) if type.is_block() else ()
        if sizes not in known:
            construct(tensor, handle, type)
            known[sizes] = vars(tensor) | {"handle": None}
        vars(tensor).update(known[sizes], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = construct_from_known


@functools.cache
def _sees(function, module):
    return any(value is module for value in function.__globals__.values())
