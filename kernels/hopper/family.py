"""The Hopper kernels as a family. Importing this file needs no Gluon."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from triton.runtime.errors import OutOfResources

from ..arguments import Variant
from ..family import DROPOUT, MASK_RULES, PACKING, PADDING, Backward, Family, Forward
from ..plan import SPARE_SEGMENTS, Plan
from .balance import best_splits
from .choice import refusal, tile_of
from .tiles import KEY_TILE, ROWS, Pass, smaller


@functools.cache
def _launchers() -> Any:
    return importlib.import_module(".launch", __package__)


def _launch(kind: Pass, plan: Plan, *arguments: Any) -> None:
    """With the table's tile, or the largest below it that fits in shared memory."""
    tile = tile_of(kind, plan)
    while True:
        try:
            with plan.script.all_or_nothing():
                return getattr(_launchers(), kind)(plan, tile, *arguments)
        except OutOfResources:
            tile = smaller(tile)
            if tile is None:
                raise


def _forward(job: Forward, variants: Sequence[Variant]) -> None:
    _launch("forward", job.plan, job.call, job.out, job.lse)


def _backward(job: Backward, variants: Sequence[Variant]) -> None:
    _launch("backward", job.plan, job.call, job.gradient, job.out, job.grads, job.splits)


def _bias_grad(job: Backward, variants: Sequence[Variant]) -> None:
    _launch("bias_grad", job.plan, job.call, job.gradient, job.grad_bias)


def _query_splits(plan: Plan) -> int:
    if not plan.short_keys or tile_of("backward", plan).resident:
        return 1
    if plan.variant.key_mask or plan.variant.packed:  # padding may leave each head no more than its first tile
        items = plan.heads * (plan.samples - SPARE_SEGMENTS if plan.variant.packed else plan.samples)
    else:
        items = plan.tile_count(plan.k_len, KEY_TILE)
    return best_splits(plan, items, plan.mean_q_len // ROWS, plan.most_query_splits)


HOPPER = Family(
    name="hopper",
    platform="hopper",
    accepts=MASK_RULES | PADDING | PACKING | DROPOUT | {"bias", "return_lse", "deterministic"},
    passes={"forward": _forward, "backward": _backward, "bias_grad": _bias_grad},
    refusal=refusal,
    query_splits=_query_splits,
)
