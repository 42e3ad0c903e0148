"""A network to train, with the frozen parts around it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.training.diffusion.text import TextEncoder
from fa_modules.training.errors import require

LR_TIMES_WIDTH = 0.128  # Adam's stable rate falls in proportion to the width
FINE_TUNING_LR = 1e-5


@dataclass
class DiffusionModel:
    """Not a module, so that the frozen parts stay out of checkpoints, the optimiser and DDP."""

    network: nn.Module  # called like a diffusers UNet
    sample_shape: tuple[int, ...]  # of what the network sees: pixels, or latents
    default_lr: float
    text_encoder: TextEncoder | None = None
    vae: Any = None
    scheduler_config: dict[str, Any] | None = None  # the noise schedule that pretrained weights know
    pipeline: Any = None  # the pretrained pipeline that an export goes back into

    @property
    def is_conditional(self) -> bool:
        return self.text_encoder is not None

    def check_prompts(self, prompts: list[str]) -> None:
        require(self.is_conditional, "task.prompts", "none, since this model reads no captions", prompts)

    def conditioning(self, conditions: list[str] | Tensor, device: torch.device) -> dict[str, Tensor | None]:
        """The network's keyword arguments."""
        if self.text_encoder is None:
            return {}
        assert isinstance(conditions, list)
        tokens, mask = self.text_encoder(conditions, device)
        return {"encoder_hidden_states": tokens, "encoder_attention_mask": mask}

    def predict(self, network: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: dict[str, Any]) -> Tensor:
        return network(noisy, timesteps, **conditioning, return_dict=False)[0]

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        if self.vae is None:
            return pixels
        return self.vae.to(pixels.device).encode(pixels).latent_dist.sample().float() * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, samples: Tensor) -> Tensor:
        if self.vae is None:
            return samples
        return self.vae.to(samples.device).decode(samples / self.vae.config.scaling_factor).sample
