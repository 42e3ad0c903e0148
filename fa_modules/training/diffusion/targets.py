"""What the network predicts. Each target uses diffusers' schedulers, so that stock pipelines can sample an export."""

import math
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler, FlowMatchEulerDiscreteScheduler
from torch import Tensor

from fa_modules.training.errors import require, require_choice

PREDICTION_TYPES = {"noise": "epsilon", "v": "v_prediction"}
RANGED_SCHEDULES = ("linear", "scaled_linear", "sigmoid")


class Ddim:
    """DDIM from the last timestep down, in any number of steps.

    diffusers' scheduler assumes that the number of steps divides that of the timesteps: it always steps back by their
    rounded ratio, wherever the next timestep lies. So here it only takes single steps, between the two noise levels
    that it is given.
    """

    def __init__(self, scheduler: Any) -> None:
        betas = {"trained_betas": scheduler.betas.tolist(), "rescale_betas_zero_snr": False}  # DDIM names fewer
        self._stock = DDIMScheduler.from_config(scheduler.config, clip_sample=scheduler.config.clip_sample, **betas)
        self._stock.set_timesteps(len(scheduler))
        self.alphas_cumprod = self._stock.alphas_cumprod

    def set_timesteps(self, count: int) -> None:
        evenly_spaced = torch.arange(count, 0, -1, dtype=torch.float64) * len(self.alphas_cumprod) / count
        self.timesteps = evenly_spaced.round().long() - 1

    def step(self, prediction: Tensor, timestep: Tensor, sample: Tensor) -> Any:
        remaining = self.timesteps[self.timesteps < timestep]
        next_level = self.alphas_cumprod[remaining[0]] if len(remaining) else self._stock.final_alpha_cumprod
        self._stock.alphas_cumprod = torch.stack([next_level, self.alphas_cumprod[timestep]])
        return self._stock.step(prediction, 1, sample)


class NoiseOrVelocity:
    def __init__(self, name: str, schedule: dict[str, Any] | None) -> None:
        # Near pure noise, the cosine schedule would magnify an error in predicted noise without bound.
        schedule = schedule or {"beta_schedule": "linear" if name == "noise" else "squaredcos_cap_v2"}
        self.scheduler = DDPMScheduler.from_config(schedule, prediction_type=PREDICTION_TYPES[name])
        self.name = name

    def corrupt(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, its timesteps, and what it should predict."""
        timesteps = torch.randint(len(self.scheduler), clean.shape[:1], device=clean.device)
        noise = torch.randn_like(clean)
        target = noise if self.name == "noise" else self.scheduler.get_velocity(clean, noise, timesteps)
        return self.scheduler.add_noise(clean, noise, timesteps), timesteps, target

    def sampler(self) -> Any:
        return Ddim(self.scheduler)

    def describe_schedule(self) -> str:
        """Checkpoints hold this text, so it must not change."""
        config = self.scheduler.config
        if config.trained_betas is not None:
            shape = f"listed betas that sum to {math.fsum(config.trained_betas):g}"
        else:
            shape = config.beta_schedule
            shape += f" from {config.beta_start:g} to {config.beta_end:g}" * (shape in RANGED_SCHEDULES)
        return f"{shape} in {len(self.scheduler)} steps" + " to zero SNR" * config.rescale_betas_zero_snr


class Flow:
    """Rectified flow: a straight line from the data at time 0 to noise at time 1."""

    name = "flow"

    def __init__(self, schedule: dict[str, Any] | None) -> None:
        self.scheduler = FlowMatchEulerDiscreteScheduler.from_config(schedule or {})

    def corrupt(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = torch.randn(len(clean), device=clean.device).sigmoid()  # mostly the middle, where there is most to learn
        noise = torch.randn_like(clean)
        return clean.lerp(noise, time.view(-1, *[1] * (clean.ndim - 1))), time * len(self.scheduler), noise - clean

    def sampler(self) -> Any:
        return FlowMatchEulerDiscreteScheduler.from_config(self.scheduler.config)

    def describe_schedule(self) -> str:
        return f"straight in {len(self.scheduler)} steps"


def make_target(name: str | None, schedule: dict[str, Any] | None) -> NoiseOrVelocity | Flow:
    """`schedule` is the scheduler config of a pretrained model. It is kept if it suits the target."""
    require_choice("task.target", name, ("noise", "v", "flow", None))
    was_flow = schedule is not None and schedule.get("_class_name", "").startswith("FlowMatch")
    if schedule is not None and not was_flow:
        kind = schedule.get("_class_name")
        require("beta_schedule" in schedule, "model.pretrained", "a scheduler with betas, or flow matching", kind)
    if name == "flow" or (name is None and was_flow):
        return Flow(schedule if was_flow else None)
    if name is None and schedule is not None:
        known = schedule.get("prediction_type", "epsilon")
        require_choice("model.pretrained's prediction_type", known, PREDICTION_TYPES.values())
        name = "noise" if known == "epsilon" else "v"
    return NoiseOrVelocity(name or "v", None if was_flow else schedule)
