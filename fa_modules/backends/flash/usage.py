"""Counts what `precision="auto"` chose."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class PrecisionUsage:
    """Counts over every sample and head that ran under `precision="auto"`. Reading one waits for the GPU."""

    def __init__(self) -> None:
        self._heads = 0
        self._splits: dict[torch.device, Tensor] = {}  # on the host
        self._late = 0
        self._arriving: deque[tuple[torch.device, Tensor, bool, torch.Event]] = deque()

    @property
    def heads(self) -> int:
        return self._heads

    @property
    def split_heads(self) -> int:
        """How many rose to `"fp32"`, in the forward pass or later."""
        with _lock:
            self._collect(wait=True)
        return sum(int(count) for count in self._splits.values())

    @property
    def late_heads(self) -> int:
        """How many of those rose only for a gradient or a tangent."""
        with _lock:
            self._collect(wait=True)
        return self._late

    @property
    def fp16_share(self) -> float | None:
        """The share that stayed on `"fp16"`, or None if no call had the choice."""
        return max(1 - self.split_heads / self._heads, 0.0) if self._heads else None

    def _add(self, split: Tensor, late: bool) -> None:
        if not late:
            self._heads += split.numel()
        if not split.is_cuda:
            self._count(split.device, split.sum(), late)
            return
        # No GPU memory may outlive the call: when torch.compile warms a CUDA graph up, it comes from the graph's pool.
        count = split.sum().to("cpu", non_blocking=True)
        self._arriving.append((split.device, count, late, torch.cuda.current_stream(split.device).record_event()))
        self._collect(wait=False)

    def _collect(self, wait: bool) -> None:
        while self._arriving and (wait or self._arriving[0][-1].query()):
            device, count, late, copied = self._arriving.popleft()
            copied.synchronize()
            self._count(device, count, late)

    def _count(self, device: torch.device, count: Tensor, late: bool) -> None:
        self._splits[device] = count + self._splits.get(device, 0)
        if late:
            self._late += int(count)

    def __getstate__(self) -> dict[str, Any]:
        with _lock:
            self._collect(wait=True)
        return {"_heads": self._heads, "_splits": self._splits, "_late": self._late}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_late": 0} | state, _arriving=deque())

    def __repr__(self) -> str:
        counts = f"heads={self.heads}, split_heads={self.split_heads}, late_heads={self.late_heads}"
        return f"PrecisionUsage({counts}, fp16_share={self.fp16_share})"


trackers: list[PrecisionUsage] = []
_lock = threading.Lock()


@contextlib.contextmanager
def track_precision() -> Iterator[PrecisionUsage]:
    """Count the choices that `precision="auto"` makes in our kernels, on any thread, while the block runs.

    A head may rise in the backward pass alone, so run that inside the block too.
    Calls on half inputs, under autocast, on the fallback or in a CUDA graph are not counted.
    """
    tracker = PrecisionUsage()
    trackers.append(tracker)
    try:
        yield tracker
    finally:
        trackers.remove(tracker)


def record(split: Tensor, late: bool = False) -> None:
    if split.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    with _lock:
        for tracker in trackers:
            tracker._add(split, late)


def late_observer() -> Callable[[Tensor], None] | None:
    """For the kernels' derivatives, which read their flags back only if someone is counting."""
    return functools.partial(record, late=True) if trackers else None
