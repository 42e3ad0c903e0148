"""Compiling for a GPU that isn't there, to read what each kernel would take."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from .. import plan
from ..hardware import SHARED_MEMORY, Gpu
from ..runtime import compiler, program
from ..runtime.script import Script


class Resources(NamedTuple):
    kernel: str
    shared_memory: int
    registers: int
    spilled_bytes: int


class _AbsentDriver:
    """The three questions that Triton asks of a driver before it compiles."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> str:
        return f"sm{self.capability}"

    def get_current_stream(self, device: str) -> int:
        return 0


@contextlib.contextmanager
def compiling_for(capability: int, only: str = "") -> Iterator[list[Any]]:
    """Inside, calls on CPU tensors compile the kernels whose names contain `only`, and run nothing."""
    compiled = []

    def compile_only(_: Script, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if only in kernel.__name__:
            compiled.append(compiler.compile_kernel(compiler.Launch(kernel, grid, arguments, options)))

    gpu = Gpu(capability, processors=132, shared_memory=SHARED_MEMORY[capability])
    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(capability)),
        mock.patch.object(Script, "launch", compile_only),
        mock.patch.object(plan, "gpu_of", lambda device: gpu),
        mock.patch.object(program, "_programs", {}),
    ):
        yield compiled


def resources(compiled: Any) -> Resources:
    usage = compiler.dump(compiled, "-res-usage")
    figures = {name: int(figure) for name, figure in re.findall(r"(REG|STACK):(\d+)", usage)}
    return Resources(compiled.name, compiled.metadata.shared, figures["REG"], figures["STACK"])
