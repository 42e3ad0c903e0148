"""The entries of each table, and the shapes worth trying for them, most promising first."""

from collections.abc import Iterator
from typing import Any

from ..hopper.tiles import BiasGradTile, KeyTile, QueryTile, table
from ..portable.tiles import Tile
from .cases import TableEntry

_PASSES = ("forward", "query_grad", "key_grad")
_MEASURED_DIMS = (16, 32, 48, 64, 80, 128, 160, 256, 512)
_COARSE_DIMS = (32, 64, 128, 256, 512)


def portable_entries(measured: bool) -> Iterator[TableEntry]:
    for precision in ("", " hi_lo"):
        for kind in _PASSES:
            dims = (_MEASURED_DIMS[1:] if precision else _MEASURED_DIMS) if measured else _COARSE_DIMS
            yield from (TableEntry("portable", kind + precision, dim) for dim in dims)
            pair_dims = (32, 64, 128) if precision or not measured else (16, 32, 64, 128)
            yield from (TableEntry("portable", f"{kind}{precision} pairs", dim) for dim in pair_dims)
            if measured and not precision:
                yield from (TableEntry("portable", f"{kind} short", dim) for dim in (48, 64, 80, 128))
        for kind in ("bias_grad", "tangent"):
            yield from (TableEntry("portable", kind + precision, dim) for dim in _COARSE_DIMS)


def portable_tiles(entry: TableEntry) -> list[Tile]:
    """Candidates go by the bytes of a token's operands, which decide what fits in registers and shared memory."""
    load = entry.dim * (2 if entry.has("hi_lo") else 1) * (2 if entry.kind == "tangent" else 1)
    if load > 512:
        return [Tile(32, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 4, 1, 2)]
    if load > 320:
        sliced = (
            [] if entry.kind == "bias_grad" else [Tile(64, 32, 4, 1, 2), Tile(64, 16, 4, 2, 2), Tile(64, 16, 8, 2, 2)]
        )
        return [Tile(32, 32, 8, 2), Tile(64, 32, 8, 1), Tile(64, 32, 8, 2), Tile(32, 16, 8, 2), *sliced]
    if load > 160:
        sliced = [Tile(64, 64, 4, 2, 2), Tile(128, 32, 8, 2, 2)] if entry.kind == "key_grad" else [Tile(128, 64, 8, 2)]
        return [Tile(64, 32, 4, 2), Tile(128, 32, 8, 2), Tile(64, 64, 4, 2), Tile(32, 32, 8, 2), *sliced]
    shapes = [Tile(64, 64, 4, 2), Tile(128, 64, 8, 3), Tile(64, 32, 4, 3)]
    if entry.kind == "tangent":
        return shapes
    if load > 80:
        return [*shapes, Tile(128, 32, 8, 3), Tile(128, 128, 8, 2) if entry.kind == "forward" else Tile(64, 64, 4, 3)]
    wide = Tile(64, 128, 4, 2) if entry.kind in ("forward", "query_grad") else Tile(128, 32, 4, 3)
    capped = [Tile(64, 64, 4, 3, 1, 168), Tile(64, 64, 4, 2, 1, 128), Tile(64, 32, 4, 3, 1, 128)]
    return [*shapes, wide, *capped, *[Tile(128, 32, 4, 2)] * entry.has("short")]


def hopper_entries() -> Iterator[TableEntry]:
    return (TableEntry("hopper", row, int(dim)) for row, dims in table()["sm90"].items() for dim in dims)


def _key_tiles(entry: TableEntry) -> list[KeyTile]:
    if entry.dim > 80:
        lags = (0, 1) if entry.kind == "backward" else (0,)
        return [KeyTile(stages, 1, 0, 1, lag) for stages in (2, 3, 4) for lag in lags]
    shapes = [(3, 1, 1, 0), (4, 1, 1, 0), (4, 1, 1, 1), (3, 1, 0, 1), (3, 2, 0, 1)]
    if not entry.has("resident"):
        return [KeyTile(*shape) for shape in shapes]
    resident = 768 if entry.has("long") else 512 if entry.dim <= 32 else 384 if entry.dim <= 48 else 256
    return [
        KeyTile(*shape, 0, resident, score_stages) for shape in [*shapes, (2, 1, 0, 1)] for score_stages in (2, 3, 4)
    ]


def _query_tiles(entry: TableEntry) -> list[QueryTile]:
    if entry.kind == "query_grad":
        shapes = [(2, 64, 4, 2, 1), (2, 64, 4, 1, 1), (2, 64, 3, 1, 1), (2, 32, 4, 1, 1), (2, 32, 3, 1, 1)]
    elif entry.dim > 128:
        shapes = [(2, 64, 2, 1, 1), (2, 64, 3, 1, 1), (1, 64, 2, 1, 2)]
    else:
        shapes = [(2, 128, 3, 2, 1), (2, 128, 3, 1, 1), (2, 64, 4, 2, 1), (3, 64, 4, 2, 1), (1, 64, 3, 2, 2)]
        if entry.dim <= 64:
            shapes += [(3, 128, 3, 2, 1), (1, 128, 2, 2, 2), (1, 64, 3, 2, 3)]
        if entry.dim <= 32:
            shapes += [(2, 64, 3, 2, 2), (1, 64, 3, 2, 4), (1, 64, 4, 2, 4), (1, 64, 4, 2, 3)]
    return [QueryTile(*shape) for shape in shapes]


def hopper_tiles(entry: TableEntry) -> list[Any]:
    """None stands for the kernel that runs otherwise, which takes the entry if it is faster."""
    if entry.kind == "bias_grad":
        return [None, BiasGradTile(2), BiasGradTile(3), BiasGradTile(4)]
    tiles = _key_tiles(entry) if entry.kind in ("backward", "key_grad") else _query_tiles(entry)
    return [None, *tiles]
