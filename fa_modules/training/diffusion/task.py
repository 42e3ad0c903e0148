"""Denoising: the loss, samples and the export."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMPipeline, ModelMixin
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fa_modules import track_attention
from fa_modules.integrations.report import AttentionUsage
from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.grid import draw_grid
from fa_modules.training.diffusion.model import DiffusionModel
from fa_modules.training.diffusion.own import OwnModel
from fa_modules.training.diffusion.targets import make_target
from fa_modules.training.diffusion.text import PretrainedText
from fa_modules.training.errors import require, require_int, require_number
from fa_modules.training.exports import WEIGHTS
from fa_modules.training.task import Task

COLUMNS, MAX_ROWS = 10, 1000

log = logging.getLogger(__name__)


class Diffusion(Task):
    data_class = Samples

    def __init__(
        self,
        model: DiffusionModel,
        data: Samples,
        *,
        target: str | None,
        caption_dropout: float,
        prompts: list[str] | None,
        sample_rows: int,
        sampling_steps: int,
        guidance_scale: float,
    ) -> None:
        super().__init__(model.network)
        self.model, self.data, self.target = model, data, make_target(target, model.scheduler_config)
        exportable = model.pipeline is None or target != "flow"
        require(exportable, "task.target", "noise or v, since Stable Diffusion's pipeline cannot sample a flow", target)
        self.default_lr, self.has_lora_pipeline = model.default_lr, model.pipeline is not None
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

        self.prompts = [str(prompt) for prompt in prompts or (data.prompts if model.is_conditional else [])]
        if self.prompts:
            model.check_prompts(self.prompts)
        else:
            self.prompts = [""] * COLUMNS
            if model.is_conditional:
                log.warning("The model reads captions, but none are given: it goes without them.")
        if model.text_encoder is not None:
            require(data.condition != "tensors", "model.text_encoder", "null for this data", "an encoder")
        if not data.are_images and self.target.name != "flow":
            self.target.scheduler.register_to_config(clip_sample=False)  # only pixels have a fixed range

    def objective(self) -> dict[str, str]:
        return {"target": self.target.name, "schedule": self.target.describe_schedule()} | super().objective()

    def data_record(self) -> dict[str, Any]:
        return self.data.record()

    def try_out(self, batch: Any) -> AttentionUsage | None:
        if not isinstance(self.model, OwnModel):
            return None
        with self.rehearsing(), torch.no_grad(), track_attention(self.network) as usage:
            self.loss(self.network, batch)
            if any(self.prompts):  # a label that the model lacks would otherwise stop the run at its first picture
                self.loss(self.network, (batch[0][:1].expand(len(self.prompts), *self.data.sample_shape), self.prompts))
        return usage

    def loss(self, network: nn.Module, batch: Any) -> dict[str, Tensor]:
        samples, conditions = batch
        noisy, timesteps, target = self.target.corrupt(self.model.encode(samples))
        dropped = (torch.rand(len(conditions)) < self.caption_dropout).tolist()  # guidance needs the uncaptioned case
        if self.model.text_encoder is not None:
            conditions = ["" if drop else caption for caption, drop in zip(conditions, dropped, strict=True)]
        prediction = self.model.predict(network, noisy, timesteps, self.model.conditioning(conditions, noisy.device))
        return {"loss": mse_loss(prediction.float(), target)}

    def is_guided(self, prompts: list[str]) -> bool:
        return self.model.text_encoder is not None and any(prompts) and self.guidance_scale != 1

    @torch.no_grad()
    def sample(
        self,
        network: nn.Module,
        prompts: list[str],
        noise: Tensor | None = None,
        after_step: Callable[[], Any] = lambda: None,
    ) -> Tensor:
        """One sample for each prompt. Images have values from -1 to 1."""
        guided = self.is_guided(prompts)
        conditioning = self.model.conditioning(prompts + [""] * len(prompts) * guided, self.device)
        sampler = self.target.sampler()
        sampler.set_timesteps(self.sampling_steps)
        samples = torch.randn(len(prompts), *self.model.sample_shape, device=self.device) if noise is None else noise
        for timestep in sampler.timesteps:
            noisy = torch.cat([samples, samples]) if guided else samples
            timesteps = timestep.to(self.device).expand(len(noisy))
            prediction = self.model.predict(network, noisy, timesteps, conditioning).float()
            if guided:
                captioned, plain = prediction.chunk(2)
                prediction = plain.lerp(captioned, self.guidance_scale)
            samples = sampler.step(prediction, timestep, samples).prev_sample
            after_step()
        samples = self.model.decode(samples).float()
        return samples.clamp(-1, 1) if self.data.are_images else samples

    def preview(self, network: nn.Module, batch_size: int) -> Image.Image | None:
        prompts = self.prompts * self.sample_rows
        if not prompts or not self.data.are_images:
            return None
        parts = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
        return draw_grid(torch.cat([self.sample(network, part).cpu() for part in parts]), self.prompts)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        if isinstance(self.model, OwnModel) or not issubclass(self.network_class, ModelMixin):
            self.target.scheduler.save_pretrained(folder / "scheduler")
            torch.save(weights, folder / WEIGHTS)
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
