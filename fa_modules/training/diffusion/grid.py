"""Samples as pictures."""

import math
import textwrap

import torch
from PIL import Image, ImageDraw
from torch import Tensor

SMALLEST_CELL, GAP, LINE_HEIGHT, LETTER_WIDTH = 56, 4, 12, 5


def as_image(sample: Tensor) -> Image.Image:
    """From `[1 or 3, height, width]`, with values from -1 to 1."""
    pixels = ((sample.nan_to_num() + 1) * 127.5).round().to(torch.uint8).permute(1, 2, 0).squeeze(-1)
    return Image.fromarray(pixels.contiguous().numpy())


def draw_grid(samples: Tensor, captions: list[str]) -> Image.Image:
    """Lay the samples out in rows, with one column for each caption."""
    zoom = math.ceil(SMALLEST_CELL / samples.shape[-1])
    height, width = (zoom * size for size in samples.shape[-2:])
    headings = [textwrap.wrap(caption, width // LETTER_WIDTH, max_lines=3, placeholder="...") for caption in captions]
    top, rows = GAP + LINE_HEIGHT * max(map(len, headings)), math.ceil(len(samples) / len(captions))
    grid = Image.new("RGB", (GAP + (width + GAP) * len(captions), top + (height + GAP) * rows), "white")
    for column, lines in enumerate(headings):
        ImageDraw.Draw(grid).multiline_text((GAP + (width + GAP) * column, 1), "\n".join(lines), "black", spacing=2)
    for index, sample in enumerate(samples):
        row, column = divmod(index, len(captions))
        enlarged = as_image(sample).resize((width, height), Image.Resampling.NEAREST)
        grid.paste(enlarged, (GAP + (width + GAP) * column, top + (height + GAP) * row))
    return grid
