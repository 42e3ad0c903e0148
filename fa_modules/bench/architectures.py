"""The whole models that are timed, with random weights, and a batch for each.

A builder runs with the device as PyTorch's default. `size` is "full", or "shallow" for the same attention calls in
the fewest layers, or "tiny".
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fa_modules.bench import unet

Size = Literal["full", "shallow", "tiny"]
Built = tuple[nn.Module, dict[str, Any]]  # a model, and the arguments of its forward
TINY_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
TINY_ENCODER = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}


def _layers(size: Size, full: int) -> int:
    return full if size == "full" else 1


def _padding_mask(batch: int, length: int, min_valid: float) -> torch.Tensor:
    lengths = (torch.linspace(min_valid, 1, batch) * length).round()
    return (torch.arange(length) < lengths[:, None]).long()


def wan(size: Size) -> Built:
    from diffusers import WanTransformer3DModel

    config: dict[str, Any] = {"num_attention_heads": 12, "ffn_dim": 8960}
    video, text = (9, 60, 104), 512  # 14,040 tokens
    if size == "tiny":
        config, video, text = TINY_HEADS | {"ffn_dim": 32}, (1, 4, 4), 4
    return WanTransformer3DModel(num_layers=_layers(size, 3), **config), {
        "hidden_states": torch.randn(1, 16, *video),
        "timestep": torch.randint(1000, (1,)),
        "encoder_hidden_states": torch.randn(1, text, 4096),
    }


def pixart(size: Size) -> Built:
    from diffusers import PixArtTransformer2DModel

    config: dict[str, Any] = {"caption_channels": 4096, "use_additional_conditions": False}
    batch, side, text = 4, 128, 300
    if size == "tiny":
        config, batch, side, text = config | TINY_HEADS | {"cross_attention_dim": 32}, 2, 4, 8
    return PixArtTransformer2DModel(num_layers=_layers(size, 4), **config), {
        "hidden_states": torch.randn(batch, 4, side, side),
        "timestep": torch.randint(1000, (batch,)),
        "encoder_hidden_states": torch.randn(batch, text, 4096),
        "encoder_attention_mask": _padding_mask(batch, text, 0.1),
    }


def flux(size: Size) -> Built:
    from diffusers import FluxTransformer2DModel

    config: dict[str, Any] = {}
    image, text = 4096, 512
    if size == "tiny":
        config, image, text = TINY_HEADS | {"axes_dims_rope": (4, 6, 6)}, 4, 4
    return FluxTransformer2DModel(num_layers=1, num_single_layers=_layers(size, 2), **config), {
        "hidden_states": torch.randn(1, image, 64),
        "timestep": torch.rand(1),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "img_ids": torch.randint(64, (image, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }


def ddpm_unet(size: Size) -> Built:
    from diffusers import UNet2DModel

    config: dict[str, Any] = {}
    batch, side = 16, 64
    if size == "tiny":
        config = {key: unet.TINY[key] for key in ("block_out_channels", "down_block_types", "up_block_types")}
        batch, side = 1, 4
    model = UNet2DModel(layers_per_block=_layers(size, 2), **config)
    return model, {"sample": torch.randn(batch, 3, side, side), "timestep": torch.randint(1000, (batch,))}


def bert(size: Size) -> Built:
    from transformers import BertConfig, BertModel

    config, batch, length = (TINY_ENCODER, 2, 8) if size == "tiny" else ({}, 32, 512)
    model = BertModel(BertConfig(num_hidden_layers=_layers(size, 12), **config), add_pooling_layer=False)
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return model, {"input_ids": tokens, "attention_mask": _padding_mask(batch, length, 0.2)}


def vit(size: Size) -> Built:
    from transformers import ViTConfig, ViTModel

    config, batch, side = (TINY_ENCODER, 1, 32) if size == "tiny" else ({}, 64, 224)
    model = ViTModel(ViTConfig(num_hidden_layers=_layers(size, 12), image_size=side, **config), add_pooling_layer=False)
    return model, {"pixel_values": torch.randn(batch, 3, side, side)}


def dit(size: Size) -> Built:
    from diffusers import DiTTransformer2DModel

    config, batch, side = (TINY_HEADS, 1, 4) if size == "tiny" else ({}, 32, 32)
    return DiTTransformer2DModel(num_layers=_layers(size, 8), sample_size=side, **config), {
        "hidden_states": torch.randn(batch, 4, side, side),
        "timestep": torch.randint(1000, (batch,)),
        "class_labels": torch.randint(1000, (batch,)),
    }


def stable_diffusion(size: Size) -> Built:
    from diffusers import UNet2DConditionModel

    config: dict[str, Any] = unet.TINY if size == "tiny" else unet.SD15
    side, batch = config["sample_size"], 2
    return UNet2DConditionModel(**config | {"layers_per_block": _layers(size, 2)}), {
        "sample": torch.randn(batch, 4, side, side),
        "timestep": torch.randint(1000, (batch,)),
        "encoder_hidden_states": torch.randn(batch, unet.TEXT_LENGTH, config["cross_attention_dim"]),
    }


class Architecture(NamedTuple):
    build: Callable[[Size], Built]
    library: str
    shallow_gib: float  # roughly what a step of the shallow model needs on the GPU
    compile_s: float = 30


ARCHITECTURES = {
    "wan-1.3b": Architecture(wan, "diffusers", 5),
    "pixart": Architecture(pixart, "diffusers", 3),
    "flux": Architecture(flux, "diffusers", 8),
    "ddpm-unet": Architecture(ddpm_unet, "diffusers", 7),
    "bert-base": Architecture(bert, "transformers", 2),
    "vit-base": Architecture(vit, "transformers", 1),
    "dit-xl-8": Architecture(dit, "diffusers", 1),
    "sd15-unet": Architecture(stable_diffusion, "diffusers", 9, compile_s=100),
}
