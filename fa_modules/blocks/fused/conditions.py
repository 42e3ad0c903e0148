"""When a kernel may stand in for calls of a block's layers."""

import dis
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.backends.dispatch import kernels_run_on
from fa_modules.core.torch_internals import has_hooks, is_observed, is_plain, run_while_compiling

HALF = (torch.float16, torch.bfloat16)

# OpenFold and its descendants have a Linear and a LayerNorm of their own, which only add casts, and are usually
# vendored. A `forward` counts as one of these if it names nothing that they don't, and does no arithmetic itself.
_ARITHMETIC = ("BINARY_", "INPLACE_", "UNARY_NEGATIVE")
_CASTS = {"dtype", "to", "precision", "torch", "bfloat16", "cuda", "amp", "autocast", "maybe_autocast"}
_DEEPSPEED = {"deepspeed", "deepspeed_is_installed", "comm", "utils", "is_initialized", "is_deepspeed_initialized"}
_SHARED = {"nn", "functional", "F", "weight", "bias"} | _CASTS | _DEEPSPEED
_OPENFOLD_NAMES = {nn.Linear: ("linear", _SHARED), nn.LayerNorm: ("layer_norm", _SHARED | {"c_in", "eps"})}


def kernels_may_run(x: Tensor, dtype: torch.dtype, options: dict[str, Any]) -> bool:
    """Whether the block's backend allows our kernels on `x`, and nothing watches the operators that they replace."""
    backend = options["backend"]
    if backend == "reference" or (backend == "auto" and not x.is_cuda):
        return False
    return is_plain(x) and not is_observed() and kernels_run_on(x.device, dtype)


def only_computes(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `layer` does what PyTorch's `kind` does with its weight and bias, and nothing else."""
    return (
        _has_forward_of(type(layer), kind)
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
        and getattr(layer, "precision", None) is None
    )


def are_readable(parameters: Iterable[Any], x: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether each is None, or an ordinary tensor of one of `dtypes` on the device of `x`."""
    device = x.device
    return all(y is None or (is_plain(y) and y.dtype in dtypes and y.device == device) for y in parameters)


@run_while_compiling
def _has_forward_of(cls: Any, kind: Any) -> bool:
    return cls.__call__ is nn.Module.__call__ and _is_stock_forward(cls, cls.forward, kind)


@functools.lru_cache(maxsize=256)  # each parametrised layer has a class of its own
def _is_stock_forward(cls: Any, forward: Any, kind: Any) -> bool:
    code = getattr(forward, "__code__", None)
    # A parametrisation makes `weight` a property of the class.
    if code is None or hasattr(cls, "weight") or hasattr(cls, "bias"):
        return False
    if forward is kind.forward:
        return code.co_filename.startswith(torch.__path__[0])  # else PyTorch's own class has been patched
    if kind not in _OPENFOLD_NAMES or not cls.__name__.endswith(kind.__name__):
        return False
    function, others = _OPENFOLD_NAMES[kind]
    has_arithmetic = any(step.opname.startswith(_ARITHMETIC) for step in dis.get_instructions(code))
    return set(code.co_names) - others == {function} and "bfloat16" in code.co_names and not has_arithmetic
