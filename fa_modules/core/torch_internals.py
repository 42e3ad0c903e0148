"""Questions about the mode that PyTorch is in. Some have only a private answer, so they are asked in this file only.

Each private name is looked up once, by `private`, with a slower public way to do without it.
"""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

MISSING: dict[str, str] = {}  # the private names that this PyTorch lacks, and what follows; `doctor` prints them


def private(path: str, substitute: Any, consequence: str) -> Any:
    """`torch.<path>`, or `substitute` if this PyTorch has no such name."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING[f"torch.{path}"] = consequence
        return substitute


# Without one of these we can't tell that a tensor is plain memory, and leave it to PyTorch's dispatcher.
_BY_OPERATORS = "every call goes through a custom operator"
_dispatch_modes = private("_C._len_torch_dispatch_stack", lambda: 0, _BY_OPERATORS)
_unwrap_if_dead = private("_C._functorch.unwrap_if_dead", lambda x: x, _BY_OPERATORS)
_is_zero_tensor = private("Tensor._is_zerotensor", lambda x: False, _BY_OPERATORS)
# Whether a tensor comes from `is_grads_batched=True`, whose older kind of vmap no autograd function can serve.
is_batched_by_autograd = private("_C._functorch.is_legacy_batchedtensor", lambda x: False, _BY_OPERATORS)
_ALWAYS_TRACED = bool(MISSING)

_AS_TRANSFORMED = "every call takes the slower path that serves torch.func"
_in_functorch = private("_C._are_functorch_transforms_active", lambda: True, _AS_TRANSFORMED)
_HAS_DUAL_LEVEL = private("autograd.forward_ad._current_level", None, _AS_TRANSFORMED) is not None

_A_LITTLE_SLOWER = "a call takes the host a little longer"
_is_jit_tracing = private("_C._is_tracing", torch.jit.is_tracing, _A_LITTLE_SLOWER)
_exclude_dispatch_key = private("_C._SetExcludeDispatchKeyGuard", None, "derivatives leave inference mode instead")
cpu_flash_attention = private("_scaled_dot_product_flash_attention_for_cpu", None, "a CPU runs the chunked reference")
# `F.scaled_dot_product_attention` as PyTorch ships it, whoever has patched `F` since.
builtin_sdpa = private(
    "_C._nn.scaled_dot_product_attention",
    torch.nn.functional.scaled_dot_product_attention,
    "a patch of PyTorch's attention is noticed only if it comes after importing fa_modules",
)
function_modes = private("overrides._get_current_function_mode_stack", list, "other libraries' modes go unnoticed")
_NO_CONTAINER = "torch.export and vmap take no SparseMask as an input"
register_container = private("utils._pytree.register_pytree_node", lambda *_, **__: None, _NO_CONTAINER)
attribute_key = private("utils._pytree.GetAttrKey", str, _NO_CONTAINER)

# `empty_on_gpu(sizes, strides, dtype)` allocates on the current GPU, in half the time that `torch.empty` takes.
empty_on_gpu = private("_C._dynamo.guards._empty_strided_cuda", None, _A_LITTLE_SLOWER)
# In a backward pass: whether its graph may be run again.
is_graph_retained = private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True, "the blocks' backward takes more memory"
)
_has_global_hooks = private("nn.modules.module._has_any_global_hook", lambda: True, "the blocks' layers are not fused")

_AS_STOCK = "hand-written attention runs as stock"
without_subclass_overrides = private("_C.DisableTorchFunctionSubclass", None, _AS_STOCK)
tensor_without_storage = private("Tensor._make_wrapper_subclass", None, _AS_STOCK)
_saved_tensors_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda _: None, _AS_STOCK)
_compile_id = private("_guards.CompileContext.current_compile_id", lambda: None, _AS_STOCK)
LACKED_BY_HANDWRITTEN = [name for name, consequence in MISSING.items() if consequence == _AS_STOCK]
_ALLOW_SIDE_EFFECTS = "_disable_side_effect_safety_checks_for_current_subtracer"  # the compiler is imported later

is_compiling = torch.compiler.is_compiling
_PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether dual tensors or a `torch.func` transform may be in use."""
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0 or _in_functorch()


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no memory behind it, or something wants to see each operator that it goes through."""
    return is_compiling() or type(x) not in _PLAIN or _dispatch_modes() > 0 or _is_jit_tracing() or _ALWAYS_TRACED


def is_plain(x: Any) -> bool:
    """Whether `x` is a dense tensor of no subclass, such as those that hold sharded or quantised weights."""
    return type(x) in _PLAIN and x.layout == torch.strided


def is_observed() -> bool:
    """Whether a transform, an export or a mode would miss the operators that a fused kernel replaces."""
    if is_transformed() or _is_exporting():
        return True
    if is_compiling():
        return False
    if not is_plain_eager():
        return True
    # `torch.set_default_device` is a mode too, and changes no result.
    return any(type(mode).__name__ != "DeviceContext" for mode in function_modes())


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs anything but its `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _has_global_hooks())


def is_plain_eager() -> bool:
    """In code that is not being compiled: whether nothing traces or transforms it either."""
    return not (_dispatch_modes() or _is_jit_tracing() or _ALWAYS_TRACED or is_transformed())


def layout_of(x: Tensor) -> tuple[Any, ...]:
    """All that may decide how a plain tensor is read. Raises for one that has no memory, or is of another type."""
    if type(x) not in _PLAIN:
        raise TypeError
    address = x.data_ptr()  # 0 for a tensor of zeros that is a mere flag
    return x.shape, x.stride(), x.dtype, x.device, address % 16 if address else None, x.is_neg()


def is_readable(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`."""
    return not (is_traced(x) or x.is_meta or _in_functorch())


def is_free_to_read(x: Tensor) -> bool:
    """Whether it may do so without waiting for a device."""
    return x.is_cpu and is_readable(x)


def in_memory(x: Tensor) -> Tensor:
    """`x` for code that reads memory directly.

    PyTorch may keep a sign, or a tensor of zeros, as a mere flag; and what was cached during a `torch.func` transform
    stays in a wrapper without storage.
    """
    while (inner := _unwrap_if_dead(x)) is not x:
        x = inner
    return x.clone() if x.is_neg() or _is_zero_tensor(x) else x


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its wrapper in Python, which only `torch.func` needs."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def above_autograd() -> AbstractContextManager[Any]:
    """Lets autograd record within a custom operator or `__torch_dispatch__`, which run below it."""
    if _exclude_dispatch_key is None:
        return torch.inference_mode(False)
    return _exclude_dispatch_key(torch._C.DispatchKey.AutogradFunctionality, False)


@contextmanager
def private_autograd() -> Iterator[None]:
    """Record a short-lived graph: inside a custom operator too, and unseen by checkpointing and offloading."""
    with ExitStack() as contexts:
        contexts.enter_context(above_autograd())
        contexts.enter_context(torch.enable_grad())
        with suppress(RuntimeError):  # `torch.func` forbids hooks
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        yield


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def run_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of the compiler, which takes seconds.

    A compiler that no longer knew the mark would break the graph here, and still give the right result.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def graph_being_traced() -> str:
    """A name that changes at each graph break."""
    return str(_compile_id())


def traced_graph() -> torch.fx.Graph | None:
    """The graph that `torch.compile` is adding to, for a function that runs while compiling. None if it won't tell."""
    try:
        return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.graph
    except AttributeError:
        return None


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without its import of the compiler."""
    disabled: list[Callable[..., Any]] = []

    def call(*args: Any) -> Any:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args) if disabled else function(*args)

    return cast(F, call)


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """What now receives the tensors that autograd saves: a checkpoint, say."""
    hooks = _saved_tensors_hooks(False)
    return None if hooks is None else hooks[0]


def checkpoint_record(pack_hook: Any) -> Any:
    """What the hooks of all passes over a checkpoint without reentry share. None for any other hook."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    for cell in getattr(inspect.unwrap(pack_hook), "__closure__", None) or ():  # the compiler may have wrapped it
        value = cell.cell_contents
        record = value() if isinstance(value, weakref.ref) else value
        if hasattr(record, "recompute_fn"):
            return record
    return None


def times_changed(x: Tensor) -> int | None:
    """How often `x` has been changed in place."""
    return getattr(x, "_version", None)


def is_parameter_or_its_view(x: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or isinstance(getattr(x, "_base", None), torch.nn.Parameter)


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Let the compiler trace changes to Python objects within a checkpointed region. None may outlive the graph."""
    if torch.compiler.is_dynamo_compiling() and hasattr(torch._dynamo.utils, _ALLOW_SIDE_EFFECTS):
        return getattr(torch._dynamo.utils, _ALLOW_SIDE_EFFECTS)(function, *args)
    return function(*args)


@run_while_compiling
def _is_exporting() -> bool:
    """Traced by the compiler of torch 2.11, the question would always get a yes."""
    return torch.compiler.is_exporting()
