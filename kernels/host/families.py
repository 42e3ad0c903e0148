"""The kernel families, fastest first. Each pass of a call goes to the first that takes it."""

import warnings
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from ..arguments import Variant
from ..family import Family, Pass
from ..hopper.family import HOPPER
from ..plan import Plan
from ..portable.family import PORTABLE
from ..wide.family import WIDE

FAMILIES = (HOPPER, WIDE, PORTABLE)

_unbuildable: set[tuple[str, Pass, Variant]] = set()  # by this Triton


def refusal(family: Family, kind: Pass, plan: Plan, variant: Variant) -> str | None:
    """Why `family` doesn't run this pass, or None if it does."""
    if kind not in family.passes:
        return "it has no kernel for this pass"
    if (family.name, kind, variant) in _unbuildable:
        return f"Triton {triton.__version__} can't build its kernel"
    if reason := family.refusal(kind, plan, variant):
        return reason
    if unknown := [name for name in plan.features if name not in family.accepts]:
        return f"it doesn't implement {', '.join(unknown)}"
    return None


def first_taker(kind: Pass, plan: Plan) -> Family:
    """Under "auto" this is the family of the fp16 heads; the hi + lo ones may go to a later one."""
    for family in FAMILIES:
        if refusal(family, kind, plan, plan.variant) is None:
            return family
    raise _all_refuse(kind, plan, plan.variant)


def attend(kind: Pass, job: Any, variant: Variant) -> set[str]:
    """Add the launches of one pass to the script, and give what it returns. `job` is as in `Family.passes`.

    A family whose kernels don't fit or don't compile adds none, and the next one tries.
    """
    for family in FAMILIES:
        if refusal(family, kind, job.plan, variant) is not None:
            continue
        try:
            with job.plan.script.all_or_nothing():
                return family.passes[kind](job, variant) or set()
        except Exception as error:  # Gluon is experimental, and a new Triton may break it in any way
            if family is FAMILIES[-1] or isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
                raise
            if not isinstance(error, OutOfResources):
                _warn_of_first_failure(family, error)
                _unbuildable.add((family.name, kind, variant))
    raise _all_refuse(kind, job.plan, variant)


def _warn_of_first_failure(family: Family, error: Exception) -> None:
    if not _unbuildable:
        cause = f"{type(error).__name__}: {str(error).strip()[-200:]}"
        message = f"Triton {triton.__version__} can't build a {family.name} kernel, so a slower one runs ({cause})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _all_refuse(kind: Pass, plan: Plan, variant: Variant) -> Exception:
    reasons = "; ".join(f"{family.name}: {refusal(family, kind, plan, variant)}" for family in FAMILIES)
    return NotImplementedError(f"no kernel family takes the {kind} pass of this call ({reasons})")
