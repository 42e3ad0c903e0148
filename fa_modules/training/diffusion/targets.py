"""What the network predicts. Each target uses diffusers' schedulers, so that stock pipelines can sample an export."""

import math
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler, FlowMatchEulerDiscreteScheduler
from torch import Tensor

from fa_modules.training.errors import require, require_choice

PREDICTION_TYPES = {"noise": "epsilon", "v": "v_prediction"}
RANGED_SCHEDULES = ("linear", "scaled_linear", "sigmoid")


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
        betas = {"trained_betas": self.scheduler.betas.tolist(), "rescale_betas_zero_snr": False}  # DDIM names fewer
        return DDIMScheduler.from_config(self.scheduler.config, timestep_spacing="trailing", **betas)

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
        return clean.lerp(noise, time.view(-1, 1, 1, 1)), time * len(self.scheduler), noise - clean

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
