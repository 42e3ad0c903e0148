"""The fused stages' entry points. None is differentiable, waits for the GPU or takes a tensor with no elements."""

from typing import Any

from torch import Tensor

from ..runtime.program import Tensors, run
from . import gate, projection_grad, qk

STAGES = {"projection": projection_grad.STAGE, "gate": gate.STAGE, "qk": qk.STAGE}


def forward(stage: str, operands: Tensors, settings: Any) -> list[Tensor]:
    """The outputs, followed by what the backward needs."""
    return run(STAGES[stage].forward, operands, settings)


def empty_forward(stage: str, operands: Tensors, settings: Any) -> list[Tensor]:
    """What `forward` returns, uninitialised, for fake tensors."""
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in STAGES[stage].results(operands, settings)]


def backward(stage: str, tensors: Tensors, settings: Any) -> list[Tensor]:
    """From the operands, what the forward saved and the outputs' gradients, to a gradient for each operand present."""
    return run(STAGES[stage].backward, tensors, settings)
