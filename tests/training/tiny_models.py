"""Stock models with random weights, to stand for pretrained ones."""

import string

import diffusers
import transformers

TINY_ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tiny_tokenizer():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, model_max_length=12)


def tiny_stable_diffusion():
    tokenizer = tiny_tokenizer()
    small = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    levels = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    vae_levels = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**small, **vae_levels),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=len(tokenizer), **TINY_ENCODER)),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(**small, **levels, cross_attention_dim=8, attention_head_dim=2),
        scheduler=diffusers.PNDMScheduler(beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def save_ddpm(folder, scheduler, **settings):
    levels = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(8, in_channels=1, out_channels=1, norm_num_groups=4, **levels, **settings)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return f"model.pretrained={folder}"
