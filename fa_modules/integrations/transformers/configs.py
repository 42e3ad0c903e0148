"""A layer finds its attention function through its config, which other models may share. So a swap edits a copy."""

import copy

from torch import nn
from transformers import PreTrainedConfig

NAME = "fa_modules"  # our attn_implementation


def configs_held_by(module: nn.Module) -> dict[str, PreTrainedConfig]:
    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def use_own_configs(model: nn.Module) -> None:
    """Give the modules of `model` copies of their configs, shared among them as the originals were."""
    if "_configs_before_swap" in vars(model):
        return
    for part in model.modules():  # swapped on its own before
        return_to_shared_configs(part)
    originals = list({id(x): x for module in model.modules() for x in configs_held_by(module).values()}.values())
    copies = copy.deepcopy(originals)  # in one go, so that a sub-config stays the one that its parent holds
    _replace(model, originals, copies)
    vars(model)["_configs_before_swap"] = (originals, copies, [config.to_dict() for config in copies])


def return_to_shared_configs(model: nn.Module) -> None:
    """Undo `use_own_configs`. A model whose copies were edited since, say for a larger vocabulary, keeps them."""
    if "_configs_before_swap" in vars(model):
        originals, copies, settings = vars(model).pop("_configs_before_swap")
        keeps_implementation = all(
            own._attn_implementation in (NAME, shared._attn_implementation)
            for own, shared in zip(copies, originals, strict=True)
        )
        if keeps_implementation and [config.to_dict() for config in copies] == settings:
            _replace(model, copies, originals)


def _replace(model: nn.Module, old: list[PreTrainedConfig], new: list[PreTrainedConfig]) -> None:
    replacements = dict(zip(map(id, old), new, strict=True))
    for module in model.modules():
        for name, config in configs_held_by(module).items():
            vars(module)[name] = replacements.get(id(config), config)
