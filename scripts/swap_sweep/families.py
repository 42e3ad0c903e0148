"""Guesses at a small model of each family, and at inputs that it takes. The sweep keeps the first that runs."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import timm
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Attempt = tuple[nn.Module, Callable[[], Any]]
MOST_PARAMETERS = 40e6
LARGEST_IMAGE = 518
TOKENS = 16
ATTENTION_NAMES = "Att|GPSA|SHSA|MHSA|MLA"

# Each maps a pattern for the name of a setting to its small value.
SHALLOW = {
    r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth|layers_per_block": 2,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|d_inner|n_inner": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group": 1,
}
NARROW = {
    **SHALLOW,
    r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim|embedding_size": 64,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|(num|n)_heads?": 2,
    r"rotary_dim": 16,
}
SMALL_HEADS = {**NARROW, r"head_dim|d_kv|d_head|kv_channels": 32}


def family_names() -> list[str]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    models = [name for name in dir(diffusers.models) if re.search("Transformer|UNet|Autoencoder|ControlNet|VQ", name)]
    return [
        *(f"timm/{name}" for name in timm.list_modules()),
        *(f"diffusers/{name}" for name in models),
        *(f"transformers/{name}" for name in MODEL_MAPPING_NAMES),
    ]


def attempts(family: str) -> Iterator[Attempt]:
    library, name = family.split("/")
    return {"diffusers": _diffusers, "timm": _timm, "transformers": _transformers}[library](name)


def _small(settings: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    changes = {}
    for (name, value), (pattern, small) in itertools.product(settings.items(), sizes.items()):
        if type(value) is int and value > 0 and re.fullmatch(pattern, name):
            changes[name] = min(value, small)
    return changes


def _built(make: Callable[[], nn.Module], needs_attention: bool = False) -> nn.Module | None:
    """The model with no weight left at zero, which would hide its attention. None if it is large or can't be made."""
    try:
        with torch.device("meta"):
            outline = make()
        if sum(parameter.numel() for parameter in outline.parameters()) > MOST_PARAMETERS:
            return None
        if needs_attention and not any(re.search(ATTENTION_NAMES, type(x).__name__) for x in outline.modules()):
            return None
        torch.manual_seed(0)
        model = make().to(torch.get_default_dtype()).eval()
    except TimeoutError:
        raise
    except Exception:
        return None
    for parameter in model.parameters():
        if parameter.is_floating_point() and not (parameter.any() and parameter.isfinite().all()):
            nn.init.normal_(parameter, std=0.05)
    return model


def _timm(name: str) -> Iterator[Attempt]:
    sizes = ("atto", "pico", "nano", "xx", "tiny", "_ti", "_t", "xs", "b0", "m0", "s0", "small", "_s", "")
    names = sorted(timm.list_models(module=name), key=lambda x: next(i for i, size in enumerate(sizes) if size in x))
    spread = names[3 :: len(names) // 4 + 1]  # some families have attention only in their larger members
    for variant, changes in itertools.product(names[:3] + spread, ({}, {"depth": 2})):
        model = _built(functools.partial(timm.create_model, variant, **changes), needs_attention=True)
        if model is not None:
            yield model, functools.partial(model, torch.randn(1, *model.default_cfg["input_size"]))
            return


def _shrink(config: Any, sizes: dict[str, int]) -> None:
    settings = dict(vars(config))
    changes = _small(settings, sizes)
    depth = next((name for name in changes if name in ("num_hidden_layers", "num_layers", "n_layer")), None)
    for name, value in settings.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, sizes)
        elif depth and type(value) is list and len(value) == settings[depth] and re.search("layer|block", name):
            changes[name] = [value[0], value[-1]][: changes[depth]]
        elif name.endswith("vocab_size") and type(value) is int and value > 512:
            changes[name] = 512
        elif name.endswith(("pad_token_id", "pad_index")) and type(value) is int and value >= 512:
            changes[name] = 0
    for name, value in changes.items():
        with contextlib.suppress(AttributeError, NotImplementedError):
            setattr(config, name, value)


def _transformers(name: str) -> Iterator[Attempt]:
    def make(sizes: dict[str, int]) -> nn.Module:
        config = transformers.AutoConfig.for_model(name)
        _shrink(config, sizes)
        return transformers.AutoModel.from_config(config)

    for sizes in (SMALL_HEADS, NARROW, SHALLOW):
        model: Any = _built(functools.partial(make, sizes))
        if model is not None:
            for inputs in _transformers_inputs(model):
                yield model, functools.partial(model, **inputs)


def _transformers_inputs(model: Any) -> Iterator[dict[str, Any]]:
    accepted = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", None) or model.config
    side = getattr(vision, "image_size", None) or 64
    size = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    mel = next(
        (getattr(model.config, key) for key in ("num_mel_bins", "feature_size") if hasattr(model.config, key)), 80
    )
    tokens = torch.randint(5, 25, (2, TOKENS))
    text = {"input_ids": tokens, "attention_mask": (torch.arange(TOKENS) < torch.tensor([[TOKENS], [11]])).long()}
    others = [
        {"pixel_values": torch.randn(2, channels, *size)},
        {"pixel_values": torch.randn(1, frames, channels, *size)},
        {"input_values": torch.randn(2, 4000)},
        {"input_values": torch.randn(2, 1, 4000)},
        {"input_features": torch.randn(2, mel, 2 * getattr(model.config, "max_source_positions", 32))},
        {"input_features": torch.randn(2, 64, getattr(model.config, "feature_projection_input_dim", mel))},
    ]
    others = [other for other in others if other.keys() <= accepted.keys() and max(size) <= LARGEST_IMAGE]
    guesses = [*({**text, **other} for other in others[:1]), text] if "input_ids" in accepted else []
    for guess in guesses + others:
        yield {
            name: x
            for name, x in {**guess, "decoder_input_ids": tokens, "use_cache": False}.items()
            if name in accepted
        }


def _diffusers(name: str) -> Iterator[Attempt]:
    kind = getattr(diffusers.models, name)
    defaults = {key: value.default for key, value in inspect.signature(kind.__init__).parameters.items()}
    sizes = {**SHALLOW, r"(\w+_)?(attention_heads|kv_heads)|(num|n)_heads": 2, r"sample_(size|height|width)": 8}
    settings = _small(defaults, sizes)
    if isinstance(widths := defaults.get("block_out_channels"), tuple | list):
        settings["block_out_channels"] = (32,) * len(widths)
    head = defaults.get("attention_head_dim")
    width = 2 * head if type(head) is int else 128
    fitted = r"(\w+_)?(cross_attention_dim|hidden_size|hidden_dim|model_dim)|dim"
    fitted += r"|(caption_projection|joint_attention|text_embed|cap_feat)_dim"
    tiny = {r"base_dim|(en|de)coder_\w*(dim|channels)|time_embed_dim|\w+_(embed_dim|channels)": 32}
    for extra in ({fitted: width}, {}, {fitted: width, **tiny}):
        model = _built(functools.partial(kind, **settings | _small(defaults, extra)))
        if model is not None:
            for layer in model.modules():
                if isinstance(layer, nn.Linear):
                    layer.register_forward_pre_hook(_fit_width)
            for inputs in _diffusers_inputs(model, width):
                yield model, functools.partial(model, **inputs)


def _fit_width(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """Repeat or cut an input's features, so that the width of each condition needn't be guessed."""
    if not args or args[0].shape[-1] == layer.in_features:
        return None
    return (args[0][..., torch.arange(layer.in_features) % args[0].shape[-1]],)


def _diffusers_inputs(model: Any, width: int) -> Iterator[dict[str, Any]]:
    parameters = inspect.signature(model.forward).parameters
    channels = model.config.get("in_channels") or model.config.get("input_channels") or 3
    side = 32 if re.search("Autoencoder|VQ", type(model).__name__) else 16 if "Net" in type(model).__name__ else 8
    shapes = [(channels, side, side), (TOKENS, channels), (channels, 1, side, side), (channels, 5, side, side)]
    shapes += [(1, channels, side, side), (channels, 64)]
    axes = len(model.config.get("axes_dims_rope") or (0, 0, 0))
    for shape, has_options in itertools.product(shapes, (True, False)):
        sample, pair = torch.randn(1, *shape), torch.tensor([[8.0, 8.0]])
        common = {
            r"timesteps?(_r)?|t|sigma": torch.tensor([3] if has_options else [3.0]),
            r"encoder_hidden_states|context": torch.randn(1, 6, width),
            r"pooled_projections?|class_labels": torch.tensor([1])
            if "class_labels" in parameters
            else torch.randn(1, width),
            r"img_ids": torch.rand(TOKENS, axes),
            r"txt_ids": torch.rand(6, axes),
            r"img_shapes": [[(1, 4, 4)]],
        }
        optional = {
            r"encoder_(attention|hidden_states)_mask": torch.ones(1, 6, dtype=torch.long),
            r"guidance": torch.tensor([2.0]),
            r"added_cond_kwargs": {"resolution": pair, "aspect_ratio": pair[:, :1]},
            r"num_frames": 1,
            r"height|width": 4,
        }
        required = {
            r"\w*mask\w*": torch.ones(1, 6, dtype=torch.bool),
            r"\w*(encoder_hidden_states|embeds)\w*": torch.randn(1, 6, width),
            r"\w*(size|crop_coords)": pair,
            r"controlnet_cond": sample if sample.ndim == 3 else torch.randn(1, 3, 8 * side, 8 * side),
            r".*": torch.randn(1, width),
        }
        first, *names = (name for name, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD)
        inputs: dict[str, Any] = {first: sample}
        for name in names:
            is_required = parameters[name].default is inspect.Parameter.empty
            table = common | (optional if has_options or is_required else {}) | (required if is_required else {})
            pattern = next((pattern for pattern in table if re.fullmatch(pattern, name)), None)
            if pattern is not None and (name != "class_labels" or has_options):
                inputs[name] = table[pattern]
        yield inputs
