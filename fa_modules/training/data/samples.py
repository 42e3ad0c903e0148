"""What a diffusion model knows of its data. A checkpoint keeps that, so sampling needs no data."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import Dataset

from fa_modules.training.errors import require

SHOWN_CONDITIONS = 10

Condition = Literal["captions", "labels", "tensors"]


class Samples(Dataset):
    """A subclass's batch is a float tensor `[batch, *sample_shape]`, and a text or a tensor for each sample.

    Args:
        condition: What comes with a sample. Labels travel as text, such as "7", and no condition as "".
        prompts: Some of the data's conditions, to draw samples for. A tensor's prompt is its place in `tensors`.
    """

    def __init__(
        self,
        sample_shape: Sequence[int],
        condition: Condition | None,
        prompts: Sequence[str],
        tensors: Tensor | None = None,
    ) -> None:
        self.sample_shape, self.condition = tuple(sample_shape), condition
        self.prompts, self.tensors = list(prompts[:SHOWN_CONDITIONS]), tensors

    def record(self) -> dict[str, Any]:
        """The arguments that make this description again."""
        return {name: getattr(self, name) for name in ("sample_shape", "condition", "prompts", "tensors")}

    @property
    def are_images(self) -> bool:
        return len(self.sample_shape) == 3 and self.sample_shape[0] in (1, 3)

    @property
    def channels(self) -> int:
        return self.sample_shape[0]

    @property
    def image_size(self) -> int:
        is_square = len(self.sample_shape) == 3 and self.sample_shape[1] == self.sample_shape[2]
        require(is_square, "data", "samples of [channels, size, size] for this model", list(self.sample_shape))
        return self.sample_shape[-1]
