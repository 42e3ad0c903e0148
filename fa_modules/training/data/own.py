"""The user's own `Dataset`, as data for diffusion."""

import logging
from collections.abc import Mapping, Sized
from numbers import Integral
from typing import Any, NamedTuple

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from fa_modules.training.data.samples import SHOWN_CONDITIONS, Condition, Samples
from fa_modules.training.errors import InputError, blaming, require
from fa_modules.training.seeding import CPU, permutation, seeded

SAMPLE_KEYS = ("sample", "pixel_values", "image", "img")
CONDITION_KEYS = ("condition", "text", "caption", "label")
INSPECTED_EXAMPLES = 64

log = logging.getLogger(__name__)


class Example(NamedTuple):
    sample: Tensor
    condition: str | Tensor
    kind: Condition | None

    def describe(self) -> str:
        shape = f" of {list(self.condition.shape)}" if isinstance(self.condition, Tensor) else ""
        return f"a sample of {list(self.sample.shape)} with {self.kind or 'no condition'}{shape}"


class OwnData(Samples):
    """An example is a sample, a pair of a sample and its condition, or a mapping that holds them."""

    def __init__(self, dataset: Any) -> None:
        name = type(dataset).__name__
        if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InputError(f"data: {name} needs __len__ and __getitem__, since a resumed run must find its place")
        require(len(dataset) > 0, "data", f"examples in {name}", 0)
        self.dataset: Any = dataset
        with seeded(CPU, "inspection"):
            self._form = self._read(0).describe()
            examples = [self[index] for index in permutation(len(dataset), "inspection")[:INSPECTED_EXAMPLES].tolist()]
        first, conditions = examples[0], [example.condition for example in examples]
        if first.kind == "tensors":
            tensors = torch.stack(conditions[:SHOWN_CONDITIONS])  # type: ignore[arg-type]
            super().__init__(first.sample.shape, first.kind, [str(place) for place in range(len(tensors))], tensors)
        else:
            texts = {str(condition) for condition in conditions} - {""}
            super().__init__(first.sample.shape, first.kind, sorted(texts, key=int if first.kind == "labels" else str))
        if self.are_images:
            _warn_of_range(name, [example.sample for example in examples])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Example:
        example = self._read(index)
        if example.describe() != self._form:
            raise InputError(f"data: example {index} is {example.describe()}, and example 0 is {self._form}")
        return example

    def collate(self, examples: list[Example]) -> tuple[Tensor, list[str] | Tensor]:
        conditions: list[Any] = [example.condition for example in examples]
        samples = torch.stack([example.sample for example in examples])
        return samples, torch.stack(conditions) if self.condition == "tensors" else conditions

    def _read(self, index: int) -> Example:
        with blaming(f"data: example {index} of {type(self.dataset).__name__}"):
            sample, condition = _split(self.dataset[index])
            return Example(_as_sample(sample), *_as_condition(condition))


def _split(example: Any) -> tuple[Any, Any]:
    if isinstance(example, Mapping):
        samples, conditions = ([key for key in keys if key in example] for keys in (SAMPLE_KEYS, CONDITION_KEYS))
        if not samples:
            raise InputError(f"expected one of the keys {', '.join(SAMPLE_KEYS)}, got {', '.join(map(str, example))}")
        return example[samples[0]], example[conditions[0]] if conditions else None
    parts = example if isinstance(example, tuple | list) else [example]
    if len(parts) not in (1, 2):
        raise InputError(f"expected a sample and at most one condition, got {len(parts)} values")
    return parts[0], parts[1] if len(parts) == 2 else None


def _as_sample(value: Any) -> Tensor:
    """Floats stay as they are, and 8-bit pixels go to the range from -1 to 1."""
    if isinstance(value, Image.Image):
        if value.mode not in ("L", "RGB"):
            raise InputError(
                f"expected an image of the mode L or RGB, got {value.mode}. Convert it, or use data=folder"
            )
        value = numpy.atleast_3d(numpy.array(value)).transpose(2, 0, 1)
    if isinstance(value, numpy.ndarray):
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor):
        raise InputError(f"expected a tensor, an array or a PIL image as the sample, got {type(value).__name__}")
    if value.ndim == 3 and value.shape[-1] in (1, 3) and min(value.shape[:2]) > 4:
        raise InputError(f"expected an image's channels first, got the shape {list(value.shape)}")
    if value.dtype == torch.uint8:
        return value / 127.5 - 1
    if not value.is_floating_point():
        raise InputError(f"expected a sample of floats or uint8, got {value.dtype}")
    return value.detach().float()


def _as_condition(value: Any) -> tuple[str | Tensor, Condition | None]:
    if value is None:
        return "", None
    if isinstance(value, str):
        return value, "captions"
    if not isinstance(value, Integral | float | Tensor | numpy.ndarray | numpy.generic):
        raise InputError(f"expected a caption, a label or a tensor as the condition, got {type(value).__name__}")
    tensor = torch.as_tensor(value).detach()
    if tensor.is_floating_point():
        return tensor.float(), "tensors"
    return (tensor, "tensors") if tensor.ndim else (str(int(tensor)), "labels")


def _warn_of_range(name: str, images: list[Tensor]) -> None:
    lowest, highest = min(image.min().item() for image in images), max(image.max().item() for image in images)
    if lowest >= 0 or lowest < -1.1 or highest > 1.1:
        log.warning(
            f"The images of {name} have values from {lowest:.3g} to {highest:.3g}, and samples are drawn from -1 "
            "(black) to 1 (white). Scale them to that range, or return uint8."
        )
