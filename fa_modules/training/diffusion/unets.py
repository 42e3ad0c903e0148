"""diffusers' UNets, built for the data at hand."""

from typing import Any

from diffusers import UNet2DConditionModel, UNet2DModel

from fa_modules.training.attention import Attention
from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.model import LR_TIMES_WIDTH, DiffusionModel
from fa_modules.training.diffusion.pretrained import load_pretrained
from fa_modules.training.diffusion.text import load_text_encoder
from fa_modules.training.errors import require, require_int, require_number

NORM_GROUPS = 8


def unet(
    data: Samples,
    attention: Attention,
    *,
    pretrained: str | None,
    text_encoder: str | None,
    widths: list[int],
    attention_levels: list[bool],
    layers_per_level: int,
    head_dim: int,
    dropout: float,
) -> DiffusionModel:
    if pretrained is not None:
        model = load_pretrained(str(pretrained), data)
        attention.swap(model.network)
        return model

    _check_levels(widths, attention_levels, head_dim, data.image_size)
    require_int("model.layers_per_level", layers_per_level)
    require_number("model.dropout", dropout, below=1)
    encoder = load_text_encoder(text_encoder)
    prefixes = [("Attn" if encoder is None else "CrossAttn") if attends else "" for attends in attention_levels]
    settings: dict[str, Any] = {
        "sample_size": data.image_size,
        "in_channels": data.channels,
        "out_channels": data.channels,
        "block_out_channels": widths,
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        "layers_per_block": layers_per_level,
        "norm_num_groups": NORM_GROUPS,
        "dropout": dropout,
    }
    network: Any
    if encoder is None:
        network = UNet2DModel(**settings, attention_head_dim=head_dim)
    else:
        network = UNet2DConditionModel(
            **settings,
            attention_head_dim=[max(1, width // head_dim) for width in widths],  # here it means the number of heads
            encoder_hid_dim=encoder.width,
            encoder_hid_dim_type="text_proj",
            cross_attention_dim=widths[-1],
            use_linear_projection=True,
        )
    attention.swap(network)
    return DiffusionModel(
        network, (data.channels, data.image_size, data.image_size), LR_TIMES_WIDTH / max(widths), encoder
    )


def _check_levels(widths: list[int], attention_levels: list[bool], head_dim: int, image_size: int) -> None:
    require(isinstance(widths, list) and bool(widths), "model.widths", "a list, such as [64,128]", widths)
    one_each = isinstance(attention_levels, list) and len(attention_levels) == len(widths)
    one_each = one_each and all(attends in (True, False) for attends in attention_levels)
    require(one_each, "model.attention_levels", f"true or false for each of {len(widths)} widths", attention_levels)
    require_int("model.head_dim", head_dim)
    for width, attends in zip(widths, [*attention_levels[:-1], True], strict=True):  # the middle block always attends
        require_int("model.widths", width)
        require(width % NORM_GROUPS == 0, "model.widths", f"multiples of {NORM_GROUPS}", widths)
        require(not attends or width % head_dim == 0, "model.head_dim", f"a divisor of the width {width}", head_dim)
    factor = 2 ** (len(widths) - 1)
    require(image_size % factor == 0, "data.image_size", f"a multiple of {factor} for {len(widths)} levels", image_size)
