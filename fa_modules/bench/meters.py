"""Time and memory of a call, and the global settings under which it runs."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

Call = Callable[[], object]

BUDGET_MS = 20.0  # for each timing, but never fewer than MIN_REPEATS
MIN_REPEATS, MAX_REPEATS = 3, 50
# After some 70 ms of dense attention an H100 meets its power limit, and slows by a tenth. Without a rest, that would
# catch whichever contender had kept it busiest before.
REST_S = 0.05


@contextlib.contextmanager
def tf32(matmuls: bool, convolutions: bool = True) -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32, cudnn.allow_tf32 = matmuls, convolutions
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """PyTorch's switch, without the filling of every new tensor that comes with it and would be timed."""
    options: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        options.fill_uninitialized_memory = before[1]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_ms(call: Call, device: torch.device, repeats: int = 1) -> float:
    """The mean over calls made back to back, so whichever of host and GPU is slower sets the time."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / repeats


def _repeats(call: Call, device: torch.device) -> int:
    return min(MAX_REPEATS, max(MIN_REPEATS, int(BUDGET_MS / wall_ms(call, device))))


def plain_ms(call: Call, device: torch.device) -> float:
    return wall_ms(call, device, _repeats(call, device))


def graph_ms(call: Call, device: torch.device) -> float | None:
    """The median over replays of a CUDA graph, which leaves the host out."""
    if device.type != "cuda":
        return None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # libraries set up a workspace for each stream, which a capture forbids
        with torch.cuda.graph(graph, stream=stream):
            call()
    graph.replay()  # the first replay also uploads the graph
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_repeats(graph.replay, device) + 1)]
    time.sleep(REST_S)
    for mark in marks:
        graph.replay()
        mark.record()
    synchronize(device)
    return statistics.median(start.elapsed_time(stop) for start, stop in itertools.pairwise(marks))


def peak_mib(call: Call, device: torch.device) -> float | None:
    """The peak beyond what is allocated already, so results count and inputs do not."""
    if device.type != "cuda":
        call()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20


def time_and_memory(forward: Call, step: Call, device: torch.device) -> dict[str, Any]:
    """The figures of a row. A step is forward + backward."""
    step()  # what is set up once, such as a workspace, is no part of the peak
    result: dict[str, Any] = {
        "peak_mib": peak_mib(step, device),
        "forward_plain_ms": plain_ms(forward, device),
        "step_plain_ms": plain_ms(step, device),
    }
    try:
        result |= {"forward_ms": graph_ms(forward, device), "step_ms": graph_ms(step, device)}
    except RuntimeError as error:  # it still competes, by its plain calls
        result["graph_failure"] = str(error)
    return result
