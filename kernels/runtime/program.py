"""Scripts made ready to run, and kept by the signature of their call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fa_modules.core.torch_internals import empty_on_gpu

from ..arguments import ALIGNMENT
from ..hardware import made_current
from . import compiler
from .buffers import Buffer, contiguous_strides, is_descriptor, with_tensors
from .driver import DirectLaunches, ensure_context
from .script import Script

Tensors = Sequence[Any]  # None where one is absent
_MOST_LAUNCHES = 2**15  # in all kept programs; each takes a few KB


class Routine(NamedTuple):
    """An entry point of the kernels. Each function also takes the call's settings, as its last argument."""

    prepare: Callable[[Tensors, Any], Tensors]  # copies what kernels can't read, going by layouts alone
    write: Callable[[Script, Any], None]  # adds the buffers and launches
    # The script that is likely to follow this one, whose kernels then compile beside its own.
    predict: Callable[[Tensors, Script, Any], Script | None] | None = None


def through_triton(script: Script) -> Callable[[Tensors], None]:
    """Launches as Triton itself makes them, on a GPU or in the interpreter."""
    launches = [
        (launch, (loaded.compiled if loaded else launch.kernel)[launch.grid]) for launch, loaded in script.launches
    ]
    has_maps = any(is_descriptor(x) for launch, _ in launches for x in launch.arguments)

    def launch_all(tensors: Tensors) -> None:
        if has_maps:
            ensure_context(script.device.index or 0)  # Triton 3.6 encodes tensor maps before it sees to this
        for launch, launcher in launches:
            launcher(*with_tensors(launch.arguments, tensors))

    return launch_all


def launcher_for(script: Script) -> Callable[[Tensors], None]:
    calls = [(loaded.function, x.grid, x.arguments) for x, loaded in script.launches if loaded and loaded.function]
    return DirectLaunches(calls) if calls and len(calls) == len(script.launches) else through_triton(script)


class Program:
    def __init__(self, script: Script, prepares: bool) -> None:
        self.prepares = prepares
        self._device = script.device
        self._gpu = script.device.index if script.device.type == "cuda" else None
        self._has_scratch = script.scratch.capacity > 0
        scratch = [Buffer(0, (script.scratch.capacity,), torch.uint8)] if self._has_scratch else []
        needed = [*scratch, *script.results]
        self._allocations = [
            (x.shape, contiguous_strides(x.shape), x.dtype) for x in needed if x.base not in script.reused
        ]
        self._reuses = [(place, script.reused[x.base]) for place, x in enumerate(needed) if x.base in script.reused]
        self._launch_all = launcher_for(script)

    def run(self, given: Tensors) -> list[Tensor]:
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with made_current(self._device):
                return self.run(given)
        if self._gpu is not None and empty_on_gpu is not None:
            fresh = [empty_on_gpu(*allocation) for allocation in self._allocations]
        else:
            # By position, a tuple of sizes takes PyTorch twice as long to parse.
            fresh = [torch.empty(size=shape, dtype=dtype, device=self._device) for shape, _, dtype in self._allocations]
        for place, source in self._reuses:
            fresh.insert(place, given[source].detach())
        if self._has_scratch:
            self._launch_all((*given, *fresh))
            return fresh[1:]
        self._launch_all((*given, None, *fresh))
        return fresh


def _written(routine: Routine, tensors: Tensors, settings: Any) -> Script:
    device = tensors[0].device
    script = Script(device, tensors)
    routine.write(script, settings)
    if lacking := script.lacking():
        with contextlib.suppress(OutOfResources):  # for that script's own call to report
            following = routine.predict and routine.predict(tensors, script, settings)
            lacking += following.lacking() if following else []
        compiler.load_side_by_side(lacking, device)
        # Writing again meets each failure at its launch, where a smaller tile or another kernel can be chosen.
        script = Script(device, tensors, compiles=True)
        routine.write(script, settings)
    return script


_programs: dict[object, Program] = {}
_kept_launches = 0


def _keep(signature: object, program: Program, launches: int) -> None:
    global _kept_launches
    _kept_launches += launches
    if _kept_launches > _MOST_LAUNCHES:
        _programs.clear()  # unlike evicting one entry, this needs no lock
        _kept_launches = launches
    _programs[signature] = program


def _signature(routine: Routine, tensors: Tensors, settings: Any) -> tuple[Any, ...]:
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.is_cuda, x.data_ptr() % ALIGNMENT) for x in tensors]
    return routine, settings, tensors[0].device, *layouts


def run(routine: Routine, tensors: Tensors, settings: Any, key: object = None) -> list[Tensor]:
    """The routine's results. The first of `tensors` names the device.

    A caller that has looked at the layouts already may pass a `key` that it uses for this very signature alone.
    """
    signature = key or _signature(routine, tensors, settings)
    program = _programs.get(signature)
    if program is not None:
        return program.run(routine.prepare(tensors, settings) if program.prepares else tensors)

    device = tensors[0].device
    for x in tensors:
        if x is not None and x.device != device:
            raise ValueError(f"a tensor that attention saved on {device} came back on {x.device}; is a hook at fault?")
    prepared = routine.prepare(tensors, settings)
    with made_current(device):
        script = _written(routine, prepared, settings)
        program = Program(script, prepares=any(x is not y for x, y in zip(prepared, tensors, strict=True)))
    _keep(signature, program, len(script.launches))
    return program.run(prepared)
