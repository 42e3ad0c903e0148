"""The attention function that a layer had before the swap: whether ours may stand in for it, and how to run it."""

import copy
import sys
from typing import Any

from torch import Tensor, nn
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fa_modules.integrations.transformers.configs import NAME
from fa_modules.integrations.transformers.masks import is_written_for_eager, stock_mask

_EAGER = "eager_attention_forward"  # Each model's file has its own, which is registered nowhere.


def why_foreign(module: nn.Module, implementation: str | None) -> str | None:
    """What anyone else's function computes, only it knows. Libraries for sequence parallelism gather keys in theirs."""
    if implementation == NAME:
        return None
    if implementation in ("eager", None):
        function = _eager_function(module)
        is_own = function is None or _comes_from(function, "transformers")
        return None if is_own else f"its {_EAGER} is a function from outside transformers"
    function = ALL_ATTENTION_FUNCTIONS.get(implementation)
    if function is not None and not _comes_from(function, "transformers"):
        return f"its attn_implementation, {implementation!r}, runs a function from outside transformers"
    if function is flash_attention.flash_attention_forward:
        is_own = _comes_from(flash_attention._flash_attention_forward, "transformers")
        return None if is_own else "transformers' _flash_attention_forward is patched"
    return None


def why_patched_since(module: nn.Module) -> str | None:
    """`why_foreign` for a swapped layer. A library that wraps every registered function has already seen the call."""
    implementation = getattr(module, "_implementation_before_swap", NAME)
    reason = why_foreign(module, implementation)
    return reason if reason and _comes_from(ALL_ATTENTION_FUNCTIONS[NAME], "fa_modules") else None


def run_stock(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    """The implementation that the layer had before the swap, or else transformers' default."""
    is_beyond_sdpa = any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "sinks"))
    needs_eager = is_beyond_sdpa or is_written_for_eager(type(getattr(module, "config", None)))
    implementation = vars(module).get("_implementation_before_swap", "eager" if needs_eager else "sdpa") or "eager"
    function = _eager_function(module) if implementation == "eager" else ALL_ATTENTION_FUNCTIONS[implementation]
    if function is None:
        kind = type(module).__name__
        raise RuntimeError(f"{kind} has to run its eager attention, which was not found: restore it first")
    if "flash" in implementation:  # it loads the kernels that the layer's config names
        module = _with_implementation(module, implementation)
    return function(module, query, key, value, stock_mask(mask, implementation, query.dtype), **kwargs)


def _eager_function(module: nn.Module) -> Any:
    for owner in type(module).__mro__:
        if function := getattr(sys.modules.get(owner.__module__), _EAGER, None):
            return function
    return None


def _comes_from(function: Any, package: str) -> bool:
    """A wrapper takes on the `__module__` of what it wraps, but keeps its own globals."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == package


def _with_implementation(module: Any, implementation: str) -> nn.Module:
    """A shallow copy, since other layers and threads share the config."""
    twin = copy.copy(module)
    twin.config = copy.copy(module.config)
    twin.config._attn_implementation_internal = implementation
    return twin
