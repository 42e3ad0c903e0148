"""The shapes that are timed, and the file that lists them."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("workloads.json")
PATTERNS = ("frames", "tiles", "documents")


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    batch: int
    heads: int
    q_len: int
    k_len: int
    head_dim: int
    causal: bool = False
    dropout: float = 0.0
    min_valid: float | None = None  # keys are right-padded, to lengths spread evenly from this share to all
    pair_bias: bool = False  # a trainable [1, heads, q_len, k_len]
    kv_heads: int | None = None  # fewer than `heads` gives grouped-query attention
    window: int | None = None  # how many keys behind its own position a query sees
    pattern: str | None = None  # one of PATTERNS; `Problem.sees` defines them
    span: int | None = None  # the tokens in a frame, a document, or a row of the grid
    deterministic: bool = False  # every contender must give the same gradients twice

    @property
    def group_size(self) -> int:
        """How many query heads share a key head."""
        return self.heads // (self.kv_heads or self.heads)

    def tiny(self) -> "Workload":
        sizes: dict[str, Any] = {"batch": 2, "heads": 2, "q_len": 32, "k_len": 32, "head_dim": 16}
        optional = {"kv_heads": 1, "window": 8, "span": 4}
        sizes |= {key: size for key, size in optional.items() if getattr(self, key) is not None}
        return dataclasses.replace(self, **sizes)


def load_workloads(path: Path = BUILT_IN) -> list[Workload]:
    try:
        entries = json.loads(path.read_bytes(), parse_float=_number)  # from bytes, JSON finds the encoding and BOM
        if not isinstance(entries, list) or not entries:
            raise ValueError(f"got {entries!r:.60}")
        workloads = [_checked(entry, number) for number, entry in enumerate(entries, 1)]
        names = [workload.name for workload in workloads]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are named {repeated!r}")  # results are matched by name
    except ValueError as error:
        raise ValueError(f"{path}: expected a JSON list of workloads like {BUILT_IN.name}, but {error}") from error
    return workloads


def _number(text: str) -> int | float:
    """Spreadsheets and pandas write 8 as 8.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _checked(entry: Any, number: int) -> Workload:
    try:
        workload = Workload(**entry)
    except TypeError as error:
        raise ValueError(f"in workload {number}: {error}") from None
    for key, value in vars(workload).items():
        is_share = type(value) in (int, float) and 0 <= value <= 1
        if key in ("name", "group"):
            holds, expected = isinstance(value, str) and bool(value), "a name"
        elif key in ("causal", "pair_bias", "deterministic"):
            holds, expected = isinstance(value, bool), "true or false"
        elif key == "dropout":
            holds, expected = is_share and value < 1, "a number from 0 to below 1"
        elif key == "min_valid":
            holds, expected = is_share or value is None, "a number from 0 to 1, or null"
        elif key == "pattern":
            holds, expected = value is None or value in PATTERNS, f"one of {', '.join(PATTERNS)}, or null"
        elif key == "window":
            holds, expected = value is None or (type(value) is int and value >= 0), "a whole number, or null"
        elif key in ("kv_heads", "span") and value is None:
            continue
        else:
            holds, expected = type(value) is int and value > 0, "a whole number above 0"
        if not holds:
            raise ValueError(f"{key} of workload {number} is {value!r}, not {expected}")
    if workload.heads % (workload.kv_heads or 1):
        raise ValueError(f"kv_heads of workload {number} is {workload.kv_heads}, which does not divide its heads")
    if (workload.pattern is None) != (workload.span is None):
        raise ValueError(f"workload {number} has only one of pattern and span, which go together")
    return dataclasses.replace(workload, dropout=float(workload.dropout))
