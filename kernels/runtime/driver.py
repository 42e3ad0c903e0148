"""Launches through CUDA's driver, with parameters that are packed once. Triton's launcher packs them on every call.

The driver takes a pointer to each parameter. Those to addresses all lead into one table, so filling that table is the
only work that a call adds to the launches themselves.
"""

import ctypes
import functools
import re
import struct
import threading
from array import array
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import triton

from .buffers import Buffer, leaves_of

_CELL = 8  # bytes; every parameter but a tensor map gets one, and narrower ones lie at its start
_MAP_BYTES = 128
_SCALAR_BYTES = {"i32": 4, "i64": 8, "fp32": 4}
_SCRATCH_PARAMETERS = 2  # pointers that Triton appends, null unless a kernel asks for scratch memory
_MAP_TYPES = {"torch.float16": 6, "torch.float32": 7, "torch.bfloat16": 9}  # CUtensorMapDataType
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_SPECIAL_LAUNCHES = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)


class Function(NamedTuple):
    """A loaded kernel, and how to call it."""

    handle: int
    threads: int
    shared_memory: int
    is_constant: list[bool]  # of each argument
    types: list[str]  # Triton's, of each leaf of the other arguments
    maps: list[dict[str, Any]]  # Triton's description of each tensor map


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _cuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA refused to launch an attention kernel: {(text.value or b'').decode()} ({status})")


def ensure_context(device_index: int) -> None:
    """A thread has none until its first call into CUDA's runtime, which a cached allocation doesn't make."""
    cuda, context = _cuda(), c_void_p()
    _check(cuda.cuCtxGetCurrent(byref(context)))
    if not context:
        device = ctypes.c_int()
        _check(cuda.cuDeviceGet(byref(device), device_index))
        _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
        _check(cuda.cuCtxSetCurrent(context))


def _declared_sizes(ptx: str) -> list[int]:
    declarations = ptx.partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param\b[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _packed_sizes(function: Function) -> list[int]:
    sizes, maps = [], iter(function.maps)
    for kind in function.types:
        if kind.startswith("tensordesc"):
            rank = len(next(maps)["block_size"])
            sizes += [_MAP_BYTES, *[4] * rank, *[8] * rank]
        elif kind != "constexpr":
            sizes.append(_CELL if kind.startswith("*") else _SCALAR_BYTES[kind])
    return sizes + [_CELL] * _SCRATCH_PARAMETERS


def function_of(compiled: Any) -> Function | None:
    """None unless the kernel declares the very parameters that we would pack, since Triton promises no convention."""
    try:
        facts = compiled.metadata
        if facts.num_ctas != 1 or any(getattr(facts, name, None) for name in _SPECIAL_LAUNCHES):
            return None
        is_constant = [parameter.is_constexpr for parameter in compiled.src.fn.params]
        types = _run_time_leaves(is_constant, list(compiled.src.signature.values()))
        maps = [{name: x[name] for name in ("block_size", "swizzle")} for x in facts.tensordesc_meta or ()]
        function = Function(compiled.function, 32 * facts.num_warps, facts.shared, is_constant, types, maps)
        return function if _packed_sizes(function) == _declared_sizes(compiled.asm["ptx"]) else None
    except (AttributeError, LookupError, StopIteration):
        return None


def _run_time_leaves(is_constant: list[bool], arguments: Sequence[Any]) -> list[Any]:
    return leaves_of([x for x, constant in zip(arguments, is_constant, strict=True) if not constant])


def _backwards(element: Any, values: Sequence[int]) -> Any:
    """The driver lists the innermost dimension first."""
    return (element * max(len(values), 1))(*reversed(values))


class DirectLaunches:
    """Call it with a program's tensors. Launches go to the current stream of the device that it was made on."""

    def __init__(self, launches: Sequence[tuple[Function, tuple[int, ...], tuple[Any, ...]]]) -> None:
        active = triton.runtime.driver.active
        self._device, self._current_stream = active.get_current_device(), active.get_current_stream
        self._stream = c_void_p()
        self._lock = threading.Lock()  # threads share the table, which the driver has copied when a launch returns
        self._calls: list[tuple[Any, tuple[Any, ...]]] = []
        self._packed: list[Any] = []  # all that the calls point into
        leaves = [_run_time_leaves(function.is_constant, arguments) for function, _, arguments in launches]
        self._places: dict[tuple[int, int], int] = {}
        self._table = (c_uint64 * sum(map(len, leaves)))()
        for (function, grid, _), values in zip(launches, leaves, strict=True):
            geometry = (*grid, function.threads, 1, 1, function.shared_memory)
            parameters = self._pack(function, values)
            self._calls.append(
                (_cuda().cuLaunchKernel, (c_void_p(function.handle), *geometry, self._stream, parameters, None))
            )

    def _address_of(self, buffer: Buffer) -> int:
        """Where the table holds the buffer's address."""
        index = self._places.setdefault((buffer.base, buffer.offset or 0), len(self._places))
        return ctypes.addressof(self._table) + _CELL * index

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
        for _ in range(_SCRATCH_PARAMETERS):
            add_number(0)
        first_cell = cells.buffer_info()[0]
        for cell, index in enumerate(in_cells):
            pointers[index] = first_cell + _CELL * cell
        self._packed += cells, pointers
        return c_void_p(pointers.buffer_info()[0])

    def _add_map(self, descriptor: Any, block_size: list[int], swizzle: int) -> int:
        """Have each call encode a tensor map, and give its address."""
        memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self._packed.append(memory)
        aligned = -(-ctypes.addressof(memory) // _MAP_BYTES) * _MAP_BYTES
        buffer, rank = descriptor.base, len(block_size)
        arguments = (
            *(c_void_p(aligned), _MAP_TYPES[str(buffer.dtype)], rank, c_void_p.from_address(self._address_of(buffer))),
            _backwards(c_uint64, descriptor.shape),
            _backwards(c_uint64, [stride * buffer.itemsize for stride in descriptor.strides[:-1]]),
            _backwards(c_uint32, block_size),
            _backwards(c_uint32, [1] * rank),
            *(_NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS),
        )
        self._calls.append((_cuda().cuTensorMapEncodeTiled, arguments))
        return aligned

    def __call__(self, tensors: Sequence[Any]) -> None:
        addresses = [tensors[base].data_ptr() + offset for base, offset in self._places]
        with self._lock:
            ensure_context(self._device)
            self._table[: len(addresses)] = addresses
            self._stream.value = self._current_stream(self._device)
            for function, arguments in self._calls:
                if status := function(*arguments):
                    _check(status)
