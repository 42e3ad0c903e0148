"""The measure of error that the audit, the doctor and the benchmark report."""

import torch
from torch import Tensor


def relative_error(actual: Tensor, exact: Tensor, norm: float | None = None) -> float:
    """‖actual − exact‖ / ‖exact‖, or over `norm`. It is inf, never NaN, where either is not finite."""
    actual, exact = actual.detach().double(), exact.detach().double()
    difference = (actual - exact).norm()
    if difference == 0:
        return 0.0
    return (difference / (exact.norm() if norm is None else norm)).nan_to_num(torch.inf, torch.inf).item()
