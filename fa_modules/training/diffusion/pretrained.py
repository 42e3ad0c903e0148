"""A diffusers checkpoint to fine-tune: a UNet alone, a DDPM pipeline, or Stable Diffusion 1 or 2."""

import logging
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, DDPMScheduler, DiffusionPipeline, UNet2DConditionModel, UNet2DModel

from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.model import FINE_TUNING_LR, DiffusionModel
from fa_modules.training.diffusion.text import Letters, PretrainedText, TextEncoder
from fa_modules.training.errors import InputError, require

EXPECTED = "a UNet2DModel, a DDPM or Stable Diffusion 1 or 2 pipeline, or an export of this trainer"

log = logging.getLogger(__name__)


def load_pretrained(name: str, data: Samples) -> DiffusionModel:
    try:
        model = _load(_whole_checkpoint(name), data.image_size)
    except OSError as error:
        raise InputError(f"model.pretrained: cannot load {name!r}: {error}") from error
    unet: Any = model.network.train()
    channels = (model.vae or unet).config.in_channels
    require(data.channels == channels, "data.channels", f"{channels} for {name}", data.channels)
    factor = 2 ** (len(unet.config.block_out_channels) - 1) * (model.pipeline.vae_scale_factor if model.vae else 1)
    require(data.image_size % factor == 0, "data.image_size", f"a multiple of {factor} for {name}", data.image_size)
    plain = unet.config.in_channels == unet.config.out_channels and unet.class_embedding is None
    require(plain, "model.pretrained", "a UNet with no class labels and as many channels out as in", name)
    embedding = unet.config.time_embedding_type  # a Fourier one takes the log of a noise level, and so of our step 0
    require(embedding != "fourier", "model.pretrained", "a UNet that takes whole timesteps", f"{embedding} embedding")
    own_size, size = unet.config.sample_size, model.sample_shape[-1]
    if own_size not in (None, size, [size, size]):
        log.warning(f"{name} has a sample_size of {own_size}. data.image_size={data.image_size} changes it to {size}.")
    unet.register_to_config(sample_size=size)
    return model


def native_shape(name: str, keys: list[str]) -> dict[str, int]:
    """The "image_size" and "channels" that a model was trained at, as far as `keys` ask and its configs tell."""
    name = _whole_checkpoint(name)
    unet = _config(UNet2DModel, name, ["unet", None])[0] or {}
    is_latent = "vae" in (_config(DiffusionPipeline, name, [None])[0] or {})
    vae = _config(AutoencoderKL, name, ["vae"])[0] if is_latent else None
    shape = {}
    if "channels" in keys and (channels := (vae or unet).get("in_channels")):
        require(channels in (1, 3), "model.pretrained", "a model of images with 1 or 3 channels", channels)
        shape["channels"] = channels
    if "image_size" in keys and (size := unet.get("sample_size")):
        height, width = (size, size) if isinstance(size, int) else size
        if height != width:
            raise InputError(f"data.image_size: {name} draws {height} × {width}, and training is on squares. Set it")
        shape["image_size"] = height * (2 ** (len(vae["block_out_channels"]) - 1) if vae else 1)
    return shape


def _whole_checkpoint(name: str) -> str:
    """A pipeline's `unet/` stands for the pipeline, where its schedule and text encoder are."""
    folder = Path(name).absolute()
    return str(folder.parent) if folder.name == "unet" and (folder.parent / "scheduler").is_dir() else name


def _load(name: str, image_size: int) -> DiffusionModel:
    index = _config(DiffusionPipeline, name, [None])[0] or {}
    if "vae" in index or "vqvae" in index:
        require(index["_class_name"] == "StableDiffusionPipeline", "model.pretrained", EXPECTED, index["_class_name"])
        return _stable_diffusion(name, image_size)

    config, subfolder = _config(UNet2DModel, name, ["unet", None])
    if config is None:
        raise InputError(
            f"model.pretrained: expected the hub name or folder of {EXPECTED}; "
            f"found no config.json at {name!r} (or the hub can't be reached)"
        )
    kind = config.get("_class_name")
    require(kind in ("UNet2DModel", "UNet2DConditionModel"), "model.pretrained", EXPECTED, kind)
    unet_class = UNet2DModel if kind == "UNet2DModel" else UNet2DConditionModel
    unet = unet_class.from_pretrained(name, subfolder=subfolder)
    return DiffusionModel(
        unet,
        (unet.config.in_channels, image_size, image_size),
        FINE_TUNING_LR,
        None if unet_class is UNet2DModel else _text_encoder(name, unet),
        scheduler_config=_schedule(name),
    )


def _schedule(name: str) -> dict[str, Any]:
    schedule = _config(DDPMScheduler, name, ["scheduler", None])[0]
    if schedule is None:
        log.warning(
            f"{name} has no scheduler. Assuming DDPM's linear one, and noise unless task.target says otherwise."
        )
    return schedule or {"beta_schedule": "linear"}


def _stable_diffusion(name: str, image_size: int) -> DiffusionModel:
    pipeline = DiffusionPipeline.from_pretrained(name)
    size = image_size // pipeline.vae_scale_factor
    return DiffusionModel(
        pipeline.unet,
        (pipeline.unet.config.in_channels, size, size),
        FINE_TUNING_LR,
        PretrainedText(pipeline.tokenizer, pipeline.text_encoder.float(), masked=False),
        vae=pipeline.vae.eval().requires_grad_(False),
        scheduler_config={**pipeline.scheduler.config, "clip_sample": False},  # latents have no fixed range
        pipeline=pipeline,
    )


def _text_encoder(name: str, unet: Any) -> TextEncoder:
    """The encoder that an export was trained with."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, subfolder="text_encoder")
    except (OSError, ValueError):
        require(
            unet.config.encoder_hid_dim == Letters.width, "model.pretrained", "a text_encoder beside the UNet", name
        )
        return Letters()
    encoder = getattr(transformers, config.architectures[0]).from_pretrained(name, subfolder="text_encoder")
    return PretrainedText(transformers.AutoTokenizer.from_pretrained(name, subfolder="tokenizer"), encoder.float())


def _config(reader: Any, name: str, subfolders: list[str | None]) -> tuple[dict[str, Any] | None, str | None]:
    """The first config found, and where. Older checkpoints keep every file at the top."""
    for subfolder in subfolders:
        try:
            return reader.load_config(name, subfolder=subfolder), subfolder
        except OSError:
            continue
    return None, None
