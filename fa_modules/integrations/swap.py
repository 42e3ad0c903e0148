"""`swap_attention` and `restore_attention`: walk a model, and ask the adapters about each module.

An adapter is a module of this package with `choose(module)`, which returns the `Swapped` mixin for a layer,
the reason to leave it alone, or None for a module that it does not know. If the swap needs more than that,
the adapter also has `attach(module)` and `detach(module)`, and `remember(module)`, which runs before any `attach`.
"""

import importlib
import re
import warnings
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import nn

from fa_modules.core.checks import check_settings
from fa_modules.integrations.layer import Swapped, restore_layer, swap_layer, why_fixed
from fa_modules.integrations.report import LayerReport, SwapReport
from fa_modules.integrations.survey import names_used
from fa_modules.integrations.versions import why_too_old

# Each library's adapter has its name, and is imported when a module of that library turns up.
LIBRARIES = ("diffusers", "transformers")
GENERAL_ADAPTERS = ("openfold", "torch_nn", "redirect")  # asked about every module, in this order

Choice = type[Swapped] | str | None


def swap_attention(
    model: Any, *, precision: str = "auto", backend: str = "auto", deterministic: bool | None = None
) -> SwapReport:
    """Run the attention layers of a module or a diffusers pipeline on fa_modules, in place.

    Weights and state-dict keys stay as they are. The options are `attention`'s; a second swap replaces them.
    The report lists the layers swapped, and those left alone with the reason. Any left alone also raise a warning.
    """
    options = check_settings(precision, backend, deterministic)
    modules = named_modules(model)
    choices = {name: _choose(module) for name, module in modules.items()}
    swapped, skipped = [], []
    for name, module in modules.items():
        choice, kind = choices[name], type(module).__name__
        if _is_our_block(module):
            vars(module).setdefault("_options_before_swap", module.attention_options)
            vars(module)["attention_options"] = dict(options)
            swapped.append(LayerReport(name, kind))
        elif isinstance(choice, type):
            swap_layer(module, choice, options)
            if choice.is_attention:
                swapped.append(LayerReport(name, kind))
        elif choice is not None:
            skipped.append(LayerReport(name, kind, choice))
    for step in ("remember", "attach"):
        for module in modules.values():
            _tell_adapters(step, module)

    skipped += _unknown_attention(modules, [layer.name for layer in swapped + skipped])
    if skipped:
        message = f"left {len(skipped)} of {len(swapped) + len(skipped)} attention layers alone, first {skipped[0]}"
        warnings.warn(f"swap_attention {message}", stacklevel=2)
    elif not swapped:
        warnings.warn(f"swap_attention found no attention layer in {type(model).__name__}", stacklevel=2)
    return SwapReport(tuple(swapped), tuple(skipped))


def restore_attention(model: Any) -> None:
    """Undo `swap_attention`, in place. A model that was never swapped stays as it is."""
    modules = named_modules(model)
    for name, module in modules.items():
        if isinstance(module, Swapped) and (reason := why_fixed(module)):
            raise RuntimeError(
                f"Can't restore {name or 'the model'}, so nothing was restored: {reason}. Undo that first."
            )
    for module in modules.values():
        _tell_adapters("detach", module)
        if isinstance(module, Swapped):
            restore_layer(module)
        elif "_options_before_swap" in vars(module):
            module.attention_options = vars(module).pop("_options_before_swap")


def named_modules(model: Any) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        components = getattr(model, "components", None)
        if not isinstance(components, Mapping):
            raise TypeError(f"model: expected a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}")
        model = nn.ModuleDict({name: part for name, part in components.items() if isinstance(part, nn.Module)})
    return dict(model.named_modules())


def unswapped_layers(modules: dict[str, nn.Module]) -> dict[str, str]:
    """The attention layers that are not swapped now, each with the reason."""
    reasons = {}
    for name, module in modules.items():
        choice = None if isinstance(module, Swapped) else _choose(module)
        if isinstance(choice, str):
            reasons[name] = choice
        elif choice is not None and choice.is_attention:
            reasons[name] = "it is not swapped"
    return reasons


def _libraries(module: nn.Module) -> list[str]:
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return [library for library in LIBRARIES if library in packages]


def _adapters(module: nn.Module) -> Iterator[ModuleType]:
    for name in [library for library in _libraries(module) if not why_too_old(library)] + list(GENERAL_ADAPTERS):
        yield importlib.import_module(f"fa_modules.integrations.{name}")


def _choose(module: nn.Module) -> Choice:
    if isinstance(module, Swapped):
        return module.mixin
    for adapter in _adapters(module):
        if (choice := adapter.choose(module)) is not None:
            return why_fixed(module) or choice
    return None


def _tell_adapters(step: str, module: nn.Module) -> None:
    for adapter in _adapters(module):
        if hasattr(adapter, step):
            getattr(adapter, step)(module)


def _is_our_block(module: nn.Module) -> bool:
    return "attention_options" in vars(module) and not isinstance(module, Swapped)


def _unknown_attention(modules: dict[str, nn.Module], known: list[str]) -> list[LayerReport]:
    """Modules that look like attention, and neither hold nor lie in a layer that is accounted for."""
    layers = set(known)
    holders = {parent for name in known for parent in _lineage(name)}
    found = []
    for name, module in reversed(modules.items()):  # children before their parents
        if name not in holders and layers.isdisjoint(_lineage(name)) and _looks_like_attention(module):
            outdated = next(filter(None, map(why_too_old, _libraries(module))), None)
            reason = outdated or "it computes attention with code of its own"
            found.append(LayerReport(name, type(module).__name__, reason))
            holders.update(_lineage(name))
    return found[::-1]


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _looks_like_attention(module: nn.Module) -> bool:
    names = names_used(type(module), "forward")
    if "fa_modules" in names or not names:
        return False
    if "multi_head_attention_forward" in names:
        return True
    has_queries = any(re.search("qkv|query|^(to_|w_?|linear_)?q(_proj)?$", child) for child in module._modules)
    return bool(re.search("Attention|Attn(?!Up|Down)", type(module).__name__)) or (has_queries and "softmax" in names)
