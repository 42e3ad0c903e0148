"""PyTorch's private names for taking over its functions. Without one, hand-written attention runs as stock."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

MISSING: list[str] = []


def _private(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return None


without_subclass_overrides: Callable[[], AbstractContextManager[Any]] = _private("_C.DisableTorchFunctionSubclass")
tensor_without_storage: Callable[..., Any] = _private("Tensor._make_wrapper_subclass")
_saved_tensors_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_exclude_dispatch_key = _private("_C._SetExcludeDispatchKeyGuard")
_ALLOW_SIDE_EFFECTS = "_disable_side_effect_safety_checks_for_current_subtracer"  # the compiler is imported later


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """What now receives the tensors that autograd saves: a checkpoint, say."""
    hooks = _saved_tensors_hooks(False)
    return None if hooks is None else hooks[0]


def above_autograd() -> AbstractContextManager[Any]:
    """Record a graph from within `__torch_dispatch__`, which runs below autograd."""
    return _exclude_dispatch_key(torch._C.DispatchKey.AutogradFunctionality, False)


def is_parameter_or_its_view(x: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or isinstance(getattr(x, "_base", None), torch.nn.Parameter)


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Let the compiler trace changes to Python objects within a checkpointed region. None may outlive the graph."""
    if torch.compiler.is_dynamo_compiling() and hasattr(torch._dynamo.utils, _ALLOW_SIDE_EFFECTS):
        return getattr(torch._dynamo.utils, _ALLOW_SIDE_EFFECTS)(function, *args)
    return function(*args)
