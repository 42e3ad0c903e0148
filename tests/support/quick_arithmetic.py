"""A short way through Triton's interpreter for the commonest operators. For tests only.

The interpreter spends nearly all of an operation on type checks, casts and broadcasts. Between numbers of one kind
NumPy follows the same rules by itself. Everything else takes the interpreter's own way.
"""

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

DTYPES = {np.dtype(np.float32): tl.float32, np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64}
DTYPES |= {np.dtype(bool): tl.int1}
# By the name of an operator: NumPy's function, and the kinds of dtype on which the two agree.
REFLECTED = {
    "add": (np.add, "if"),
    "sub": (np.subtract, "if"),
    "mul": (np.multiply, "if"),
    "truediv": (np.divide, "f"),
    "and": (np.bitwise_and, "ib"),
    "or": (np.bitwise_or, "ib"),
}
COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}

_block_types = {}


def install():
    for name, (function, kinds) in REFLECTED.items():
        _shorten(f"__{name}__", function, kinds)
        _shorten(f"__r{name}__", lambda x, y, function=function: function(y, x), kinds)
    for name, function in COMPARISONS.items():
        _shorten(f"__{name}__", function, "if")


def _shorten(name, function, kinds):
    original, semantic = getattr(tl.tensor, name), TritonSemantic(interpreter.interpreter_builder)

    def operate(x, y, **_):
        if name == "__add__" and x.dtype.is_ptr() and type(y) is tl.tensor and y.dtype.is_int_signed():
            return _result(interpreter.interpreter_builder.create_addptr(x.handle, y.handle), x.dtype, x, y)
        left = _array(x)
        right = None if left is None or left.dtype.kind not in kinds else _beside(left, y)
        if right is None:
            return original(x, y, _semantic=semantic)
        data = function(left, right)
        return _result(interpreter.TensorHandle(data, DTYPES[data.dtype]), DTYPES[data.dtype], x, y)

    setattr(tl.tensor, name, operate)


def _result(handle, dtype, x, y):
    if not (x.type.is_block() or (type(y) is tl.tensor and y.type.is_block())):
        return tl.tensor(handle, dtype)
    key = dtype.name, handle.data.shape
    if key not in _block_types:
        _block_types[key] = tl.block_type(dtype, list(handle.data.shape))
    return tl.tensor(handle, _block_types[key])


def _array(x):
    data = x.handle.data
    dtype = DTYPES.get(data.dtype)
    return data if dtype is not None and type(x.dtype) is tl.dtype and x.dtype.name == dtype.name else None


def _beside(left, y):
    """`y` for NumPy, if it is of the same kind as `left`, or a Python number that takes on its dtype."""
    if type(y) is tl.tensor:
        right = _array(y)
        return right if right is not None and right.dtype.kind == left.dtype.kind else None
    number = y.value if type(y) is tl.constexpr else y
    accepted = {"f": (int, float), "i": (int,), "b": ()}[left.dtype.kind]
    return left.dtype.type(number) if type(number) in accepted and abs(number) < 2**31 else None
