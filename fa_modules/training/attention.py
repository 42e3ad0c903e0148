"""The `attention` group: which code a model's attention runs on."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from fa_modules import SwapReport, explain, swap_attention
from fa_modules.core.checks import check_settings
from fa_modules.training.errors import InputError


@dataclass(frozen=True)
class Attention:
    backend: str
    precision: str = "auto"
    deterministic: bool | None = None

    def __post_init__(self) -> None:
        try:
            check_settings(self.precision, "auto" if self.is_stock else self.backend, self.deterministic)
        except (TypeError, ValueError) as error:
            raise InputError(f"attention.{error}") from None

    @property
    def is_stock(self) -> bool:
        return self.backend == "sdpa"

    def block_options(self) -> dict[str, Any]:
        """The arguments for a block of ours."""
        if self.is_stock:
            raise InputError("attention=sdpa: this model has no stock attention. Use attention=flash or reference")
        return asdict(self)

    def swap(self, network: nn.Module, *, quietly: bool = False) -> SwapReport | None:
        """For a model that is not made of our blocks. `quietly` is for a caller that prints the report."""
        if self.is_stock:
            return None
        with warnings.catch_warnings():
            if quietly:
                warnings.filterwarnings("ignore", "swap_attention")
            return swap_attention(network, **asdict(self))

    def describe(self, device: torch.device) -> str:
        """What will run on `device` under the current autocast, and why."""
        if self.is_stock:
            return "PyTorch's scaled_dot_product_attention, as attention=sdpa asks"
        probe = torch.zeros(1, 1, 1, 32, device=device)
        try:
            return str(explain(probe, probe, probe, **asdict(self)))
        except RuntimeError as error:
            raise InputError(f"attention.{error}") from None
