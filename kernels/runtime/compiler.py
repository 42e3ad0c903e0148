"""Compiles kernels and loads them onto the GPU, several at a time."""

import contextlib
import logging
import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, cast

import torch
import triton
from triton.runtime.errors import OutOfResources

from ..arguments import ALIGNMENT
from ..hardware import made_current
from .buffers import Buffer, is_descriptor
from .triton_internals import Function, as_constexpr, constexpr_flags, device_and_stream, function_of


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # with a `Buffer` for each tensor
    options: dict[str, Any]


class Loaded(NamedTuple):
    compiled: Any
    function: Function | None  # None where only Triton's own launcher knows how to call it


_PATIENCE = 2.0  # seconds; loading from Triton's cache takes less, and goes unmentioned
_loaded: dict[tuple[Any, ...], Loaded | OutOfResources] = {}


def _traits(argument: Any) -> Any:
    """At least all that Triton specialises on."""
    if isinstance(argument, tuple):
        return tuple([_traits(field) for field in argument])
    if isinstance(argument, int):
        return argument == 1, argument % ALIGNMENT == 0, -(2**31) <= argument < 2**31
    if isinstance(argument, Buffer):
        return argument.dtype
    if is_descriptor(argument):
        return argument.base.dtype, *argument.block_shape, argument.layout
    return type(argument)


def _key(launch: Launch, device: torch.device) -> tuple[Any, ...]:
    named = zip(constexpr_flags(launch.kernel), launch.arguments, strict=True)
    return launch.kernel, device, *launch.options.items(), *(x if constant else _traits(x) for constant, x in named)


def compile_kernel(launch: Launch) -> Any:
    named = zip(constexpr_flags(launch.kernel), launch.arguments, strict=True)
    marked = [as_constexpr(x) if constant else x for constant, x in named]
    return launch.kernel.warmup(*marked, grid=(1,), enable_fp_fusion=True, **launch.options)


def find(launch: Launch, device: torch.device) -> Loaded | None:
    """The launch's kernel, if it has been loaded. Raises if it is known not to fit."""
    loaded = _loaded.get(_key(launch, device))
    if isinstance(loaded, OutOfResources):
        raise OutOfResources(loaded.required, loaded.limit, loaded.name)
    return loaded


def load(launch: Launch, device: torch.device) -> Loaded:
    """The first to be loaded is kept for good: Triton unloads what nobody holds, and programs hold only a handle."""
    key = _key(launch, device)
    try:
        with made_current(device):
            compiled = compile_kernel(launch)
            compiled[1, 1, 1]  # asking for a launcher is what loads it
    except OutOfResources as error:
        _loaded[key] = OutOfResources(error.required, error.limit, error.name)
        raise
    return cast(Loaded, _loaded.setdefault(key, Loaded(compiled, function_of(compiled))))


def load_side_by_side(launches: Iterable[Launch], device: torch.device) -> None:
    """Gets ahead of `load`, which is left to report what fails. Triton's later stages release the GIL."""
    distinct = {_key(launch, device): launch for launch in launches}

    def attempt(launch: Launch) -> None:
        with contextlib.suppress(Exception):
            load(launch, device)

    device_and_stream()  # or each thread would set up a driver of its own
    with (
        contextlib.suppress(RuntimeError),  # no thread starts once the main one has returned
        warnings.catch_warnings(),  # Triton changes the filters, and threads would put back each other's
        ThreadPoolExecutor(os.cpu_count()) as threads,
    ):
        if wait([threads.submit(attempt, launch) for launch in distinct.values()], _PATIENCE).not_done:
            names = ", ".join(dict.fromkeys(launch.kernel.__name__ for launch in distinct.values()))
            logging.getLogger("fa_modules").warning(
                "fa_modules is compiling %s. Triton keeps them on disk for later runs.", names
            )


def dump(compiled: Any, option: str) -> str:
    """What cuobjdump, which comes with Triton, says of a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
