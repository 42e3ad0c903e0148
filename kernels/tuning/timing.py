"""Timing single kernels, while other processes compile theirs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from ..runtime import program
from ..runtime.buffers import with_tensors
from ..runtime.script import Script


class Recorded(NamedTuple):
    kernel: str
    run: Callable[[], None]


class DoesNotFit(Exception):
    """Unlike Triton's own error, this one is not answered with a smaller tile."""


@contextlib.contextmanager
def recording(must_fit: str | None = None) -> Iterator[list[Recorded]]:
    """Inside, calls compile their kernels and record the launches without running them."""
    launches: list[Recorded] = []
    script_launch = Script.launch

    def launch_if_it_fits(script: Script, kernel: Any, *arguments: Any, **options: Any) -> None:
        try:
            script_launch(script, kernel, *arguments, **options)
        except OutOfResources as error:
            if kernel.__name__ == must_fit:
                raise DoesNotFit from error
            raise

    def record(script: Script, tensors: program.Tensors) -> None:
        for launch, loaded in script.launches:
            assert loaded is not None
            run = functools.partial(loaded.compiled[launch.grid], *with_tensors(launch.arguments, tensors))
            launches.append(Recorded(launch.kernel.__name__, run))

    with (
        mock.patch.object(Script, "launch", launch_if_it_fits),
        mock.patch.object(program, "launcher_for", lambda script: functools.partial(record, script)),
        mock.patch.object(program, "_programs", {}),
    ):
        yield launches


def milliseconds(launches: list[Recorded], repeats: int = 5) -> dict[str, float]:
    """Each kernel's least time over a few runs of the whole sequence."""
    timelines = []
    torch.cuda._sleep(2_000_000)  # lets the host get ahead, so that its launch cost stays out of the figures
    for _ in range(repeats):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(launches) + 1)]
        events[0].record()
        for launch, event in zip(launches, events[1:], strict=True):
            launch.run()
            event.record()
        timelines.append(events)
    torch.cuda.synchronize()
    times: dict[str, float] = {}
    for index, launch in enumerate(launches):
        least = min(events[index].elapsed_time(events[index + 1]) for events in timelines)
        times[launch.kernel] = times.get(launch.kernel, 0.0) + least
    return times
