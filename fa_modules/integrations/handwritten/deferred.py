"""In eager mode, the tensors of a chain are computed only when something needs their values.

They are then computed by the very calls that the layer made, in their order, so that views and changes in place
mean what they did.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fa_modules.core.torch_internals import (
    above_autograd,
    autocast_dtype,
    direct_apply,
    never_compiled,
    saved_tensors_pack_hook,
    tensor_without_storage,
    without_subclass_overrides,
)
from fa_modules.integrations.handwritten.chain import (
    FACTORIES,
    FOLLOWERS,
    PROPERTIES,
    Chain,
    Watcher,
    each_argument,
    name_of,
    substituted,
)
from fa_modules.integrations.handwritten.fusion import Fused
from fa_modules.integrations.handwritten.products import PRODUCTS, Product
from fa_modules.integrations.handwritten.steps import Slot, Step


class DeferredCall(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot
    autocast: torch.dtype | None
    step: Step | None


class DeferredChain(Chain):
    """A chain that can make its calls later, under the settings that each was made under."""

    def __init__(self, product: Product, watcher: Watcher, func: Callable[..., Any], args: Any) -> None:
        super().__init__(product, watcher)
        assert self.newest is not None
        left, right, addend = self.product.left.tensor, self.product.right.tensor, self.product.addend
        self.device = left.device
        self.learned = [x for x in (left, right, addend) if x is not None and x.requires_grad]
        self.tensors: list[weakref.ref[Deferred]] = []
        self.is_inference = torch.is_inference_mode_enabled()
        self.saving_hook = saved_tensors_pack_hook()
        self.recover_dropout: Callable[[], Tensor] | None = None
        kwargs = {}
        if product.addend is not None:  # with beta=0 it is an empty buffer as large as the scores
            args = (left.new_zeros(()) if addend is None else addend, left, right)
            kwargs = {"alpha": product.alpha, "beta": product.beta}
        else:
            args = (args[0], left, right) if product.is_einsum else (left, right)
        self.calls = deque([DeferredCall(func, args, kwargs, self.newest, autocast_dtype(self.device), None)])

    def defer(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> tuple[Step, Slot] | None:
        noted = self.extend(name, args, kwargs)
        if noted is not None and noted[0].kind != "none":
            step, result = noted
            if step.operand is not None:
                args, kwargs = substituted(args, kwargs, lambda x: _as_noted(x, step))
                self.learned = [*self.learned, step.operand] if step.operand.requires_grad else self.learned
            self.calls.append(DeferredCall(func, args, kwargs, result, autocast_dtype(self.device), step))
        return noted

    def attend(self, fused: Fused) -> Tensor:
        if fused.arguments["dropout_p"] > 0 and not (fused.q.is_cuda and torch.cuda.is_current_stream_capturing()):
            state, views = _random_state(self.device), _views_after_dropout(self.steps)
            self.recover_dropout = lambda: _dropout_mask(fused, state, views)
        return fused.run()

    def compute(self) -> None:
        if not self.calls:
            return
        # A checkpoint counts what is saved under it. It can't count on these, unless they lie wholly within it.
        hook = saved_tensors_pack_hook()
        hides = hook is not None and (self.is_fused or hook is not self.saving_hook)
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.records_gradients),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if hides else contextlib.nullcontext(),
        ):
            while self.calls:  # each value is freed after its last use, as it would have been
                self._make(self.calls.popleft())
        self.recover_dropout = None
        for reference in self.tensors:
            if (x := reference()) is not None:
                x.linked_history = x.slot.value.grad_fn

    def _make(self, call: DeferredCall) -> None:
        args, kwargs = substituted(call.args, call.kwargs, lambda x: x.value if isinstance(x, Slot) else x)
        if call.step is not None and call.step.kind == "dropout" and self.recover_dropout is not None:
            factor = self.recover_dropout().to(args[0].dtype) / (1 - call.step.value)
            call.result.value = args[0].mul_(factor) if call.step.in_place else args[0] * factor
            return
        is_same = call.autocast == autocast_dtype(self.device)
        with (
            contextlib.nullcontext()
            if is_same
            else torch.autocast(self.device.type, call.autocast, bool(call.autocast))
        ):
            result = call.func(*args, **kwargs)
        if call.step is None or not call.step.in_place:
            call.result.value = result


def _as_noted(argument: Any, step: Step) -> Any:
    """The chain's copy in place of a tensor. A fill may have a second one, for its value."""
    if not isinstance(argument, Tensor):
        return argument
    return step.operand if argument.dtype == step.operand.dtype else step.value


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _views_after_dropout(steps: list[Step]) -> list[Step]:
    return steps[[step.kind for step in steps].index("dropout") :]


def _dropout_mask(fused: Fused, state: Tensor, steps: list[Step]) -> Tensor:
    """The mask that `attention` drew, as the tensor that the layer gave to its dropout had it."""
    device = fused.q.device

    def rewind() -> None:
        torch.cuda.set_rng_state(state, device) if device.type == "cuda" else torch.set_rng_state(state)

    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        kept = fused.dropout_mask(rewind)
    for before, step in zip(steps[-2::-1], steps[:0:-1], strict=True):
        is_permute = step.kind == "permute"
        kept = (
            kept.permute([step.value.index(dim) for dim in range(kept.ndim)])
            if is_permute
            else kept.reshape(before.shape)
        )
    return kept


class Deferred(Tensor):
    """Stands for one tensor of a chain, and behaves as that tensor wherever it goes."""

    chain: DeferredChain
    slot: Slot
    node: Any  # the autograd node that `_Link` gave it
    edge: Any  # where a gradient that reaches that node enters the real graph
    linked_history: Any  # the real tensor's `grad_fn`, as far as that node knows its inputs

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers below Python, such as TorchScript. Autograd has seen the call already, and `_Link` serves it."""
        return _call_operator(func, args, kwargs or {})

    def follow(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a call that continues or finishes this tensor's chain."""
        chain = self.chain
        if chain.saving_hook is not saved_tensors_pack_hook() or self._was_adopted():
            return None  # a checkpoint has begun or ended since

        def as_slot(x: Any) -> Any:
            return x if type(x) is not Deferred else x.slot if x.chain is chain else x.value(name)

        args, kwargs = substituted(args, kwargs, as_slot)
        if name in PRODUCTS:
            fused = chain.finish(name, args, kwargs)
            if isinstance(fused, str):
                chain.end(name, fused)
            return chain.attend(fused) if isinstance(fused, Fused) else None
        learned = chain.learned
        noted = chain.defer(func, name, args, kwargs)
        if noted is None:
            return None
        if noted[1] is not self.slot:
            return new_deferred(chain, noted[1])
        if chain.learned is not learned or (learned and noted[0].kind == "paste"):
            for reference in chain.tensors:  # any of them may be a view of this one
                if (x := reference()) is not None:
                    x._link(chain.learned)
        return self

    def value(self, name: str, is_unseen: bool = False) -> Tensor:
        """The real tensor, for the call `name`. `is_unseen` says that autograd has taken this one in its place."""
        self.chain.end(name)
        with above_autograd() if is_unseen else contextlib.nullcontext():
            self.chain.compute()
        if self._was_adopted():
            with torch.enable_grad(), without_subclass_overrides():
                self.slot.value, self.node = _adopt(self, self.slot), self.grad_fn
                self.linked_history = self.slot.value.grad_fn
        value = self.slot.value
        if value.requires_grad and (is_unseen or not torch.is_grad_enabled()):
            # It may change in place before the backward pass. If it already has, through a view, the link is stale.
            self.edge[:] = [get_gradient_edge(value) if value.grad_fn is self.linked_history else None]
        return value

    def _was_adopted(self) -> bool:
        """Whether a custom autograd function, such as a reentrant checkpoint, has returned this as its result."""
        with without_subclass_overrides():
            return self.grad_fn is not self.node

    def _link(self, inputs: list[Tensor], edges: list[Any] | None = None) -> None:
        """`edges` are the inputs' places in the graph, for inputs that may still change in place."""
        with without_subclass_overrides():
            self.edge = []
            _link(self, edges or inputs, *inputs)
            self.node = self.grad_fn


def new_deferred(chain: DeferredChain, slot: Slot) -> Deferred:
    x = tensor_without_storage(Deferred, slot.shape, dtype=slot.dtype, device=slot.device)
    x.chain, x.slot, x.node, x.edge = chain, slot, None, []
    chain.tensors.append(weakref.ref(x))
    if chain.learned:
        x._link(chain.learned)
    return x


def deferred_in(args: Any, kwargs: dict[str, Any]) -> list[Deferred]:
    return [x for x in each_argument(args, kwargs) if type(x) is Deferred]


def with_values(args: Any, kwargs: dict[str, Any], name: str) -> tuple[Any, dict[str, Any]]:
    return substituted(args, kwargs, lambda x: x.value(name) if type(x) is Deferred else x)


@never_compiled
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in PROPERTIES:
        with without_subclass_overrides():
            return func(*args, **kwargs)
    if name in FACTORIES or (name in FOLLOWERS and not isinstance(args[0], Deferred)):
        args, kwargs = substituted(args, kwargs, _stand_in)
        return func(*args, **kwargs)
    found = deferred_in(args, kwargs)
    if found:
        x = max(found, key=lambda x: x.chain.has_softmax)
        if x.chain.calls and (result := x.follow(func, name, args, kwargs)) is not None:
            return result
    return _call_on_values(func, name, args, kwargs, found)


@never_compiled
def _call_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    args, kwargs = substituted(args, kwargs, lambda x: x.value(name, True) if type(x) is Deferred else x)
    return func(*args, **kwargs)


def _call_on_values(func: Any, name: str, args: Any, kwargs: Any, found: list[Deferred]) -> Any:
    wants_gradient = args[:1] if name in ("register_hook", "retain_grad") else args[1:2] if name == "grad" else ()
    if any(x.chain.is_fused for x in deferred_in(wants_gradient, {})):
        raise RuntimeError(
            "This attention map gets no gradient from its layer's output, which fa_modules computed without it. "
            "Call restore_attention on the layer to take gradients with respect to its map."
        )
    if not found:  # in a container that `substituted` doesn't open
        with without_subclass_overrides():
            return func(*args, **kwargs)
    args, kwargs = with_values(args, kwargs, name)
    nodes = [x.slot.value.grad_fn for x in found]
    result = func(*args, **kwargs)
    for x, node in zip(found, nodes, strict=True):
        if x.slot.value.grad_fn is not node:  # changed in place
            x._link([x.slot.value], [get_gradient_edge(x.slot.value)])
            x.linked_history = x.slot.value.grad_fn
    return result


def _stand_in(x: Any) -> Any:
    if not isinstance(x, Deferred):
        return x
    return torch.empty((), dtype=x.slot.dtype, device=x.slot.device).expand(x.slot.shape)


class _Link(torch.autograd.Function):
    """Makes a deferred tensor depend on its chain's inputs.

    A custom autograd function takes its arguments' place in the graph before anything can compute them. Its gradient
    then arrives here, and goes on through the graph that the real tensor has by then. No other caller gets this far.
    """

    @staticmethod
    def forward(ctx: Any, x: Deferred, targets: list[Any], *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.slot, ctx.edge, ctx.targets = x.chain, x.slot, x.edge, targets
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * (2 + len(ctx.targets))
        if ctx.edge == [None]:
            raise RuntimeError(
                "A swapped layer changed its attention scores in place through a view, and then gave them to a custom "
                "autograd function, so their gradient would be incomplete. Pass that function scores.clone(), or call "
                "restore_attention on the layer."
            )
        ctx.chain.compute()
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
        return None, None, *torch.autograd.grad(ctx.edge or [ctx.slot.value], ctx.targets, [grad], **options)


class _Adopt(torch.autograd.Function):
    """The real tensor, with the place in the graph that its deferred one was given."""

    @staticmethod
    def forward(ctx: Any, x: Deferred, slot: Slot) -> Tensor:
        return slot.value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


_link, _adopt = direct_apply(_Link), direct_apply(_Adopt)
