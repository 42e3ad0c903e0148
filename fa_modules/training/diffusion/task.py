"""Denoising: the loss, samples and the export."""

import logging
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMPipeline, ModelMixin
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fa_modules.training.data.images import CaptionedImages
from fa_modules.training.diffusion.grid import draw_grid
from fa_modules.training.diffusion.model import DiffusionModel
from fa_modules.training.diffusion.targets import make_target
from fa_modules.training.diffusion.text import PretrainedText
from fa_modules.training.errors import require, require_int, require_number
from fa_modules.training.task import Task

COLUMNS, MAX_ROWS = 10, 1000

log = logging.getLogger(__name__)


class Diffusion(Task):
    def __init__(
        self,
        model: DiffusionModel,
        data: CaptionedImages,
        *,
        target: str | None,
        caption_dropout: float,
        prompts: list[str] | None,
        sample_rows: int,
        sampling_steps: int,
        guidance_scale: float,
    ) -> None:
        super().__init__(model.network)
        self.model, self.target = model, make_target(target, model.scheduler_config)
        exportable = model.pipeline is None or target != "flow"
        require(exportable, "task.target", "noise or v, since Stable Diffusion's pipeline cannot sample a flow", target)
        self.default_lr = model.default_lr
        self.network_class = type(model.network)  # sharding gives the network a class of its own

        require_number("task.caption_dropout", caption_dropout, below=1)
        require(prompts is None or (isinstance(prompts, list) and bool(prompts)), "task.prompts", "a list", prompts)
        require_int("task.sample_rows", sample_rows, 0)
        require(sample_rows <= MAX_ROWS, "task.sample_rows", f"at most {MAX_ROWS}", sample_rows)
        require_int("task.sampling_steps", sampling_steps)
        most = len(self.target.scheduler)
        require(sampling_steps <= most, "task.sampling_steps", f"at most {most}", sampling_steps)
        require_number("task.guidance_scale", guidance_scale)
        self.caption_dropout, self.guidance_scale = caption_dropout, guidance_scale
        self.sample_rows, self.sampling_steps = sample_rows, sampling_steps

        self.prompts = [""] * COLUMNS
        if model.text_encoder is None:
            require(prompts is None, "task.prompts", "null, since this model reads no captions", prompts)
        elif prompts or data.distinct_captions:
            self.prompts = [str(prompt) for prompt in prompts or data.distinct_captions[:COLUMNS]]
        else:
            log.warning("The model reads captions, but the data has none: it will learn without them.")

    def objective(self) -> dict[str, str]:
        return {"target": self.target.name, "schedule": self.target.describe_schedule()}

    def loss(self, network: nn.Module, batch: Any) -> dict[str, Tensor]:
        pixels, captions = batch
        noisy, timesteps, target = self.target.corrupt(self.model.encode(pixels))
        dropped = (torch.rand(len(captions)) < self.caption_dropout).tolist()  # guidance needs the uncaptioned case
        captions = ["" if drop else caption for caption, drop in zip(captions, dropped, strict=True)]
        prediction = network(noisy, timesteps, **self.model.conditioning(captions, noisy.device), return_dict=False)[0]
        return {"loss": mse_loss(prediction.float(), target)}

    @torch.no_grad()
    def sample(self, network: nn.Module, prompts: list[str]) -> Tensor:
        """One image for each prompt, with values from -1 to 1."""
        guided = any(prompts) and self.guidance_scale != 1
        conditioning = self.model.conditioning(prompts + [""] * len(prompts) * guided, self.device)
        sampler = self.target.sampler()
        sampler.set_timesteps(self.sampling_steps)
        samples = torch.randn(len(prompts), *self.model.sample_shape, device=self.device)
        for timestep in sampler.timesteps:
            noisy = torch.cat([samples, samples]) if guided else samples
            timesteps = timestep.to(self.device).expand(len(noisy))
            prediction = network(noisy, timesteps, **conditioning, return_dict=False)[0].float()
            if guided:
                captioned, plain = prediction.chunk(2)
                prediction = plain.lerp(captioned, self.guidance_scale)
            samples = sampler.step(prediction, timestep, samples).prev_sample
        return self.model.decode(samples).float().clamp(-1, 1)

    def preview(self, network: nn.Module, batch_size: int) -> Image.Image | None:
        prompts = self.prompts * self.sample_rows
        if not prompts:
            return None
        parts = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
        return draw_grid(torch.cat([self.sample(network, part).cpu() for part in parts]), self.prompts)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        if not issubclass(self.network_class, ModelMixin):
            return
        with torch.device("meta"):
            unet = self.network_class.from_config(self.network.config)  # type: ignore[attr-defined]
        unet.load_state_dict(weights, assign=True)
        text_encoder, pipeline, scheduler = self.model.text_encoder, self.model.pipeline, self.target.scheduler
        if pipeline is not None:
            pipeline.register_modules(unet=unet, scheduler=type(pipeline.scheduler).from_config(scheduler.config))
            pipeline.save_pretrained(folder)
        elif text_encoder is None:
            DDPMPipeline(unet, scheduler).save_pretrained(folder)  # type: ignore[attr-defined]
        else:  # diffusers has no pipeline for a text-conditioned UNet on pixels, but it loads each part
            unet.save_pretrained(folder / "unet")
            scheduler.save_pretrained(folder / "scheduler")
            if isinstance(text_encoder, PretrainedText):
                text_encoder.encoder.save_pretrained(folder / "text_encoder")
                text_encoder.tokenizer.save_pretrained(folder / "tokenizer")
