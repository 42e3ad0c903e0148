"""Tile sizes of the fused kernels."""

from typing import NamedTuple

import torch

from fa_modules.core.stages import MOST_CHANNELS

from ..arguments import next_power_of_two
from ..hardware import gpu_of

_REGISTERS = 65536  # of a multiprocessor


class FusedTile(NamedTuple):
    tokens: int
    features: int  # of a projection, in one step or one program
    warps: int
    stages: int
    occupancy: int = 1  # programs to a multiprocessor
    channels: int = MOST_CHANNELS  # in one accumulator

    @property
    def options(self) -> dict[str, int]:
        """Of the launch. Registers are capped so that `occupancy` programs do fit."""
        registers = _REGISTERS // (self.occupancy * self.warps * 32) // 8 * 8
        return {"num_warps": self.warps} | ({"maxnreg": registers} if registers < 256 else {})


# By kernel, then by the most channels that the entry serves.
_HOPPER = {
    "project": {128: FusedTile(64, 64, 4, 3, 3), 256: FusedTile(128, 64, 8, 3)},
    "input_grad": {128: FusedTile(64, 32, 4, 4, 3), 256: FusedTile(128, 64, 8, 4, channels=64)},
    "weight_grad": {128: FusedTile(64, 128, 4, 3, 2), 256: FusedTile(32, 128, 8, 6)},
    "gate": {128: FusedTile(64, 64, 4, 2, 3), 256: FusedTile(64, 32, 4, 3, 2)},
    "gate_grad": {128: FusedTile(64, 64, 8, 3, 2), 256: FusedTile(64, 64, 8, 3)},
}
# These fit the 99 KB of shared memory that every supported GPU has.
_SMALL = {
    "project": {128: FusedTile(64, 64, 4, 2), 256: FusedTile(64, 32, 4, 2)},
    "input_grad": {128: FusedTile(64, 32, 4, 3), 256: FusedTile(64, 32, 8, 3, channels=128)},
    "weight_grad": {128: FusedTile(32, 128, 4, 3, 2), 256: FusedTile(32, 64, 4, 3)},
    "gate": {128: FusedTile(64, 32, 4, 3), 256: FusedTile(64, 32, 8, 3)},
    "gate_grad": {128: FusedTile(32, 64, 4, 2, 2), 256: FusedTile(32, 64, 8, 2)},
}


def padded(size: int) -> int:
    """The side of the smallest tile that holds `size` and that tensor cores take."""
    return max(16, next_power_of_two(size))


def tile_for(kernel: str, device: torch.device, channels: int, features: int) -> FusedTile:
    table = _HOPPER if gpu_of(device).capability == 90 else _SMALL
    tile = next(tile for most, tile in table[kernel].items() if channels <= most)
    return tile._replace(features=min(tile.features, padded(features)), channels=min(tile.channels, padded(channels)))


def walkers(device: torch.device, tile: FusedTile, tokens: int, jobs: int) -> int:
    """Among how many programs to divide the tokens, so that `jobs` such sets of programs fill the GPU once."""
    slots = gpu_of(device).processors * tile.occupancy
    return max(1, min(slots // jobs, -(-tokens // tile.tokens)))
