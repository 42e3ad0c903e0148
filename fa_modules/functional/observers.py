"""Lets tools inside this package, such as `audit`, see every attention call that a model makes. Not public."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from fa_modules.backends.dispatch import Decision
from fa_modules.core.problem import Inputs, Request


class FinishedCall(NamedTuple):
    """One finished call, in the `[*batch, length, heads, dim]` layout whichever function it came through.

    The tensors are still part of the autograd graph, so a hook on `out` receives the incoming gradient.
    `functional.run(call.inputs._replace(...), call.request._replace(...))` repeats the call with changes, and
    `explanation.describe(call.inputs, call.plan)` says how it ran.
    """

    inputs: Inputs
    request: Request
    plan: Decision
    out: Tensor
    lse: Tensor | None


active: list[Callable[[FinishedCall], None]] = []


@contextlib.contextmanager
def observe(observer: Callable[[FinishedCall], None]) -> Iterator[None]:
    """FinishedCall `observer` after each attention call: on any thread, and again when checkpointing recomputes one.

    Compiled code is not seen; run it under `torch.compiler.set_stance("force_eager")`.
    An observer also sees the calls that it makes itself.
    """
    active.append(observer)
    try:
        yield
    finally:
        active.remove(observer)
