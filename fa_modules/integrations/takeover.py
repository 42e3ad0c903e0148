"""Whether another library has taken over `F.scaled_dot_product_attention`, so that its code has to run, not ours."""

from types import ModuleType
from typing import Any

from torch.nn import functional as F

from fa_modules.core.torch_internals import builtin_sdpa, function_modes
from fa_modules.functional.sdpa import scaled_dot_product_attention


def why_taken_over() -> str | None:
    """Context parallelism, for one, gathers the other ranks' keys in a patch that a swapped layer would never call."""
    current = F.scaled_dot_product_attention
    if current is not builtin_sdpa and current is not scaled_dot_product_attention:
        return "F.scaled_dot_product_attention has been replaced, as context parallelism does"
    for mode in function_modes():
        # PyTorch's own modes set a default device or trace. What anyone else's does to attention, only it knows.
        if type(mode).__module__.partition(".")[0] not in ("torch", "fa_modules"):
            return f"{type(mode).__name__}, a TorchFunctionMode, may have taken over F.scaled_dot_product_attention"
    return None


def is_original(function: Any, module: ModuleType) -> bool:
    """Whether a function that an adapter stands in for is still the one that `module` defines, and not a patch."""
    return getattr(function, "__module__", None) == module.__name__ and not hasattr(function, "__wrapped__")
