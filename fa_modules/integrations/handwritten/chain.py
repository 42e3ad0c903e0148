"""The way from a product towards attention, noted call by call."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fa_modules.core.torch_internals import run_while_compiling
from fa_modules.integrations.handwritten.fusion import Fused, fuse
from fa_modules.integrations.handwritten.products import Operand, Product, parse_product
from fa_modules.integrations.handwritten.steps import Slot, Step, parse_step

# These read a tensor's shape, dtype or device, and none of its values.
PROPERTIES = frozenset(
    {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"}
    | {"size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "element_size", "get_device"}
)
FACTORIES = frozenset(
    {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "zeros_like", "ones_like", "full_like"}
)
FOLLOWERS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})  # of their second argument
_BEFORE_SOFTMAX = ("scale", "add", "fill", "fill_elsewhere", "peak", "shift", "softmax", "slice")
_WITHIN_SLICE = ("reshape", "copy", "none")  # beside adding a tensor


class Watcher(Protocol):
    """The call of the layer that a chain belongs to."""

    options: dict[str, Any]
    was_used: bool

    def report(self, reason: str) -> None: ...

    def note_product(self, shape: tuple[int, ...], reason: str) -> None: ...


class Chain:
    """A product and the steps after it. Only the newest tensor can take another, so the steps form one line.

    It keeps copies of its operands, since the layer may change them in place before they are used.
    """

    def __init__(self, product: Product, watcher: Watcher) -> None:
        left, right = (Operand(_copy(x.tensor, product.dtype), x.axes) for x in (product.left, product.right))
        addend = None if product.addend is None or product.beta == 0 else _copy(product.addend)
        # Made anew, here and for each step: torch 2.11 can't carry a result of `_replace` over a graph break.
        self.product = Product(*product._replace(left=left, right=right, addend=addend))
        self.watcher = watcher
        self.steps: list[Step] = []
        self.newest: Slot | None = Slot(product.shape, product.dtype, left.tensor.device)  # None once it has ended
        self.peak: Slot | None = None  # the maxima of the newest, which a layer may subtract before its softmax
        self.sliced: tuple[Slot, Step] | None = None  # while the newest is a slice: of which scores, and by which step
        self.records_gradients = torch.is_grad_enabled()
        self.has_softmax = self.is_fused = False

    def extend(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Step, Slot] | None:
        """Note a call, if it is a step. Returns the step, and the slot of its result."""
        newest, peak = self.newest, self.peak
        if newest is None or torch.is_grad_enabled() != self.records_gradients:
            return None
        if name == "detach" and peak is not None and args[0] is peak:  # the maxima get no gradient either way
            self.peak = Slot(peak.shape, peak.dtype, peak.device)
            self.peak.peak_dim = peak.peak_dim
            return Step("peak"), self.peak
        step = parse_step(name, args, kwargs)
        if step is not None and step.kind == "paste":
            return self._paste(step, args[0], args[2])
        subject = next((x for x in args if isinstance(x, Slot)), None)
        if step is None or subject is not newest or not self._may_follow(step, args):
            return None
        if step.kind == "none":
            return step, newest
        step = Step(
            kind=step.kind,
            value=step.value,
            operand=None if step.operand is None else _copy(step.operand),
            shape=newest.shape if step.shape is None else step.shape,
            dtype=newest.dtype if step.dtype is None else step.dtype,
            in_place=step.in_place,
        )
        result = newest if step.in_place else Slot(step.shape, step.dtype, newest.device)
        if step.kind == "peak":
            self.peak, result.peak_dim = result, step.value
        else:
            self.steps.append(step)
            self.newest, self.peak = result, None
            self.has_softmax = self.has_softmax or step.kind == "softmax"
        if step.kind == "slice":
            self.sliced = newest, step
        return step, result

    def _paste(self, step: Step, scores: Slot, part: Slot) -> tuple[Step, Slot] | None:
        """The chain goes on with the whole scores, if their slice is put back where it came from."""
        if self.sliced is None or part is not self.newest:
            return None
        if scores is not self.sliced[0] or step.value != self.sliced[1].value:
            return None
        self.steps.append(step)
        self.newest, self.sliced = scores, None
        return step, scores

    def _may_follow(self, step: Step, args: tuple[Any, ...]) -> bool:
        if self.sliced is not None:
            return step.kind in _WITHIN_SLICE or (step.kind == "add" and step.operand is not None)
        if step.kind == "dropout":
            return self.has_softmax and not any(earlier.kind == "dropout" for earlier in self.steps)
        if self.has_softmax and step.operand is not None and step.kind != "add":
            return step.kind == "scale" or step.value == 0  # as padding or a mask of heads does: that can go into v
        if step.kind == "shift" and args[1] is not self.peak:
            return False
        return not (self.has_softmax and step.kind in _BEFORE_SOFTMAX)

    def finish(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fused | str | None:
        """The call of `attention` that a second product comes to, or why there is none. None for any other call."""
        if self.is_fused or not self.has_softmax or torch.is_grad_enabled() != self.records_gradients:
            return None
        second = parse_product(name, args, kwargs)
        if second is None:
            return None
        weights_are_left = second.left.tensor is self.newest
        weights, values = (second.left, second.right) if weights_are_left else (second.right, second.left)
        if weights.tensor is not self.newest or not is_plain(values.tensor):
            return None
        fused = fuse(self.product, self.steps, second, weights_are_left, self.watcher.options)
        if isinstance(fused, Fused):
            self.is_fused = self.watcher.was_used = True
        return fused

    def end(self, name: str, obstacle: str | None = None) -> None:
        """The call `name` needs the chain's real values."""
        if self.newest is None:
            return
        name = name.strip("_") if self.sliced is None else "a slice"
        if self.is_fused:
            self.watcher.report("its attention map is used as well, so that is computed in full")
        elif self.has_softmax:
            self.watcher.report(obstacle or f"its attention map goes through {name}")
        else:
            self.watcher.note_product(self.product.shape, f"its product goes through {name} before any softmax")
        self.newest = self.peak = self.sliced = None


def is_plain(x: Any) -> bool:
    """Whether `x` is a dense tensor with no rules of its own."""
    is_known = type(x) in (Tensor, torch.nn.Parameter) or (torch.compiler.is_exporting() and isinstance(x, Tensor))
    return is_known and x.layout == torch.strided and not x.is_nested


@run_while_compiling
def name_of(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


def substituted(args: Any, kwargs: dict[str, Any], change: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call, with `change` applied to each, and to everything in their lists and tuples."""
    return _changed(args, change), dict(zip(kwargs, _changed(kwargs.values(), change), strict=True)) if kwargs else {}


def _changed(values: Any, change: Callable[[Any], Any]) -> list[Any]:
    return [type(x)(_changed(x, change)) if type(x) in (list, tuple) else change(x) for x in values]


def each_argument(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for x in (*args, *kwargs.values()):
        found += each_argument(x, {}) if type(x) in (list, tuple) else [x]
    return found


def _copy(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None:
        return x.to(dtype, copy=True)
    if not x.requires_grad and 0 in x.stride():  # an expanded mask: keep one of each repeated entry
        x = x[tuple([slice(1) if stride == 0 else slice(None) for stride in x.stride()])]
    return x.clone()
