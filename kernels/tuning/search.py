"""Choosing one entry's tile, in a worker process."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.runtime.errors import PTXASError

from ..hardware import SHARED_MEMORY
from ..hopper import tiles as hopper_table
from ..portable import tiles
from .candidates import hopper_tiles, portable_tiles
from .cases import TableEntry, run_case
from .offline import compiling_for, resources
from .timing import DoesNotFit, milliseconds, recording

TABLES: dict[str, Any] = {"portable": tiles, "hopper": hopper_table}
_gpu_lock: Any = None


def share_lock(lock: Any) -> None:
    global _gpu_lock
    _gpu_lock = lock


@contextlib.contextmanager
def _using(entry: TableEntry, tile: Any) -> Iterator[None]:
    table = TABLES[entry.family]
    chosen = table.tile_for
    with mock.patch.object(table, "tile_for", lambda kind, *rest: tile if kind == entry.kind else chosen(kind, *rest)):
        yield


def _time(entry: TableEntry, tile: Any) -> float:
    with _using(entry, tile), recording(must_fit=entry.kernel if entry.family == "portable" else None) as launches:
        run_case(entry, "cuda")
    if tile is not None and entry.kernel not in (launch.kernel for launch in launches):
        raise DoesNotFit  # and the portable kernel took over
    with _gpu_lock:
        return sum(time for kernel, time in milliseconds(launches).items() if kernel.endswith(entry.kernels))


def fastest(entry: TableEntry) -> tuple[Any, str]:
    times = {}
    for tile in (portable_tiles if entry.family == "portable" else hopper_tiles)(entry):
        with contextlib.suppress(DoesNotFit, PTXASError):
            times[tile] = _time(entry, tile)
    ranked = sorted(times, key=times.__getitem__)
    return ranked[0], "  ".join(f"{tile and list(tile)} {times[tile]:.3f}" for tile in ranked)


def leanest(entry: TableEntry, capability: int) -> tuple[Any, str]:
    """The first candidate that fits without spills, or else the one that spills least."""
    spills = {}
    tile: tiles.Tile | None = portable_tiles(entry)[0]
    while tile is not None:
        with _using(entry, tile), compiling_for(capability, only=entry.kernel) as compiled:
            run_case(entry, "cpu")
        usage = resources(compiled[-1])
        if usage.shared_memory <= SHARED_MEMORY[capability]:
            spills[tile] = usage.spilled_bytes
            if usage.spilled_bytes == 0:
                break
        tile = _leaner(tile)
    best = min(spills, key=spills.__getitem__)
    return best, f"{list(best)} spills {spills[best]} bytes"


def _leaner(tile: tiles.Tile) -> tiles.Tile | None:
    if tile.other > max(16, tile.own // 4):
        return tile._replace(other=tile.other // 2)
    if tile.own > 32:
        return tile._replace(own=tile.own // 2, other=tile.own // 2)
    if tile.stages > 1:
        return tile._replace(stages=1)
    return tile._replace(own=16) if tile.own > 16 else None
