"""Measures which share of the heads of pretrained models `precision="auto"` keeps on fp16.

    python -m scripts.auto_share [--audit] [MODEL ...]

It downloads the models from the Hugging Face hub, and without a GPU takes some minutes for each. The pictures are the
two photographs that ship with scikit-learn (CC BY 2.0, credited there to danielbuechele), and the text is this
repository's licence.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import fa_modules
from scripts.device import DEVICE

TOKENS = 128
Task = tuple[nn.Module, Callable[[], Tensor]]  # a model and its training loss


def photographs(size: int) -> Tensor:
    pixels = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    return F.interpolate(pixels[..., 100:527], size, mode="area").to(DEVICE)


def licence_tokens(name: str) -> tuple[Tensor, int | None]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()[300:])
    tokens = tokenizer(text, max_length=TOKENS, truncation=True, return_tensors="pt").input_ids
    return tokens.to(DEVICE), tokenizer.mask_token_id


def diffusion(name: str) -> Task:
    from diffusers import DDPMScheduler, UNet2DModel

    model = UNet2DModel.from_pretrained(name)
    clean, timesteps = photographs(32).repeat(4, 1, 1, 1), torch.linspace(10, 990, 8, device=DEVICE).long()
    noise = torch.randn_like(clean)
    noisy = DDPMScheduler.from_pretrained(name).add_noise(clean, noise, timesteps)
    return model, lambda: F.mse_loss(model(noisy, timesteps).sample, noise)


def masked_language(name: str) -> Task:
    from transformers import AutoModelForMaskedLM

    model, (tokens, mask_token) = AutoModelForMaskedLM.from_pretrained(name), licence_tokens(name)
    hidden = torch.arange(TOKENS, device=DEVICE) % 7 == 3
    return model, lambda: model(tokens.masked_fill(hidden, mask_token), labels=tokens.masked_fill(~hidden, -100)).loss


def causal_language(name: str) -> Task:
    from transformers import AutoModelForCausalLM

    model, (tokens, _) = AutoModelForCausalLM.from_pretrained(name), licence_tokens(name)
    return model, lambda: model(tokens, labels=tokens).loss


def classification(name: str) -> Task:
    from transformers import AutoModelForImageClassification

    model, picture = AutoModelForImageClassification.from_pretrained(name), photographs(224)[:1]
    palace = torch.tensor([model.config.label2id["palace"]], device=DEVICE)
    return model, lambda: model(picture, labels=palace).loss


TASKS = {
    "google/ddpm-cifar10-32": diffusion,
    "google-bert/bert-base-uncased": masked_language,
    "FacebookAI/roberta-base": masked_language,
    "google/vit-base-patch16-224": classification,
    "openai-community/gpt2": causal_language,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(TASKS)}")
    parser.add_argument("--audit", action="store_true", help="also check every layer against float64")
    args = parser.parse_args()
    if unknown := set(args.models) - set(TASKS):
        parser.error(f"MODEL: expected one of {', '.join(TASKS)}, got {', '.join(unknown)}")
    for name in args.models or TASKS:
        torch.manual_seed(0)
        model, loss = TASKS[name](name)
        fa_modules.swap_attention(model.to(DEVICE).eval(), backend="flash")
        with fa_modules.track_precision() as usage:
            loss().backward()
        kept = f"{usage.heads - usage.split_heads} of {usage.heads} heads on fp16 ({usage.fp16_share:.0%})"
        print(f"{name}: {kept}; {usage.late_heads} rose in the backward alone", flush=True)
        if args.audit:
            print(fa_modules.audit(model, loss).verdict, flush=True)


if __name__ == "__main__":
    main()
