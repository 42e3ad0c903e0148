"""An ordinary `Dataset` of (image, label) pairs: discs, squares and crosses in random colours."""

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Shapes(Dataset):
    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator, label = torch.Generator().manual_seed(index), index % 3
        centre, colour = torch.rand(2, 1, generator=generator) * 0.6 - 0.3, torch.rand(3, 1, 1, generator=generator)
        rows, columns = (torch.linspace(-1, 1, self.size) - centre).abs()
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        square = torch.maximum(x, y) < 0.6
        inside = [torch.hypot(x, y) < 0.6, square, square & (torch.minimum(x, y) < 0.2)][label]
        return torch.where(inside, 1.5 * colour - 0.5, -1.0), label  # from -1 (black) to 1 (white)
