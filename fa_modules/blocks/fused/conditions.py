"""When a kernel may stand in for calls of a block's layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.backends.dispatch import kernels_run_on
from fa_modules.core.torch_internals import has_hooks, is_observed, is_plain, run_while_compiling

HALF = (torch.float16, torch.bfloat16)

# OpenFold has a Linear and a LayerNorm of its own, which only add casts, and is usually vendored. A `forward` counts
# as one of these if it names nothing that they don't. One that was edited to do more has to name something else.
_CASTS = {"dtype", "to", "precision", "torch", "bfloat16", "cuda", "amp", "autocast", "maybe_autocast"}
_DEEPSPEED = {"deepspeed", "deepspeed_is_installed", "comm", "utils", "is_initialized", "is_deepspeed_initialized"}
_SHARED = {"nn", "functional", "F", "weight", "bias"} | _CASTS | _DEEPSPEED
_OPENFOLD = {nn.Linear: ("linear", _SHARED), nn.LayerNorm: ("layer_norm", _SHARED | {"c_in", "eps"})}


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
    # A parametrisation makes `weight` a property of the class.
    if cls.__call__ is not nn.Module.__call__ or hasattr(cls, "weight") or hasattr(cls, "bias"):
        return False
    function, others = _OPENFOLD.get(kind, ("", set()))
    code = getattr(cls.forward, "__code__", None)
    if code is None or not cls.__name__.endswith(kind.__name__):
        return False
    if issubclass(cls, kind) and cls.forward is kind.forward:
        return code.co_filename.startswith(_TORCH_FOLDER)  # else PyTorch's own class has been patched
    return set(code.co_names) - others == {function} and "bfloat16" in code.co_names and not _has_numbers(code)


def _has_numbers(code: Any) -> bool:
    return any(type(constant) in (int, float) for constant in code.co_consts)


_TORCH_FOLDER = torch.__path__[0]
