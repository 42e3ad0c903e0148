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
from fa_modules.integrations.survey import OTHER_KERNELS, names_used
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
    choices = _choices(modules)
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
                swapped.append(LayerReport(name, kind, certain=choice.is_certain))
        elif choice is not None:
            skipped.append(LayerReport(name, kind, choice))
    for step in ("remember", "attach"):
        for module in modules.values():
            _tell_adapters(step, module)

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


def why_stock(modules: dict[str, nn.Module]) -> dict[str, str]:
    """For attention layers whose calls may never reach us, the reason to give if they don't."""
    reasons = {}
    for name, choice in _choices(modules).items():
        module = modules[name]
        if isinstance(choice, str):
            reasons[name] = choice
        elif choice is None or not choice.is_attention or _is_our_block(module):
            continue
        elif not isinstance(module, Swapped):
            reasons[name] = "it is not swapped"
        elif not choice.is_certain and (reason := _why_other_kernels(module)):
            reasons[name] = reason
    return reasons


def _choices(modules: dict[str, nn.Module]) -> dict[str, Choice]:
    choices: dict[str, Choice] = {}
    replaced: set[str] = set()  # layers whose children are no longer called
    for name, module in modules.items():
        choice = choices[name] = _choose(module) if replaced.isdisjoint(_lineage(name)) else None
        if isinstance(choice, type) and choice.replaces_children:
            replaced.add(name)
    known = [name for name, choice in choices.items() if _is_our_block(modules[name]) or _is_attention(choice)]
    return choices | _unknown_attention(modules, known)


def _is_attention(choice: Choice) -> bool:
    return choice is not None and (isinstance(choice, str) or choice.is_attention)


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


def _unknown_attention(modules: dict[str, nn.Module], known: list[str]) -> dict[str, Choice]:
    """Why the modules that look like attention, and neither hold nor lie in a known layer, are left alone."""
    layers = set(known)
    holders = {parent for name in known for parent in _lineage(name)}
    found: dict[str, Choice] = {}
    for name, module in reversed(modules.items()):  # children before their parents
        if name not in holders and layers.isdisjoint(_lineage(name)) and (reason := _why_left_alone(module)):
            found[name] = next(filter(None, map(why_too_old, _libraries(module))), reason)
            holders.update(_lineage(name))
    return found


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _why_left_alone(module: nn.Module) -> str | None:
    names = names_used(module, "forward")
    if "fa_modules" in names or not names:
        return None
    if re.search("Attention|Attn(?!Up|Down)", type(module).__name__):
        return _why_other_kernels(module) or "no softmax attention was found in its code"
    return _why_other_kernels(module) if any(name.startswith("flash_attn_") for name in names) else None


def _why_other_kernels(module: nn.Module) -> str | None:
    packages = sorted(OTHER_KERNELS & names_used(module, "forward"))
    if any(package.startswith("flash_attn") for package in packages):
        return "it calls flash_attn; import the same functions from fa_modules.compat instead"
    return f"it calls the kernels of {packages[0]}" if packages else None
