"""Draws samples in batches, and saves each under a name that is free."""

import io
import logging
import math
import re
import tempfile
import warnings
from pathlib import Path

import numpy
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from tqdm import tqdm

from fa_modules import FallbackWarning
from fa_modules.training.attention import Attention
from fa_modules.training.diffusion import Diffusion
from fa_modules.training.diffusion.grid import as_image, draw_grid
from fa_modules.training.errors import InputError
from fa_modules.training.files import write_new
from fa_modules.training.sampling.loading import load
from fa_modules.training.seeding import derive_seed

MOST_IN_GRID, COLUMNS_WITHOUT_PROMPTS = 256, 8

log = logging.getLogger(__name__)


def draw(
    source: str,
    *,
    prompts: list[str] | None,
    count: int,
    seed: int,
    steps: int | None,
    guidance: float | None,
    output: Path,
    batch_size: int,
    device: str | None,
    backend: str,
    trust_code: bool,
) -> None:
    where, attention = _device(device), Attention(backend)
    described = attention.describe(where)
    given = {"prompts": prompts, "sampling_steps": steps, "guidance_scale": guidance}
    overrides = {key: value for key, value in given.items() if value is not None}
    task = load(source, attention, overrides, trust_code=trust_code).to(where)
    log.info(f"Attention: {described}")
    prompts = list(dict.fromkeys(task.prompts))
    if guidance is not None and not task.is_guided(prompts) and guidance != 1:
        log.warning("--guidance has no effect here: it needs a model that reads captions, and a prompt.")
    output = _writable(output.expanduser())

    jobs = [(prompt, number) for number in range(count) for prompt in prompts]
    shown: list[Tensor] = []
    total = math.ceil(len(jobs) / batch_size) * task.sampling_steps
    with tqdm(total=total, desc=f"Sampling {len(jobs)}", unit="step") as progress, warnings.catch_warnings():
        if where.type != "cuda":  # the log has just said so
            warnings.simplefilter("ignore", FallbackWarning)
        for start in range(0, len(jobs), batch_size):
            batch = jobs[start : start + batch_size]
            noise = torch.stack([_noise(task, seed, number) for _, number in batch]).to(where)
            samples = task.sample(task.network, [prompt for prompt, _ in batch], noise, progress.update).cpu()
            if not samples.isfinite().all():
                raise InputError(f"{source} gives samples that are not finite")
            for (prompt, number), sample in zip(batch, samples, strict=True):
                _save(task, sample, output, prompt, seed, number)
            shown += samples[: MOST_IN_GRID - len(shown)]

    summary = f"Wrote {len(jobs)} to {output}"
    if task.data.are_images and len(shown) > 1:
        columns = prompts if len(prompts) > 1 else prompts * min(count, COLUMNS_WITHOUT_PROMPTS)
        grid = write_new(output / f"grid-seed{seed}.png", _png(draw_grid(torch.stack(shown), columns[: len(shown)])))
        summary += f". See them side by side in {grid}"
    log.info(summary)


def _device(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"--device: cannot use {name}: {str(error).splitlines()[0]}") from None


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--output: cannot write to {folder}: {error.strerror}") from None
    return folder


def _noise(task: Diffusion, seed: int, number: int) -> Tensor:
    """Drawn on the CPU and for each image alone, so that the device, the count and the batch size do not change it."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "sample", number))
    return torch.randn(task.model.sample_shape, generator=generator)


def _save(task: Diffusion, sample: Tensor, folder: Path, prompt: str, seed: int, number: int) -> None:
    words = "-".join(re.findall(r"\w+", prompt))[:48] or "sample"
    name = f"{words}-seed{seed}-{number:03d}"
    if task.data.are_images:
        settings = {"prompt": prompt, "seed": seed, "steps": task.sampling_steps, "guidance": task.guidance_scale}
        write_new(folder / f"{name}.png", _png(as_image(sample), **settings))
    else:
        numpy.save(buffer := io.BytesIO(), sample.numpy())
        write_new(folder / f"{name}.npy", buffer.getvalue())


def _png(image: Image.Image, **notes: object) -> bytes:
    info, buffer = PngInfo(), io.BytesIO()
    for key, value in notes.items():
        info.add_text(key, str(value))
    image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()
