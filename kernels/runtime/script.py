"""What a pass allocates and launches for one signature."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..hardware import interpreting
from . import compiler
from .buffers import Arena, Buffer, contiguous_strides
from .compiler import Launch, Loaded


class Script:
    """Its tensors are those it is given, then one that holds all scratch buffers, then its results."""

    def __init__(self, device: torch.device, given: Sequence[Any] = (), compiles: bool = False) -> None:
        """Unless it `compiles`, kernels that have not been loaded are only noted."""
        self.device, self.compiles = device, compiles
        self.given: list[Any] = [
            x if x is None else Buffer(i, tuple(x.shape), x.dtype, x.stride()) for i, x in enumerate(given)
        ]
        self.scratch = Arena(len(given))
        self.results: list[Buffer] = []
        self.reused: dict[int, int] = {}  # by `Buffer.base`: a result, and the given tensor whose memory it takes
        self.launches: list[tuple[Launch, Loaded | None]] = []

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> Any:
        self.results.append(Buffer(self.scratch.base + 1 + len(self.results), tuple(shape), dtype))
        return self.results[-1]

    def reuse(self, given: Buffer, result: Buffer) -> None:
        """Put `result` in the memory of a tensor like it, if that is contiguous. No read may follow a write."""
        if given.strides == contiguous_strides(result.shape):
            self.reused[result.base] = given.base

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Loaded | None:
        """Gives the kernel, if it has been compiled."""
        launch = Launch(kernel, (*grid, 1, 1)[:3], arguments, options)
        loaded = None if interpreting() else compiler.find(launch, self.device)
        if loaded is None and self.compiles:
            loaded = compiler.load(launch, self.device)
        self.launches.append((launch, loaded))
        return loaded

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error takes back the launches, the scratch buffers and the reuses of the block."""
        count, size, reused = len(self.launches), self.scratch.size, dict(self.reused)
        try:
            yield
        except Exception:
            del self.launches[count:]
            self.scratch.size, self.reused = size, reused
            raise

    def lacking(self) -> list[Launch]:
        """The launches whose kernels have yet to be loaded."""
        return [] if interpreting() else [launch for launch, loaded in self.launches if loaded is None]
