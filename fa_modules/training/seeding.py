"""Random numbers as a function of their place in the run, so that no generator state has to be stored."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch

CPU = torch.device("cpu")


def derive_seed(*place: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "little")


def reseed(device: torch.device, *place: int | str) -> None:
    """Seed the global generators of the CPU and of `device`. It runs every step, and torch.manual_seed is slow."""
    seed = derive_seed(*place)
    random.seed(seed)  # users' augmentations draw from these two as well
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(device: torch.device, *place: int | str) -> Iterator[None]:
    """Like `reseed`, but put the generators back afterwards."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            reseed(device, *place)
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def permutation(size: int, *place: int | str) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(*place)))
