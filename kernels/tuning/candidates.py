"""The entries of each table, and the shapes worth trying for them, most promising first."""

from collections.abc import Iterator
from typing import Any

from ..hopper.tiles import BackwardTile, BiasGradTile, ForwardTile
from ..portable.tiles import Tile
from .cases import Entry

_PASSES = ("forward", "query_grad", "key_grad")
_MEASURED_DIMS = (16, 32, 48, 64, 80, 128, 160, 256, 512)
_COARSE_DIMS = (32, 64, 128, 256, 512)


def portable_entries(measured: bool) -> Iterator[Entry]:
    for precision in ("", " hi_lo"):
        for kind in _PASSES:
            dims = (_MEASURED_DIMS[1:] if precision else _MEASURED_DIMS) if measured else _COARSE_DIMS
            yield from (Entry("portable", kind + precision, dim) for dim in dims)
            pair_dims = (32, 64, 128) if precision or not measured else (16, 32, 64, 128)
            yield from (Entry("portable", f"{kind}{precision} pairs", dim) for dim in pair_dims)
            if measured and not precision:
                yield from (Entry("portable", f"{kind} short", dim) for dim in (48, 64, 80, 128))
        for kind in ("bias_grad", "tangent"):
            yield from (Entry("portable", kind + precision, dim) for dim in _COARSE_DIMS)


def portable_tiles(entry: Entry) -> list[Tile]:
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


def hopper_entries() -> Iterator[Entry]:
    rows = {
        "forward": (16, 32, 48, 64, 80, 128, 160, 256),
        "forward short": (48, 64, 80, 128),
        "forward pairs": (16, 32, 64),
        "backward": (32, 48, 64, 80, 128),
        "backward resident": (16, 32),
        "backward pairs": (32, 64),
        "backward pairs resident": (16, 32),
        "bias_grad pairs": (32, 64),
    }
    return (Entry("hopper", row, dim) for row, dims in rows.items() for dim in dims)


def hopper_tiles(entry: Entry) -> list[Any]:
    """None stands for the portable kernel, which takes the entry if it is faster."""
    if entry.kind == "bias_grad":
        return [None, BiasGradTile(2), BiasGradTile(3), BiasGradTile(4)]
    if entry.kind == "backward":
        if entry.dim > 80:
            return [None, BackwardTile(2, 0, 1), BackwardTile(2, 0, 0)]
        options = [(3, 1, 0), (3, 1, 1), (3, 0, 1), (4, 1, 0)]
        return [None, *(BackwardTile(*option, resident=512 * entry.has("resident")) for option in options)]
    if entry.dim > 128:
        return [None, ForwardTile(2, 64, 2, 1), ForwardTile(2, 128, 2, 1)]
    shapes = [(2, 128, 2, 2, 1), (2, 128, 3, 1, 1), (3, 64, 4, 2, 1)]
    if entry.dim <= 64:
        shapes += [(1, 128, 2, 2, 2), (1, 64, 3, 2, 3)]
    if entry.dim <= 48:
        shapes += [(2, 64, 3, 2, 2), (1, 64, 3, 2, 4)]
    return [None, *(ForwardTile(*shape) for shape in shapes)]
