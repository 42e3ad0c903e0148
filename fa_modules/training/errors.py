"""The errors that the command line prints without a traceback."""

import math
import os
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A setting or a file that the user has to mend."""


class NonFiniteError(FloatingPointError):
    """Training has diverged."""


class DiskFullError(OSError):
    """The run's folder has no room for what it must write."""


def require(holds: bool, key: str, expected: str, got: Any) -> None:
    if not holds:
        raise InputError(f"{key}: expected {expected}, got {got!r}")


def require_int(key: str, value: Any, minimum: int = 1, *, optional: bool = False) -> None:
    holds = (optional and value is None) or (type(value) is int and value >= minimum)
    require(holds, key, f"a whole number of at least {minimum}" + " or null" * optional, value)


def require_number(key: str, value: Any, below: float = math.inf, *, optional: bool = False) -> None:
    holds = (optional and value is None) or (type(value) in (int, float) and 0 <= value < below)
    expected = "a number of at least 0" + f" and below {below}" * math.isfinite(below) + " or null" * optional
    require(holds, key, expected, value)


def require_choice(key: str, value: Any, choices: Collection[Any]) -> None:
    names = (str(choice).lower() if choice is not None else "null" for choice in choices)
    require(value in tuple(choices), key, f"one of {', '.join(names)}", value)


@contextmanager
def blaming(culprit: str | Callable[[], str]) -> Iterator[None]:
    """Around the user's own code: one line that says what was called, what went wrong, and where."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{culprit() if callable(culprit) else culprit}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    libraries = ("site-packages", "dist-packages", "fa_modules", "<frozen", os.path.dirname(os.__file__))
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    place = f" (at {users[-1].filename}, line {users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}"


def is_out_of_memory(error: BaseException) -> bool:
    """By name, since the command line imports this module long before PyTorch."""
    return type(error).__name__ in ("OutOfMemoryError", "MemoryError") or "DefaultCPUAllocator" in str(error)


def listing(lines: Sequence[str], most: int = 20) -> str:
    """Indented lines to follow a colon, cut short where there are many."""
    shown = [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else lines
    return "".join(f"\n  {line}" for line in shown)
