"""Forward and backward of a whole Stable Diffusion 1.5 UNet with random weights, stock and swapped."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fa_modules
from fa_modules.bench import meters
from fa_modules.bench.workloads import Workload
from fa_modules.reporting.accuracy import relative_error

BATCH, TEXT_LENGTH = 8, 77
SD15 = {"sample_size": 64, "cross_attention_dim": 768}  # the rest is diffusers' default
TINY = {
    "sample_size": 4,
    "cross_attention_dim": 16,
    "block_out_channels": (32,),
    "layers_per_block": 1,
    "attention_head_dim": 1,
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
}
# Its attention calls, so that their kernels can be compiled side by side beforehand.
LAYERS = [
    Workload("unet", "dense", BATCH, heads=8, q_len=length, k_len=k_len, head_dim=head_dim)
    for length, head_dim in ((4096, 40), (1024, 80), (256, 160), (64, 160))
    for k_len in (length, TEXT_LENGTH)
]


class Setting(NamedTuple):
    tf32_convolutions: bool
    tf32_matmuls: bool
    autocast: bool = False
    repeats: int = 3


SETTINGS = {
    "fp32, no TF32": Setting(False, False, repeats=1),  # first: its stock gradients are the baseline of the errors
    "fp32": Setting(True, False),  # PyTorch's default
    "fp32, TF32 matmuls": Setting(True, True),
    "bf16 autocast": Setting(True, False, autocast=True, repeats=5),
}


class _Trainer:
    def __init__(self, device: torch.device, config: dict[str, Any], batch: int) -> None:
        from diffusers import UNet2DConditionModel

        torch.manual_seed(0)
        self.device = device
        with device:
            self.model: Any = UNet2DConditionModel(**config)
            self.latents, self.noise = torch.randn(2, batch, 4, config["sample_size"], config["sample_size"])
            self.timesteps = torch.randint(1000, (batch,))
            self.text = torch.randn(batch, TEXT_LENGTH, config["cross_attention_dim"])

    def step(self, setting: Setting) -> list[Tensor]:
        """Returns the gradients of the query projections."""
        self.model.zero_grad()
        with meters.tf32(setting.tf32_matmuls, setting.tf32_convolutions):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=setting.autocast):
                prediction = self.model(self.latents, self.timesteps, self.text).sample
            F.mse_loss(prediction.float(), self.noise).backward()
        return [weight.grad for name, weight in self.model.named_parameters() if name.endswith("to_q.weight")]

    def measure(self, setting: Setting) -> tuple[Tensor, float]:
        gradients = torch.cat([x.flatten() for x in self.step(setting)])
        return gradients, meters.wall_ms(lambda: self.step(setting), self.device, setting.repeats)


def load_libraries(device: torch.device, config: dict[str, Any]) -> dict[str, Any]:
    trainer = _Trainer(device, config, batch=1)
    for setting in SETTINGS.values():
        trainer.step(setting)
    return {}


def measure(device: torch.device, config: dict[str, Any], batch: int, backend: str) -> dict[str, Any]:
    trainer = _Trainer(device, config, batch)
    stock = {name: trainer.measure(setting) for name, setting in SETTINGS.items()}
    baseline = next(iter(stock.values()))[0]
    fa_modules.swap_attention(trainer.model, backend=backend)
    results = {}
    for name, setting in SETTINGS.items():
        (stock_gradients, stock_ms), (gradients, ms) = stock[name], trainer.measure(setting)
        results[name] = {
            "stock_ms": stock_ms,
            "ms": ms,
            "stock_to_q_error": relative_error(stock_gradients, baseline),
            "to_q_error": relative_error(gradients, baseline),
            "to_q_difference": relative_error(gradients, stock_gradients),
        }
    return {"settings": results}
