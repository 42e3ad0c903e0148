"""transformers: importing this package registers `attn_implementation="fa_modules"`."""

from typing import Any

from torch import nn

from fa_modules.integrations.layer import Swapped, remove_pre_hooks
from fa_modules.integrations.redirect import RedirectedLayer
from fa_modules.integrations.survey import names_used
from fa_modules.integrations.versions import why_too_old

if _reason := why_too_old("transformers"):
    raise ImportError(_reason)

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from fa_modules.integrations.transformers.configs import (
    NAME,
    configs_held_by,
    return_to_shared_configs,
    use_own_configs,
)
from fa_modules.integrations.transformers.forward import attention_forward
from fa_modules.integrations.transformers.masks import make_mask
from fa_modules.integrations.transformers.packing import PackingHook
from fa_modules.integrations.transformers.stock import why_foreign

__all__: list[str] = []


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)


class InterfaceLayer(Swapped):
    """A layer that finds its attention function through its config. It only carries the options."""

    config: PreTrainedConfig

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (implementation := self.config._attn_implementation) != NAME:
            if "_implementation_before_swap" in vars(self):
                self.report_stock_call(f"its attn_implementation was since set to {implementation!r}")
            else:
                self.report_stock_call(f"its masks are made for {implementation!r}, so swap the whole model")
        return super().forward(*args, **kwargs)


def choose(module: nn.Module) -> type[Swapped] | str | None:
    names, config = names_used(type(module), "forward"), getattr(module, "config", None)
    if "ALL_ATTENTION_FUNCTIONS" not in names or not isinstance(config, PreTrainedConfig):
        return None
    if getattr(config, "output_attentions", False):
        return "its config has output_attentions=True, which transformers allows only with eager attention"
    implementation = config._attn_implementation
    if reason := why_foreign(module, implementation):
        # A copy of the eager function may have been edited, so it runs, and is watched like any hand-written attention.
        return RedirectedLayer if implementation in ("eager", None) else reason
    # A sparse layer makes a mask of its chosen keys only for the implementations that it knows, so it keeps its own.
    return RedirectedLayer if "indexer" in names else InterfaceLayer


def remember(module: nn.Module) -> None:
    """Switch the swapped layers to our function. Parents come first, so the outermost module with a config does it."""
    layers = _layers_in(module) if configs_held_by(module) else []
    implementations = {layer.config._attn_implementation for layer in layers} - {NAME}
    if not implementations:
        return
    if not isinstance(module, PreTrainedModel) and not implementations <= {"eager", "sdpa", None}:
        return  # The model around it goes on making its masks, and we read only theirs.
    if any(choose(part) is RedirectedLayer for part in module.modules()):
        return  # Such a layer would follow the config. The others take copies of their own, when their turn comes.
    use_own_configs(module)
    # Each layer that shares a config keeps its own note, since any of them may be pruned.
    for layer in layers:
        if layer.config._attn_implementation != NAME:
            vars(layer)["_implementation_before_swap"] = layer.config._attn_implementation
    for layer in layers:  # The public setter would also switch sub-configs, whose layers may have been left alone.
        layer.config._attn_implementation_internal = NAME


def attach(module: nn.Module) -> None:
    if not isinstance(module, PreTrainedModel) or not PackingHook.fits(module):
        return
    layers = _layers_in(module)
    # A model that only adds a head on the same config leaves it to its base model.
    parts = [part for part in module.modules() if isinstance(part, PreTrainedModel) and part is not module]
    if layers and not any(part.config is module.config and PackingHook.fits(part) for part in parts):
        remove_pre_hooks(module, PackingHook)
        module.register_forward_pre_hook(PackingHook(module, layers), with_kwargs=True)


def detach(module: nn.Module) -> None:
    remove_pre_hooks(module, PackingHook)
    return_to_shared_configs(module)
    if isinstance(module, InterfaceLayer) and "_implementation_before_swap" in vars(module):
        before = vars(module).pop("_implementation_before_swap")
        if module.config._attn_implementation == NAME:
            module.config._attn_implementation_internal = before


def _layers_in(module: nn.Module) -> list[InterfaceLayer]:
    return [layer for layer in module.modules() if isinstance(layer, InterfaceLayer)]
