"""Launches through CUDA's driver, with parameters that are packed once. Triton's launcher packs them on every call.

The driver takes a pointer to each parameter. Those to addresses all lead into one table, so filling that table is the
only work that a call adds to the launches themselves.
"""

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

from . import replay
from .buffers import Buffer
from .triton_internals import CELL, MAP_BYTES, SCRATCH_PARAMETERS, Function, device_and_stream, run_time_leaves

_MAP_TYPES = {"torch.float16": 6, "torch.float32": 7, "torch.bfloat16": 9}  # CUtensorMapDataType
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_MOST_ENCODINGS = 4096
# A training loop comes back to the same addresses, and copying their tensor maps is cheaper than encoding them.
_encodings: dict[tuple[Any, ...], bytes] = {}


@functools.cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        libcuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA refused to launch an attention kernel: {(text.value or b'').decode()} ({status})")


_thread = threading.local()


def ensure_context(device_index: int) -> None:
    """A thread has none until its first call into CUDA's runtime, which a cached allocation doesn't make."""
    if hasattr(_thread, "has_context"):
        return
    cuda, context = libcuda(), c_void_p()
    _check(cuda.cuCtxGetCurrent(byref(context)))
    if not context:
        device = ctypes.c_int()
        _check(cuda.cuDeviceGet(byref(device), device_index))
        _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
        _check(cuda.cuCtxSetCurrent(context))
    _thread.has_context = True


def _backwards(element: Any, values: Sequence[int]) -> Any:
    """The driver lists the innermost dimension first."""
    return (element * max(len(values), 1))(*reversed(values))


class DirectLaunches:
    """Call it with a program's tensors. Launches go to the current stream of the device that it was made on."""

    def __init__(self, launches: Sequence[tuple[Function, tuple[int, ...], tuple[Any, ...]]]) -> None:
        self._device, self._current_stream = device_and_stream()
        self._cuda, self._stream = libcuda(), c_void_p()
        self._lock = threading.Lock()  # threads share the table, which the driver has copied when a launch returns
        self._launches: list[tuple[Any, ...]] = []  # the driver's arguments, like the next
        self._maps: list[tuple[Any, ...]] = []
        self._packed: list[Any] = []  # all that the calls point into
        leaves = [run_time_leaves(function.is_constant, arguments) for function, _, arguments in launches]
        self._places: dict[tuple[int, int], int] = {}
        self._table: ctypes.Array[Any] = (c_uint64 * sum(map(len, leaves)))()
        self._map_bytes = MAP_BYTES * sum(len(function.maps) for function, _, _ in launches)
        self._packed.append(memory := ctypes.create_string_buffer(self._map_bytes + MAP_BYTES))
        self._first_map = -(-ctypes.addressof(memory) // MAP_BYTES) * MAP_BYTES
        for (function, grid, _), values in zip(launches, leaves, strict=True):
            geometry = (*grid, function.threads, 1, 1, function.shared_memory)
            parameters = self._pack(function, values)
            self._launches.append((c_void_p(function.handle), *geometry, self._stream, parameters, None))

    def _address_of(self, buffer: Buffer) -> int:
        """Where the table holds the buffer's address."""
        index = self._places.setdefault((buffer.base, buffer.offset or 0), len(self._places))
        return ctypes.addressof(self._table) + CELL * index

    def _pack(self, function: Function, values: list[Any]) -> c_void_p:
        cells, pointers, maps = array("q"), array("Q"), iter(function.maps)
        in_cells = []  # `cells` moves as it grows, so their pointers are filled in last

        def add_number(number: int) -> None:
            in_cells.append(len(pointers))
            pointers.append(0)
            cells.append(number)

        for kind, value in zip(function.types, values, strict=True):
            if kind in ("i32", "i64"):
                add_number(value)
            elif kind == "fp32":
                add_number(*struct.unpack("i", ctypes.c_float(value)))
            elif kind.startswith("*"):
                pointers.append(self._address_of(value))
            elif kind != "constexpr":
                pointers.append(self._add_map(value, **next(maps)))
                for number in (*value.shape, *value.strides):
                    add_number(number)
        for _ in range(SCRATCH_PARAMETERS):
            add_number(0)
        first_cell = cells.buffer_info()[0]
        for cell, index in enumerate(in_cells):
            pointers[index] = first_cell + CELL * cell
        self._packed += cells, pointers
        return c_void_p(pointers.buffer_info()[0])

    def _add_map(self, descriptor: Any, block_size: list[int], swizzle: int) -> int:
        """Have each call encode a tensor map, and give its address."""
        aligned = self._first_map + MAP_BYTES * len(self._maps)
        buffer, rank = descriptor.base, len(block_size)
        arguments = (
            *(c_void_p(aligned), _MAP_TYPES[str(buffer.dtype)], rank, c_void_p.from_address(self._address_of(buffer))),
            _backwards(c_uint64, descriptor.shape),
            _backwards(c_uint64, [stride * buffer.itemsize for stride in descriptor.strides[:-1]]),
            _backwards(c_uint32, block_size),
            _backwards(c_uint32, [1] * rank),
            *(_NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS),
        )
        self._maps.append(arguments)
        return aligned

    def _encode_maps(self, key: tuple[Any, ...]) -> None:
        if encoded := _encodings.get(key):
            ctypes.memmove(self._first_map, encoded, self._map_bytes)
            return
        for arguments in self._maps:
            _check(self._cuda.cuTensorMapEncodeTiled(*arguments))
        if len(_encodings) >= _MOST_ENCODINGS:
            _encodings.clear()  # unlike evicting one entry, this needs no lock
        _encodings[key] = ctypes.string_at(self._first_map, self._map_bytes)

    def _launch(self, addresses: list[int], stream: int | None) -> None:
        self._table[: len(addresses)] = addresses
        self._stream.value = stream
        if self._maps:
            self._encode_maps((self, *addresses))
        for arguments in self._launches:
            if status := self._cuda.cuLaunchKernel(*arguments):
                _check(status)

    def __call__(self, tensors: Sequence[Any]) -> None:
        addresses = [tensors[base].data_ptr() + offset for base, offset in self._places]
        with self._lock:
            ensure_context(self._device)
            stream, graph = self._current_stream(self._device), None
            if len(self._launches) >= replay.LEAST_LAUNCHES:
                graph = replay.graph_for(
                    self._cuda, (self, *addresses), stream, functools.partial(self._launch, addresses)
                )
            if graph:
                _check(self._cuda.cuGraphLaunch(graph, c_void_p(stream)))
            else:
                self._launch(addresses, stream)
