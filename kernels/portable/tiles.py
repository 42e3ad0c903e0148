"""The tile table: tile shapes by GPU class, pass and head dim. `python -m fa_modules.kernels.tuning` regenerates it."""

import functools
import json
from pathlib import Path
from typing import Literal, NamedTuple

from ..arguments import Channels, Variant, next_power_of_two, one_chunk
from ..hardware import Gpu
from .schedule import Tiling

Pass = Literal["forward", "row_statistics", "query_grad", "key_grad", "bias_grad", "tangent"]
TABLE_PATH = Path(__file__).with_name("tiles.json")
_LONGEST_WHOLE = 32


class Tile(NamedTuple):
    own: int  # the queries, or in key_grad the keys, that a program owns
    other: int  # the other side's tokens in one step of its loop
    warps: int
    stages: int
    slices: int = 1
    registers: int = 0  # a cap, so that more programs share a processor; 0 is none


@functools.cache
def table() -> dict[str, dict[str, dict[str, list[int]]]]:
    """GPU class, then row name, then the widest head dim that an entry serves, in rising order."""
    return json.loads(TABLE_PATH.read_text())


def gpu_class(gpu: Gpu) -> str:
    """The GPU's own table if it has been tuned, else that of sm86, which asks for the least shared memory."""
    if f"sm{gpu.capability}" in table():
        return f"sm{gpu.capability}"
    return "sm80" if gpu.capability == 87 else "sm86"  # Orin has the A100's shared memory


def tile_for(kind: Pass, variant: Variant, gpu: Gpu, short_keys: bool) -> Tile:
    """Tiles of a bias or mask, and short keys, have rows of their own up to some head dim; the plain row covers all."""
    rows = table()[gpu_class(gpu)]
    kind = "query_grad" if kind == "row_statistics" else kind  # it loads the same blocks
    plain = f"{kind} hi_lo" if variant.parts == 2 else kind
    pairs = any(extent.by_query and extent.by_key for extent in (variant.bias, variant.mask))
    dim = max(variant.qk.dim, variant.v.dim)
    traits = {"pairs": pairs, "short": short_keys}
    names = [*(f"{plain} {trait}" for trait, applies in traits.items() if applies), plain]
    return next(Tile(*tile) for name in names for widest, tile in rows.get(name, {}).items() if dim <= int(widest))


def whole_sequence(kind: Pass, variant: Variant, length: int) -> Tile | None:
    """A tile that is no larger than a short sequence, as in a video model's temporal layers, with a warp for 16 rows.

    The table's would be mostly padding there, and up to five times as slow.
    """
    side = max(16, next_power_of_two(length))
    fits = side <= _LONGEST_WHOLE and variant.parts * max(variant.qk.width, variant.v.width) <= 128
    rare = kind in ("bias_grad", "tangent") or (variant.auto and variant.parts == 2)
    return Tile(side, side, warps=side // 16, stages=1) if fits and not rare else None


def smaller(tile: Tile) -> Tile | None:
    """The next shape to try when options that the table doesn't know of take too much shared memory."""
    if tile.stages > 2:
        return tile._replace(stages=2)
    if tile.other > 32:
        return tile._replace(other=tile.other // 2)
    if tile.stages > 1:
        return tile._replace(stages=1)
    if max(tile.own, tile.other) > 16:
        return tile._replace(own=max(16, tile.own // 2), other=16, warps=4)
    return None


def _slice_of(channels: Channels, slices: int) -> Channels:
    if slices == 1:
        return channels
    return one_chunk(channels.dim, max(16, next_power_of_two(channels.dim) // slices))


def tiling_of(tile: Tile, variant: Variant) -> Tiling:
    qk_slice, v_slice = _slice_of(variant.qk, tile.slices), _slice_of(variant.v, tile.slices)
    pair_stages = tile.stages if variant.bias.present or variant.mask.present else None
    return Tiling(tile.own, tile.other, pair_stages, tile.slices, qk_slice, v_slice)
