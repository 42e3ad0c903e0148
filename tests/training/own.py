"""Networks and data sets as users write them, good and bad."""

import random

import numpy
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class Plain(nn.Module):
    """For samples of any shape whose last size is 4."""

    def __init__(self, activation=None):
        super().__init__()
        self.norm, self.activation = nn.BatchNorm1d(4), activation or nn.Identity()
        self.mix = nn.Linear(4, 4)

    def forward(self, x, t):
        return self.mix(self.activation(self.norm(x.reshape(-1, 4)))).view_as(x)


class Conditioned(Plain):
    def forward(self, x, t, y):
        return super().forward(x, t) + y.reshape(len(x), -1).float().mean(1).view(-1, *[1] * (x.ndim - 1))


class MaybeLabelled(Conditioned):
    def forward(self, x, t, self_condition=None, y=None):
        assert self_condition is None
        return {"sample": super().forward(x, t, torch.zeros(len(x)) if y is None else y)}


class Masked(Conditioned):
    def forward(self, x, t, context, context_mask):
        return (super().forward(x, t, (context * context_mask[..., None]).sum(1)),)


class TooFewClasses(Conditioned):
    def forward(self, x, t, y):
        return super().forward(x, t, torch.zeros(2)[y])


class NoTime(Plain):
    def forward(self, x):
        return x


class TwoConditions(Plain):
    def forward(self, x, t, y, z):
        return x


class OneChannel(Plain):
    def forward(self, x, t):
        return super().forward(x, t)[:, :1]


def plain():
    return Plain()


def pixels(index):
    return torch.randint(256, (3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(index))


FORMS = {
    "alone": lambda index: pixels(index) / 127.5 - 1,
    "uint8": lambda index: (pixels(index),),
    "numpy": lambda index: (pixels(index) / 127.5 - 1).double().numpy(),
    "pil": lambda index: {"image": Image.fromarray(pixels(index).permute(1, 2, 0).numpy()), "id": index},
    "labels": lambda index: (pixels(index), torch.tensor(index % 3)),
    "captions": lambda index: {"pixel_values": pixels(index), "text": "ab" * (1 + index % 3)},
    "tensors": lambda index: (pixels(index), torch.full((2, 5), index / 10)),
    "augmented": lambda index: torch.tensor(numpy.random.uniform(-1, 1, (3, 4, 4))) * random.random(),
    "series": lambda index: 5 * torch.randn(6, 4),
    "zero_to_one": lambda index: pixels(index) / 255,
    "ragged": lambda index: pixels(index)[:, : 2 + index % 2],
    "channels_last": lambda index: torch.zeros(8, 8, 3),
    "triple": lambda index: (pixels(index), 0, 0),
    "broken": lambda index: 1 / 0,
}


class Examples(Dataset):
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return FORMS[self.form](index)


class Stream(Examples, IterableDataset):
    def __iter__(self):
        return map(FORMS[self.form], range(20))
