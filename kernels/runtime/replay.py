"""Makes one CUDA graph of a pass's launches, for addresses that keep coming back, as a training loop's do.

A pass under "auto" has up to a dozen launches, and a graph costs the host about as much as one. An executable
graph is never destroyed, since that would spoil a capture that the caller has under way. So their number is limited.
"""

import collections
import contextlib
import ctypes
from collections.abc import Callable, Hashable
from ctypes import byref, c_int, c_uint64, c_void_p

LEAST_LAUNCHES = 5
_CALLS_BEFORE_RECORDING = 2
_MOST_GRAPHS = 512
_MOST_COUNTED = 8192
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2

_calls: collections.Counter[Hashable] = collections.Counter()
_graphs: dict[Hashable, c_void_p | None] = {}  # None where the driver refused


def _record(cuda: ctypes.CDLL, launch_on: Callable[[int | None], None]) -> c_void_p | None:
    """None if anything is refused. The plain launches that follow then report a real error."""
    stream, graph, executable, mode = c_void_p(), c_void_p(), c_void_p(), c_int(_RELAXED_CAPTURE)
    with contextlib.ExitStack() as undo:
        # In the default mode, these calls could spoil a capture that another thread has under way.
        if cuda.cuThreadExchangeStreamCaptureMode(byref(mode)):
            return None
        undo.callback(cuda.cuThreadExchangeStreamCaptureMode, byref(mode))
        if cuda.cuStreamCreate(byref(stream), _NON_BLOCKING):
            return None
        undo.callback(cuda.cuStreamDestroy_v2, stream)
        if cuda.cuStreamBeginCapture_v2(stream, _RELAXED_CAPTURE):
            return None
        undo.callback(cuda.cuGraphDestroy, graph)
        try:
            launch_on(stream.value)
        except RuntimeError:
            return None
        finally:
            refused = cuda.cuStreamEndCapture(stream, byref(graph))
        return (
            None if refused or cuda.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64(0)) else executable
        )


def graph_for(
    cuda: ctypes.CDLL, key: Hashable, stream: int, launch_on: Callable[[int | None], None]
) -> c_void_p | None:
    """The graph to launch in place of `launch_on(stream)`, if there is one. `key` must say all that that would do."""
    capturing = c_int()
    if cuda.cuStreamIsCapturing(c_void_p(stream), byref(capturing)) or capturing:  # a capture takes no graph
        return None
    if key not in _graphs and len(_graphs) < _MOST_GRAPHS:
        if len(_calls) >= _MOST_COUNTED:
            _calls.clear()  # unlike evicting one entry, this needs no lock
        _calls[key] += 1
        if _calls[key] > _CALLS_BEFORE_RECORDING:
            _graphs[key] = _record(cuda, launch_on)
    return _graphs.get(key)
