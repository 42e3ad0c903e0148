"""The operations that may lie between attention's two products, read from the calls that spell them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_modules.core.checks import FLOATS
from fa_modules.core.torch_internals import autocast_dtype, times_changed
from fa_modules.integrations.handwritten.products import broadcasts_to


class Slot:
    """A tensor of a chain: its shape and dtype at once, and its value when it has been computed."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device, self.ndim = shape, dtype, device, len(shape)
        self.value: Any = None
        self.peak_dim: int | None = None  # if it holds the scores' maxima along a dimension


class Step(NamedTuple):
    """What a call does to the scores or weights.

    | `kind`                | `value`                      | `operand`                  |
    |-----------------------|------------------------------|----------------------------|
    | scale                 | the factor, or its exponent  | None, or a tensor factor   |
    | add                   | the operand's factor         | the bias                   |
    | fill, fill_elsewhere  | the value written            | the mask                   |
    | peak, shift, softmax  | the dimension                |                            |
    | dropout               | its probability              |                            |
    | permute               | the order                    |                            |
    | slice, paste          | each dimension's start, stop |                            |
    | reshape, copy, none   |                              |                            |
    """

    kind: str
    value: Any = None
    operand: Any = None
    shape: Any = None  # of the result; None for unchanged, and likewise the dtype
    dtype: Any = None
    in_place: bool = False


def parse_step(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """None for a call that is none of these, or that PyTorch would refuse. The chain's tensors come as `Slot`s."""
    if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Slot) and not kwargs:
        args = (args[1], args[0])
    if name == "where" and len(args) == 3 and not kwargs and not isinstance(args[0], Slot):
        is_first = isinstance(args[1], Slot)
        scores, value = (args[1], args[2]) if is_first else (args[2], args[1])
        step = _fill(scores, args[0], value) if isinstance(scores, Slot) else None
        return step._replace(kind="fill_elsewhere") if step is not None and is_first else step
    in_place = name in _IN_PLACE
    parse = _PARSERS.get(_IN_PLACE[name] if in_place else name)
    if parse is None or not args or not isinstance(args[0], Slot):
        return None
    try:
        step = parse(*args, **kwargs)
    except TypeError:  # arguments that we don't know
        return None
    return step._replace(dtype=None, in_place=True) if in_place and step is not None else step


def note_constant(x: Tensor, value: Any) -> None:
    """Remember the number that `x` was just made from, since reading it back would wait for the GPU."""
    if isinstance(value, float) and not (x.is_inference() or x.requires_grad):
        x.__dict__["_made_from"] = value


def known_value(x: Tensor) -> float | None:
    return x.__dict__["_made_from"] if "_made_from" in x.__dict__ and times_changed(x) == 0 else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | torch.SymFloat | torch.SymInt)


def _is_operand(x: Slot, other: Any) -> bool:
    is_plain = type(other) in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
    if not (is_plain and isinstance(other, Tensor)) or other.is_complex():
        return False
    return broadcasts_to(other, x.shape) and (other.device == x.device or (other.ndim == 0 and other.is_cpu))


def _with_operand(kind: str, x: Slot, other: Any, value: float) -> Step | None:
    if not _is_operand(x, other):
        return None
    return Step(kind, value, other, dtype=torch.promote_types(x.dtype, other.dtype) if other.ndim else None)


def _multiply(x: Slot, other: Any) -> Step | None:
    return Step("scale", other) if _is_number(other) else _with_operand("scale", x, other, 1)


def _divide(x: Slot, other: Any) -> Step | None:
    if _is_number(other):
        return Step("scale", 1 / other) if other != 0 else None
    return _with_operand("scale", x, other, -1)


def _add(x: Slot, other: Any, *, alpha: float = 1) -> Step | None:
    if _is_number(other):
        return Step("add", 0) if abs(other * alpha) < 1e3 else None  # softmax ignores it, if it leaves enough digits
    return _with_operand("add", x, other, alpha)


def _subtract(x: Slot, other: Any, *, alpha: float = 1) -> Step | None:
    if isinstance(other, Slot):
        return Step("shift", other.peak_dim) if other.peak_dim is not None and alpha == 1 else None
    return _add(x, other, alpha=-alpha)


def _fill(x: Slot, mask: Any, value: Any) -> Step | None:
    if isinstance(value, Tensor) and not torch.compiler.is_compiling():
        value = known_value(value)
    is_sound = _is_number(value) and _is_operand(x, mask) and mask.dtype == torch.bool
    return Step("fill", value, mask) if is_sound else None


def _dim(x: Slot, dim: Any) -> int | None:
    return dim % x.ndim if isinstance(dim, int) and -x.ndim <= dim < x.ndim else None


def _peak(x: Slot, dim: Any, keepdim: bool = False) -> Step | None:
    dim = _dim(x, dim)
    return Step("peak", dim, shape=(*x.shape[:dim], 1, *x.shape[dim + 1 :])) if keepdim and dim is not None else None


def _softmax(x: Slot, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0, axis: Any = None) -> Step | None:
    dim = _dim(x, axis if dim is None else dim)
    if dtype is None and x.device.type == "cuda" and autocast_dtype(x.device) is not None:
        dtype = torch.promote_types(x.dtype, torch.float32)
    return Step("softmax", dim, dtype=dtype) if dim is not None and dtype in (None, *FLOATS) else None


def _dropout(x: Slot, p: float = 0.5, training: bool = True, inplace: bool = False) -> Step | None:
    if not (isinstance(p, int | float) and 0 <= p < 1):
        return None
    return Step("dropout", p, in_place=inplace) if training and p > 0 else Step("none")


def _cast(x: Slot, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Step | None:
    """`to`, `type` and `type_as`, if they stay on the device."""
    for target in targets:
        if isinstance(target, Tensor | Slot):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        else:
            device = target
    if dtype not in (None, *FLOATS) or device not in (None, x.device):
        return None
    return Step("none") if dtype in (None, x.dtype) else Step("copy", dtype=dtype)


def _permute(x: Slot, *dims: Any) -> Step | None:
    order: list[Any] = [_dim(x, dim) for dim in _unpacked(dims)]
    if None in order or sorted(order) != list(range(x.ndim)):
        return None
    return Step("permute", order, shape=tuple([x.shape[dim] for dim in order]))


def _transpose(x: Slot, dim0: Any, dim1: Any) -> Step | None:
    first, second = _dim(x, dim0), _dim(x, dim1)
    if first is None or second is None:
        return None
    return _permute(x, [second if dim == first else first if dim == second else dim for dim in range(x.ndim)])


def _reshape(x: Slot, *sizes: Any) -> Step | None:
    shape = _unpacked(sizes)
    if not all(isinstance(size, int | torch.SymInt) and (size > 0 or size == -1) for size in shape):
        return None
    total, known = math.prod(x.shape), math.prod([size for size in shape if size != -1])
    shape = [total // known if size == -1 else size for size in shape]
    return Step("reshape", shape=tuple(shape)) if math.prod(shape) == total else None


def _flatten(x: Slot, start_dim: int = 0, end_dim: int = -1) -> Step | None:
    start, end = _dim(x, start_dim), _dim(x, end_dim)
    return None if start is None or end is None else _reshape(x, [*x.shape[:start], -1, *x.shape[end + 1 :]])


def _unflatten(x: Slot, dim: Any, sizes: Any) -> Step | None:
    dim = _dim(x, dim)
    return None if dim is None else _reshape(x, [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]])


def _unsqueeze(x: Slot, dim: int) -> Step | None:
    if not -x.ndim - 1 <= dim <= x.ndim:
        return None
    dim %= x.ndim + 1
    return _reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]])


def _squeeze(x: Slot, dim: Any) -> Step | None:
    dim = _dim(x, dim)
    return None if dim is None else _reshape(x, [size for at, size in enumerate(x.shape) if at != dim or size != 1])


def _slice(x: Slot, index: Any) -> Step | None:
    """Indexing by nothing but ranges, with no step."""
    parts = list(index) if type(index) is tuple else [index]
    ellipsis = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:ellipsis], parts[ellipsis + 1 :]
    parts = [*before, *[slice(None)] * (x.ndim - len(before) - len(after)), *after]
    if len(parts) != x.ndim or not all(isinstance(part, slice) and part.step is None for part in parts):
        return None
    ranges = []
    for part, size in zip(parts, x.shape, strict=True):
        ends = 0 if part.start is None else part.start, size if part.stop is None else part.stop
        if not all(isinstance(end, int | torch.SymInt) for end in ends):
            return None
        start, stop = (end + size if end < 0 else end for end in ends)
        if not 0 <= start < stop <= size:
            return None
        ranges.append((start, stop))
    return Step("slice", ranges, shape=tuple([stop - start for start, stop in ranges]))


def _paste(x: Slot, index: Any, part: Any) -> Step | None:
    """`x[index] = part`, as in `scores[..., 1:, 1:] += bias`, which spares a class token."""
    place = _slice(x, index)
    if place is None or not isinstance(part, Slot) or tuple(part.shape) != place.shape:
        return None
    return Step("paste", place.value, shape=x.shape, dtype=x.dtype, in_place=True)


def _unpacked(values: tuple[Any, ...]) -> list[Any]:
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


_PARSERS: dict[str, Callable[..., Step | None]] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), _divide),
    **dict.fromkeys(("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(("sub", "subtract", "__sub__"), _subtract),
    **dict.fromkeys(("neg", "__neg__"), lambda x: Step("scale", -1)),
    "masked_fill": _fill,
    "amax": _peak,
    **dict.fromkeys(("softmax", "special_softmax"), _softmax),
    "dropout": _dropout,
    **dict.fromkeys(("to", "type_as"), _cast),
    "type": lambda x, dtype=None, non_blocking=False: None if dtype is None else _cast(x, dtype),
    "float": lambda x: _cast(x, torch.float32),
    "half": lambda x: _cast(x, torch.float16),
    "bfloat16": lambda x: _cast(x, torch.bfloat16),
    "double": lambda x: _cast(x, torch.float64),
    **dict.fromkeys(("contiguous", "clone"), lambda x: Step("copy")),
    "permute": _permute,
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), _transpose),
    "mT": lambda x: _transpose(x, -2, -1),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: _reshape(x, list(other.shape))),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "__getitem__": _slice,
    "__setitem__": _paste,
}
_IN_PLACE = {
    **{f"{name}_": name for name in ("mul", "div", "add", "sub", "masked_fill")},
    **{"__imul__": "mul", "__itruediv__": "div", "__idiv__": "div", "__iadd__": "add", "__isub__": "sub"},
}
