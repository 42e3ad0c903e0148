"""Counts what `precision="auto"` chose."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class PrecisionUsage:
    """Counts over every sample and head that ran under `precision="auto"`. Reading one waits for the GPU."""

    def __init__(self) -> None:
        self._heads = 0
        self._splits: dict[torch.device, Tensor] = {}  # on the host
        self._arriving: deque[tuple[torch.device, Tensor, torch.Event]] = deque()

    @property
    def heads(self) -> int:
        return self._heads

    @property
    def split_heads(self) -> int:
        """How many rose to `"fp32"`."""
        with _lock:
            self._collect(wait=True)
        return sum(int(count) for count in self._splits.values())

    @property
    def fp16_share(self) -> float | None:
        """The share that stayed on `"fp16"`, or None if no call had the choice."""
        return 1 - self.split_heads / self._heads if self._heads else None

    def _add(self, split: Tensor) -> None:
        self._heads += split.numel()
        if not split.is_cuda:
            self._count(split.device, split.sum())
            return
        # No GPU memory may outlive the call: when torch.compile warms a CUDA graph up, it comes from the graph's pool.
        count = split.sum().to("cpu", non_blocking=True)
        self._arriving.append((split.device, count, torch.cuda.current_stream(split.device).record_event()))
        self._collect(wait=False)

    def _collect(self, wait: bool) -> None:
        while self._arriving and (wait or self._arriving[0][-1].query()):
            device, count, copied = self._arriving.popleft()
            copied.synchronize()
            self._count(device, count)

    def _count(self, device: torch.device, count: Tensor) -> None:
        self._splits[device] = count + self._splits.get(device, 0)

    def __getstate__(self) -> dict[str, Any]:
        with _lock:
            self._collect(wait=True)
        return {"_heads": self._heads, "_splits": self._splits}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _arriving=deque())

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
