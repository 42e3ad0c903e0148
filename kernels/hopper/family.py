"""The Hopper kernels as a family. Importing this file needs no Gluon."""

import functools
import importlib
from typing import Any

from triton.runtime.errors import OutOfResources

from ..arguments import Variant
from ..family import DROPOUT, MASK_RULES, PACKING, PADDING, Backward, Family, Forward
from .choice import refusal, tile_of
from .tiles import Pass, smaller


@functools.cache
def _launchers() -> Any:
    return importlib.import_module(".launch", __package__)


def _launch(kind: Pass, job: Forward | Backward, variant: Variant) -> set[str] | None:
    """With the table's tile, or the largest below it that fits in shared memory."""
    tile = tile_of(kind, job.plan)
    while True:
        try:
            with job.plan.script.all_or_nothing():
                return getattr(_launchers(), kind)(job, tile)
        except OutOfResources:
            tile = smaller(tile)
            if tile is None:
                raise


HOPPER = Family(
    name="hopper",
    platform="hopper",
    accepts=MASK_RULES | PADDING | PACKING | DROPOUT | {"bias", "sparse_mask", "return_lse", "deterministic"},
    passes={
        "forward": functools.partial(_launch, "forward"),
        "backward": functools.partial(_launch, "backward"),
        "bias_grad": functools.partial(_launch, "bias_grad"),
    },
    refusal=refusal,
)
