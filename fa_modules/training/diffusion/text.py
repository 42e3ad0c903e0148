"""Captions as tokens for cross-attention. No encoder here is trained."""

import unicodedata
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from fa_modules.training.errors import InputError


class TextEncoder(Protocol):
    width: int
    max_length: int

    def __call__(self, captions: list[str], device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Tokens `[batch, length, width]`, and the mask `[batch, length]` that is false at their padding."""


class Letters:
    """A token for each UTF-8 byte: its value and its position, both one-hot. The network learns what they mean."""

    POSITIONS = 64
    width, max_length = 256 + POSITIONS, POSITIONS

    def __call__(self, captions: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        # The leading zero byte gives an empty caption something to attend to.
        rows = [[0, *unicodedata.normalize("NFC", caption).encode()][: self.POSITIONS] for caption in captions]
        codes = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
        codes = codes.to(device, non_blocking=True)
        positions = torch.arange(codes.shape[1], device=device).expand_as(codes)
        tokens = torch.cat([one_hot(codes.clamp(min=0), 256), one_hot(positions, self.POSITIONS)], dim=-1)
        return tokens * 16.0, codes >= 0  # scaled to about unit variance


class PretrainedText:
    """A transformers encoder. `masked=False` is for Stable Diffusion, whose UNet has learnt to read the padding."""

    MAX_TOKENS = 256

    def __init__(self, tokenizer: Any, encoder: Any, *, masked: bool = True) -> None:
        self.tokenizer, self.encoder, self.masked = tokenizer, encoder.eval().requires_grad_(False), masked
        self.width: int = encoder.config.hidden_size
        positions = getattr(encoder.config, "max_position_embeddings", self.MAX_TOKENS)
        self.max_length = min(tokenizer.model_max_length, positions, self.MAX_TOKENS)

    @torch.no_grad()
    def __call__(self, captions: list[str], device: torch.device) -> tuple[Tensor, Tensor | None]:
        padding = "longest" if self.masked else "max_length"
        text = self.tokenizer(
            captions, padding=padding, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        mask = text.attention_mask.to(device).bool() if self.masked else None
        if self.encoder.device != device:
            self.encoder.to(device)
        with torch.autocast(device.type, enabled=False):  # T5 overflows in fp16
            return self.encoder(input_ids=text.input_ids.to(device), attention_mask=mask).last_hidden_state, mask


def load_text_encoder(name: str | None) -> TextEncoder | None:
    if name is None:
        return None
    if name == "letters":
        return Letters()
    from transformers import AutoConfig, AutoModelForTextEncoding, AutoTokenizer, CLIPTextModel

    try:
        is_clip = AutoConfig.from_pretrained(name).model_type in ("clip", "clip_text_model")
        loader: Any = CLIPTextModel if is_clip else AutoModelForTextEncoding
        return PretrainedText(AutoTokenizer.from_pretrained(name), loader.from_pretrained(name, dtype=torch.float32))
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.text_encoder: expected null, letters, or a text encoder's hub name or folder, got {name!r}: {error}"
        ) from error
