"""A workload on a device: its masks, and its random inputs."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fa_modules.bench.workloads import Workload

# Takes q, k and v as `[batch, length, heads, head_dim]`, then the pair bias if the workload has one.
Attend = Callable[..., Tensor]
TILES_REACH = 6  # rows and columns


class Draw(NamedTuple):
    leaves: list[Tensor]  # the arguments of an `Attend`
    grad_out: Tensor


@dataclass(frozen=True)
class Problem:
    """All that a contender may know before its timed call."""

    workload: Workload
    dtype: torch.dtype
    device: torch.device
    key_mask: Tensor | None

    @property
    def has_pattern(self) -> bool:
        """Whether positions hide keys in some other way than by the causal mask."""
        return self.workload.window is not None or self.workload.pattern is not None

    def sees(self, row: Tensor, column: Tensor) -> Tensor:
        """Whether a query's position lets it see a key's. Only for workloads that are causal or have a pattern."""
        workload, span = self.workload, self.workload.span or 1
        rules = []
        if workload.causal:
            rules.append(column <= row)
        if workload.window is not None:
            rules.append(column >= row - workload.window)
        if workload.pattern == "frames":
            rules.append(column // span <= row // span)
        if workload.pattern == "documents":
            rules.append(column // span == row // span)
        if workload.pattern == "tiles":
            rules.append((row // span - column // span).abs() <= TILES_REACH)
            rules.append((row % span - column % span).abs() <= TILES_REACH)
        return functools.reduce(operator.and_, rules)

    def position_mask(self, rows: slice = slice(None)) -> Tensor:
        """`sees` as a dense `[1, 1, rows, k_len]`."""
        lengths = (self.workload.q_len, self.workload.k_len)
        queries, keys = (torch.arange(length, device=self.device, dtype=torch.int32) for length in lengths)
        return self.sees(queries[rows, None], keys)[None, None]

    def visible(self, rows: slice = slice(None)) -> Tensor | None:
        """Every mask in one, which broadcasts to `[batch, heads, rows, k_len]`."""
        padding = None if self.key_mask is None else self.key_mask[:, None, None, :]
        if not (self.workload.causal or self.has_pattern):
            return padding
        return self.position_mask(rows) if padding is None else padding & self.position_mask(rows)

    def draw(self) -> Draw:
        """Unit Gaussian inputs, the same for every contender."""
        workload, generator = self.workload, torch.Generator(self.device).manual_seed(0)
        queries = (workload.batch, workload.q_len, workload.heads, workload.head_dim)
        keys = (workload.batch, workload.k_len, workload.kv_heads or workload.heads, workload.head_dim)
        bias = [(1, workload.heads, workload.q_len, workload.k_len)] if workload.pair_bias else []
        grad_out, *leaves = (
            torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype)
            for shape in (queries, queries, keys, keys, *bias)
        )
        return Draw([leaf.requires_grad_() for leaf in leaves], grad_out)


def make_problem(workload: Workload, dtype: torch.dtype, device: torch.device) -> Problem:
    key_mask = None
    if workload.min_valid is not None:
        valid = torch.linspace(workload.min_valid, 1, workload.batch, device=device) * workload.k_len
        key_mask = torch.arange(workload.k_len, device=device) < valid.round().clamp(min=1)[:, None]
    return Problem(workload, dtype, device, key_mask)
