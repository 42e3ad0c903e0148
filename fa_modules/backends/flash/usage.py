"""Counts what `precision="auto"` chose."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor


class PrecisionUsage:
    """Counts over every sample and head that ran under `precision="auto"`. Reading one waits for the GPU."""

    def __init__(self) -> None:
        self._heads = 0
        self._splits: dict[torch.device, Tensor] = {}

    @property
    def heads(self) -> int:
        return self._heads

    @property
    def split_heads(self) -> int:
        """How many rose to `"fp32"`."""
        return sum(int(count) for count in self._splits.values())

    @property
    def fp16_share(self) -> float | None:
        """The share that stayed on `"fp16"`, or None if no call had the choice."""
        return 1 - self.split_heads / self._heads if self._heads else None

    def _add(self, split: Tensor) -> None:
        self._heads += split.numel()
        self._splits[split.device] = split.sum() + self._splits.get(split.device, 0)

    def __repr__(self) -> str:
        return f"PrecisionUsage(heads={self.heads}, split_heads={self.split_heads}, fp16_share={self.fp16_share})"


trackers: list[PrecisionUsage] = []
_lock = threading.Lock()


@contextlib.contextmanager
def track_precision() -> Iterator[PrecisionUsage]:
    """Count the choices that `precision="auto"` makes in our kernels, on any thread, while the block runs.

    Calls on half inputs, under autocast, on the fallback or in a CUDA graph are not counted.
    """
    tracker = PrecisionUsage()
    trackers.append(tracker)
    try:
        yield tracker
    finally:
        trackers.remove(tracker)


def record(split: Tensor) -> None:
    if split.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    with _lock:
        for tracker in trackers:
            tracker._add(split)
