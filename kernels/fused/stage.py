"""What each fused stage of a block offers to autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.program import Routine, Tensors
from ..runtime.script import Script

Layouts = list[tuple[tuple[int, ...], torch.dtype]]


class Stage(NamedTuple):
    """A stage's operands are its inputs and parameters, None where absent. The last one has no gradient."""

    forward: Routine  # from the operands, to the outputs and then what the backward needs
    backward: Routine  # from the operands, those saved tensors and the outputs' gradients, to the operands' gradients
    results: Callable[[Tensors, Any], Layouts]  # of the forward; sizes may be symbolic


def new_gradients(script: Script, operands: Sequence[Any]) -> list[Any]:
    """The results of a backward, with None in place of each absent operand."""
    return [x if x is None else script.result(x.shape, x.dtype) for x in operands]
