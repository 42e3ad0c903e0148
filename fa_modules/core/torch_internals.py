"""Questions about the mode that PyTorch is in. Some have no public answer, so they are asked in this file only."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

is_compiling = torch.compiler.is_compiling
_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead
builtin_sdpa = torch._C._nn.scaled_dot_product_attention  # whoever patches `torch.nn.functional`
function_modes = torch.overrides._get_current_function_mode_stack
_PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether dual tensors or a `torch.func` transform may be in use."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no memory behind it, or something wants to see each operator that it goes through."""
    return is_compiling() or type(x) not in _PLAIN or _dispatch_modes() > 0 or _is_jit_tracing()


def is_readable(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`."""
    return not (is_traced(x) or x.is_meta or torch._C._are_functorch_transforms_active())


def is_free_to_read(x: Tensor) -> bool:
    """Whether it may do so without waiting for a device."""
    return x.is_cpu and is_readable(x)


def is_batched_by_autograd(x: Tensor) -> bool:
    """Whether `x` comes from `is_grads_batched=True`, whose older kind of vmap no autograd function can serve."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def in_memory(x: Tensor) -> Tensor:
    """`x` for code that reads memory directly.

    PyTorch may keep a sign, or a tensor of zeros, as a mere flag; and what was cached during a `torch.func` transform
    stays in a wrapper without storage.
    """
    while (inner := _unwrap_if_dead(x)) is not x:
        x = inner
    return x.clone() if x.is_neg() or x._is_zerotensor() else x


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its wrapper in Python, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


@contextmanager
def private_autograd() -> Iterator[None]:
    """Record a short-lived graph: inside a custom operator too, and unseen by checkpointing and offloading."""
    # `torch.func` forbids hooks.
    may_have_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if may_have_hooks else nullcontext(),
    ):
        yield


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def run_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of the compiler, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
