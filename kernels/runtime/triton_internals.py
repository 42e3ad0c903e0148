"""All that we know about Triton beyond its documented interface. Gluon's names are in `hopper/dialect.py`.

If `function_of` meets anything that it doesn't expect, Triton's own launcher runs the kernel. If the rest breaks, the
kernel in `probe.py` fails to build, and `backend="auto"` falls back.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .buffers import leaves_of

CELL = 8  # bytes; every parameter but a tensor map gets one, and narrower ones lie at its start
MAP_BYTES = 128
_SCALAR_BYTES = {"i32": 4, "i64": 8, "fp32": 4}
SCRATCH_PARAMETERS = 2  # pointers that Triton appends, null unless a kernel asks for scratch memory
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
def constexpr_flags(kernel: Any) -> list[bool]:
    """For each of the kernel's parameters, whether it is known at compile time."""
    return ["constexpr" in str(parameter.annotation) for parameter in inspect.signature(kernel.fn).parameters.values()]


def as_constexpr(value: Any) -> Any:
    """Triton 3.6 takes a field of a constexpr tuple for a constant only if it is marked as one itself."""
    if isinstance(value, tuple):
        fields = (tl.constexpr(as_constexpr(field)) for field in value)
        return value._make(fields) if hasattr(value, "_make") else tuple(fields)
    return value


def device_and_stream() -> tuple[int, Callable[[int], int]]:
    """The current device, and the function from a device to its current stream. The first call sets Triton up."""
    active = triton.runtime.driver.active
    return active.get_current_device(), active.get_current_stream


def _declared_sizes(ptx: str) -> list[int]:
    declarations = ptx.partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param\b[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _packed_sizes(function: Function) -> list[int]:
    sizes, maps = [], iter(function.maps)
    for kind in function.types:
        if kind.startswith("tensordesc"):
            rank = len(next(maps)["block_size"])
            sizes += [MAP_BYTES, *[4] * rank, *[8] * rank]
        elif kind != "constexpr":
            sizes.append(CELL if kind.startswith("*") else _SCALAR_BYTES[kind])
    return sizes + [CELL] * SCRATCH_PARAMETERS


def function_of(compiled: Any) -> Function | None:
    """None unless the kernel declares the very parameters that we would pack, since Triton promises no convention."""
    try:
        facts = compiled.metadata
        if facts.num_ctas != 1 or any(getattr(facts, name, None) for name in _SPECIAL_LAUNCHES):
            return None
        is_constant = [parameter.is_constexpr for parameter in compiled.src.fn.params]
        types = run_time_leaves(is_constant, list(compiled.src.signature.values()))
        maps = [{name: x[name] for name in ("block_size", "swizzle")} for x in facts.tensordesc_meta or ()]
        function = Function(compiled.function, 32 * facts.num_warps, facts.shared, is_constant, types, maps)
        return function if _packed_sizes(function) == _declared_sizes(compiled.asm["ptx"]) else None
    except (AttributeError, LookupError, StopIteration):
        return None


def run_time_leaves(is_constant: list[bool], arguments: Sequence[Any]) -> list[Any]:
    return leaves_of([x for x, constant in zip(arguments, is_constant, strict=True) if not constant])
