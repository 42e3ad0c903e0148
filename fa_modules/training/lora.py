"""Low-rank adapters (Hu et al., 2021) on a frozen network, through PEFT."""

import copy
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.training.errors import InputError, require, require_int, require_number

DEFAULT_LR = 1e-4
ATTENTION_PROJECTIONS = ["to_q", "to_k", "to_v", "to_out.0"]  # diffusers' names


class Lora:
    """Adds the adapters to `network`, in place, and freezes the rest of it."""

    def __init__(
        self, network: nn.Module, *, rank: int, alpha: float, dropout: float, target_modules: list[str] | None
    ) -> None:
        import peft

        require_int("lora.rank", rank)
        require(type(alpha) in (int, float) and alpha > 0, "lora.alpha", "a number above 0 or null", alpha)
        require_number("lora.dropout", dropout, below=1)
        targets = ATTENTION_PROJECTIONS if target_modules is None else target_modules
        _check_targets(network, targets)
        self.scale, self.base_checksum = alpha / rank, _checksum(network)
        settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout, "target_modules": targets}
        try:
            wrapped = peft.get_peft_model(network, peft.LoraConfig(**settings))  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"lora.target_modules: {error}") from error
        frozen = {name: value for name, value in network.named_parameters(remove_duplicate=False) if _is_frozen(value)}
        self.frozen_names = set(frozen)
        # The export merges into this copy, which stays whole and on the CPU when the network is moved or sharded.
        self._unsharded: Any = copy.deepcopy(wrapped, {id(x): nn.Parameter(x.data, False) for x in frozen.values()})

    def export(self, weights: dict[str, Tensor], folder: Path, *, for_pipeline: bool) -> dict[str, Tensor]:
        """Write the adapters alone to `folder`, and return the stock network's state dict with them merged in."""
        import peft

        network = self._unsharded.get_base_model()
        network.load_state_dict(weights, strict=False)
        if for_pipeline:
            from diffusers.loaders import StableDiffusionLoraLoaderMixin

            layers = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
            # Other programs that read this format take alpha to equal the rank.
            layers = {name: weight * self.scale if "lora_B" in name else weight for name, weight in layers.items()}
            StableDiffusionLoraLoaderMixin.save_lora_weights(folder, unet_lora_layers=layers)
        else:
            self._unsharded.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # an empty form
        return self._unsharded.merge_and_unload(safe_merge=True).state_dict()


def copy_sharing_frozen(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network, {id(weight): weight for weight in filter(_is_frozen, network.parameters())})


def _is_frozen(weight: nn.Parameter) -> bool:
    return not weight.requires_grad


def _check_targets(network: nn.Module, targets: list[str]) -> None:
    """PEFT passes over a mistyped name if another one matches."""
    is_list = isinstance(targets, list) and bool(targets) and all(isinstance(name, str) for name in targets)
    require(is_list, "lora.target_modules", "a list, such as [to_q,to_v]", targets)
    modules = dict(network.named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            layers = [name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Conv2d)]
            endings = {".".join(name.split(".")[-2 if name.rpartition(".")[2].isdigit() else -1 :]) for name in layers}
            raise InputError(
                f"lora.target_modules: {type(network).__name__} has no layer named {target}. "
                f"Give a list from {', '.join(sorted(endings))}"
            )


def _checksum(network: nn.Module) -> str:
    """A checkpoint leaves out the frozen weights, so this is how a resume knows that they are the same."""
    checksum = 0
    for weight in network.parameters():
        checksum = zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
