"""Checks of single arguments, for functions and modules alike."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PRECISIONS = ("auto", "fp16", "bf16", "fp32")
BACKENDS = ("auto", "flash", "portable", "reference")


def check_settings(precision: str = "auto", backend: str = "auto", deterministic: bool | None = None) -> dict[str, Any]:
    """The settings as options for `attention`. Modules call this when they are built, so that a typo shows at once."""
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKENDS)
    check_choice("deterministic", deterministic, (None, True, False))
    return {"precision": precision, "backend": backend, "deterministic": deterministic}


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        check_choice(name, flag, (False, True))


def check_share(name: str, value: Any) -> None:
    check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_positive(name: str, value: Any, advice: str = "") -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be positive{advice}, got {value}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")


def check_packing(cu_seqlens_q: object, cu_seqlens_k: object, max_seqlen_q: object, max_seqlen_k: object) -> None:
    """The part of a packed call that `check_call` can't see: missing offsets would make it a dense call."""
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if not isinstance(offsets, Tensor):
            check_tensor(name, offsets)
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not isinstance(hint, Tensor):  # `lengths.max()` is welcome, and is not waited for
            check_count(name, hint)


def check_count(name: str, value: object) -> None:
    """Raise unless `value` is None or a whole number that is not negative."""
    if value is None:
        return
    if not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer or None, got {value!r}")
    if value < 0:
        raise ValueError(f"{name} must be at least 0, or None for no bound, got {value}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, Tensor) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_number(name: str, value: object) -> None:
    number: Any = value
    # True is a flag out of place. False is not, as in `dropout_p=self.training and 0.1`.
    if value is True or not isinstance(value, (float, int, Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
