"""The Hopper kernels' tile table. Importing this file needs no Gluon."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..arguments import Variant
from ..hardware import SHARED_MEMORY

Pass = Literal["forward", "backward", "bias_grad"]
TABLE_PATH = Path(__file__).with_name("tiles.json")
ROWS = 64  # of the matmuls of one warpgroup
KEY_TILE = 2 * ROWS  # of the backward kernels
REGISTER_FILE = 512  # registers for each of the 128 threads that a warpgroup has
_SMALL_BUFFERS = 10_000  # bytes of a backward kernel, for its vectors and for transposing its results
_RESERVED_BYTES = 1024  # of shared memory, by CUDA for each program


class QueryTile(NamedTuple):
    """Of the kernels in which a program owns queries: the forward, and dq's pass."""

    groups: int  # warpgroups of 64 queries
    keys: int  # in a step
    stages: int
    q_stages: int
    occupancy: int = 1  # programs to a processor


class KeyTile(NamedTuple):
    """Of the kernels in which a program owns keys."""

    stages: int
    key_stages: int
    keys_in_registers: int
    early_values: int  # whether dV starts before dS is known, which takes more registers
    lag: int = 0  # 1 makes dq a step late, which pays where the two warpgroups' shares of it are unequal
    resident: int = 0  # the most queries whose dq is summed in shared memory; 0 sums it in global memory
    score_stages: int = 2  # of dS, on its way to dq


class TwoPassTiles(NamedTuple):
    queries: QueryTile
    keys: KeyTile


class BiasGradTile(NamedTuple):
    stages: int


TILE_TYPES: dict[str, Any] = {
    "forward": QueryTile,
    "backward": KeyTile,
    "query_grad": QueryTile,
    "key_grad": KeyTile,
    "bias_grad": BiasGradTile,
}


class Registers(NamedTuple):
    """For each thread."""

    at_launch: int
    computing: int
    loading: int


def registers(groups: int, occupancy: int = 1) -> Registers:
    """The loading warp is launched as a whole warpgroup, and hands most of its share to the others."""
    at_launch = REGISTER_FILE // occupancy // (groups + 1) // 8 * 8
    computing = (at_launch * (groups + 1) - 24) // groups // 8 * 8
    return Registers(at_launch, computing, at_launch * (groups + 1) - computing * groups)


@functools.cache
def table() -> dict[str, dict[str, dict[str, list[int] | None]]]:
    """Laid out like the portable table. Where an entry is null or missing, the portable kernel runs."""
    return json.loads(TABLE_PATH.read_text())


def tile_for(kind: str, variant: Variant, traits: Sequence[str] = ()) -> Any | None:
    """`traits` name rows to prefer to the plain one. A bias takes shared memory, so it has rows of its own."""
    rows = table()["sm90"]
    plain = f"{kind} pairs" if variant.bias.present else kind
    dim = max(variant.qk.dim, variant.v.dim)
    names = [*(f"{plain} {trait}" for trait in traits), plain]
    tile = next((tile for name in names for widest, tile in rows.get(name, {}).items() if dim <= int(widest)), None)
    return None if tile is None else TILE_TYPES[kind](*tile)


def smaller(tile: Any) -> Any | None:
    """The tile to try when one takes too much shared memory."""
    if isinstance(tile, TwoPassTiles):
        both = TwoPassTiles(*(smaller(one) or one for one in tile))  # type: ignore[arg-type]
        return None if both == tile else both
    if isinstance(tile, KeyTile) and tile.score_stages > 2:
        return tile._replace(score_stages=2)
    return tile._replace(stages=tile.stages - 1) if tile.stages > 2 else None


def fitted(tile: Any, variant: Variant, bias_itemsize: int, q_len: int) -> Any:
    """Make room for a bias, from resident rows that the call leaves empty and then from stages. None if that fails."""
    if isinstance(tile, KeyTile) and not _fits(tile, variant, bias_itemsize) and q_len <= tile.resident - KEY_TILE:
        tile = tile._replace(resident=tile.resident - KEY_TILE)
    while tile and not _fits(tile, variant, bias_itemsize):
        tile = smaller(tile)
    return tile


def _fits(tile: Any, variant: Variant, bias_itemsize: int) -> bool:
    """Counts the large buffers alone, so the compiler may still refuse a tile."""
    query, token = 2 * variant.qk.width, 2 * (variant.qk.width + variant.v.width)
    if isinstance(tile, QueryTile):
        rows = tile.groups * ROWS
        size = tile.q_stages * rows * query + tile.stages * tile.keys * (token + rows * bias_itemsize)
        return tile.occupancy * (size + _RESERVED_BYTES) <= SHARED_MEMORY[90] + _RESERVED_BYTES
    if isinstance(tile, KeyTile):
        of_keys = KEY_TILE * (token + query + tile.score_stages * 2 * ROWS)  # k and v, centred k, and dS
        of_queries = tile.stages * ROWS * (token + KEY_TILE * bias_itemsize) + max(tile.resident, ROWS) * 2 * query
        return of_keys + of_queries + _SMALL_BUFFERS <= SHARED_MEMORY[90]
    return True
