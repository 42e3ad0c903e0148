"""The form that all image data takes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fa_modules.training.data.samples import Samples
from fa_modules.training.errors import require, require_int

MAX_IMAGE_SIZE = 8192
DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class CaptionedImages(Samples):
    """`read(index)` gives a square uint8 image, channels first. A batch has values from -1 to 1, and captions."""

    def __init__(
        self,
        read: Callable[[int], Tensor],
        captions: Sequence[str],
        image_size: int,
        channels: int,
        *,
        names: Sequence[str] | None = None,
        flip: bool = False,
    ) -> None:
        check_shape(image_size, channels)
        distinct = [caption for caption in dict.fromkeys(names or captions) if caption]
        super().__init__((channels, image_size, image_size), "captions" if distinct else None, distinct)
        self.read, self.captions, self.flip = read, captions, flip

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        image = self.read(index)
        return image.flip(-1) if self.flip and torch.rand(()) < 0.5 else image, self.captions[index]

    def collate(self, examples: list[tuple[Tensor, str]]) -> tuple[Tensor, list[str]]:
        pixels = torch.stack([image for image, _ in examples]) / 127.5 - 1
        if pixels.shape[-2:] != (self.image_size, self.image_size):
            pixels = interpolate(pixels, self.image_size, mode="bilinear", antialias=True)
        return pixels.expand(-1, self.channels, -1, -1).contiguous(), [caption for _, caption in examples]


def check_shape(image_size: int, channels: int) -> None:
    require_int("data.image_size", image_size)
    require(image_size <= MAX_IMAGE_SIZE, "data.image_size", f"at most {MAX_IMAGE_SIZE} pixels a side", image_size)
    require(type(channels) is int and channels in (1, 3), "data.channels", "1 or 3", channels)


def labelled(
    images: Tensor, labels: list[int], names: Sequence[str], image_size: int, channels: int
) -> CaptionedImages:
    """Grey `[n, height, width]` images, each captioned with the name of its class."""
    captions = [names[label] for label in labels]
    return CaptionedImages(images.unsqueeze(1).__getitem__, captions, image_size, channels, names=names)


def digits(*, image_size: int, channels: int) -> CaptionedImages:
    from sklearn.datasets import load_digits

    source = load_digits()
    images = (torch.from_numpy(source.images) * (255 / 16)).round().to(torch.uint8)
    return labelled(images, source.target.tolist(), DIGIT_NAMES, image_size, channels)
