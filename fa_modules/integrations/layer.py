"""How a layer is swapped: its class changes, in place, to a subclass with another `forward`.

The layer stays the same object, with the same weights, keys and hooks. The change lies inside the layer, so
gradient checkpointing meets it again when it recomputes, and nothing outside the model is touched.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, ClassVar, TypeVar, cast

from torch import nn

from fa_modules.core.torch_internals import is_compiling, run_while_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    """`functools.cache` for functions of classes, which mypy does not take for hashable."""
    return cast(Function, functools.cache(function))


class Swapped(nn.Module):
    """Base of the mixins that adapters offer. A mixin has methods only."""

    attention_options: dict[str, Any]  # for `attention`
    stock_class: ClassVar[type[nn.Module]]
    mixin: ClassVar[type["Swapped"]]
    is_attention: ClassVar[bool] = True  # false for a container that is swapped only to reach the layers in it
    is_certain: ClassVar[bool] = True  # false if the layer's own code decides whether attention is called
    replaces_children: ClassVar[bool] = False  # true if the attention modules inside the layer are no longer called

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fa_modules={self.attention_options}"]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if (
            self.stock_class.__reduce__ is not object.__reduce__
        ):  # it has its own way, as NVIDIA's persistent classes do
            stock = object.__new__(self.stock_class)
            vars(stock).update({name: value for name, value in vars(self).items() if name != "attention_options"})
            return _swapped_again, (stock, self.mixin, self.attention_options)
        # The class is made at run time, so pickle can't find it by name.
        return _blank_layer, (self.stock_class, self.mixin), self.__getstate__()

    def report_stock_call(self, reason: str) -> None:
        report_stock_call(self, reason, self.attention_options["backend"])


stock_call_listeners: list[Callable[[nn.Module, str], None]] = []  # one for each open `track_attention`


def report_stock_call(module: nn.Module, reason: str, backend: str = "auto") -> None:
    """Say that this call misses our attention: an error if `backend` demands the kernels, else a warning."""
    record_stock_call(module, reason)
    message = f"A swapped {type(module).__name__} ran without fa_modules' attention: {reason}"
    if backend not in ("auto", "reference"):
        raise RuntimeError(message)
    _warn(message)


def record_stock_call(module: nn.Module, reason: str) -> None:
    """Tell `track_attention` alone, where a warning would be noise."""
    if not is_compiling():
        for listener in tuple(stock_call_listeners):
            listener(module, reason)


@run_while_compiling
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def swap_layer(layer: nn.Module, mixin: type[Swapped], options: dict[str, Any]) -> None:
    if not isinstance(layer, Swapped):
        _change_class(layer, _swapped_class(type(layer), mixin))
    vars(layer)["attention_options"] = dict(options)


def restore_layer(layer: Swapped) -> None:
    _change_class(layer, layer.stock_class)
    del layer.attention_options


def remove_pre_hooks(module: nn.Module, kind: type) -> None:
    """Remove an adapter's hooks, which take keyword arguments. Unlike a handle, their class survives a copy."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def why_fixed(layer: nn.Module) -> str | None:
    """Why a change of this layer's class would have no effect, or would undo someone else's."""
    if isinstance(layer, Swapped) and "stock_class" not in vars(type(layer)):
        return f"its class has since been changed to {type(layer).__name__}"
    if "forward" in vars(layer) and not _saved_forwards(layer):
        return "a hook has replaced its forward"
    return None


@cached
def _swapped_class(stock: type[nn.Module], mixin: type[Swapped]) -> type[Swapped]:
    # A mixin that extends a library's class goes below the user's subclass of it, whose super() then reaches ours.
    replaced = next(base for base in mixin.__mro__ if not issubclass(base, Swapped))
    bases = (mixin, stock) if replaced in (nn.Module, stock) else (stock, mixin)
    members = {"stock_class": stock, "mixin": mixin, "__module__": stock.__module__}
    if not mixin.is_certain:
        members["forward"] = _with_signature_of(stock.forward, mixin.forward)
    # The name stays, because libraries go by it to shard, offload, compile and save.
    return type(stock.__name__, bases, members)


def _with_signature_of(model: Callable[..., Any], function: Any) -> Any:
    """Trainers read the signature of `forward`, to decide what to pass."""
    copy: Any = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__signature__ = inspect.signature(model)
    return copy


def _blank_layer(stock: type[nn.Module], mixin: type[Swapped]) -> Swapped:
    """Pickles refer to this function and to the mixins by name."""
    return object.__new__(_swapped_class(stock, mixin))


def _swapped_again(layer: nn.Module, mixin: type[Swapped], options: dict[str, Any]) -> nn.Module:
    """Pickles refer to this function by name."""
    swap_layer(layer, mixin, options)
    return layer


def _saved_forwards(layer: nn.Module) -> list[str]:
    """The attributes in which hooks, such as accelerate's, keep the class's `forward`."""
    forward = MethodType(type(layer).forward, layer)
    return [name for name, value in vars(layer).items() if isinstance(value, MethodType) and value == forward]


def _change_class(layer: nn.Module, new_class: type[nn.Module]) -> None:
    saved = _saved_forwards(layer)
    layer.__class__ = new_class
    for name in saved:
        vars(layer)[name] = MethodType(new_class.forward, layer)
