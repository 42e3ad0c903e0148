"""Masks that follow from positions alone: the sliding window, of which the causal mask is a case.

Every kernel family asks this file, so a rule that is added here reaches them all. `allows` is the rule itself, and
`reach` says what follows from it for a whole tile, so that kernels skip hidden tiles and mask only the partial ones.
`diagonal` is the position of the key that faces query 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fa_modules.core.problem import UNBOUNDED, Options

from ..arguments import ALIGNMENT, read_size

_FAR = 2**26  # a window that hides nothing; times ALIGNMENT it is still an int32, as every other window is


class MaskRules(NamedTuple):
    """The fields of `Options` that the rules read, under the same names. Each is multiplied by ALIGNMENT."""

    window_left: int
    window_right: int
    bottom_right: int


def hides_pairs(options: Options) -> bool:
    """Becomes `Variant.window`. Where it is false, kernels are compiled without `allows` and `reach`."""
    return options.window_left != UNBOUNDED or options.window_right != UNBOUNDED


def mask_rules(options: Options, q_len: int, k_len: int) -> MaskRules:
    def side(width: int) -> int:
        return max(_FAR, q_len + k_len) if width == UNBOUNDED else min(width, q_len + k_len)

    rules = MaskRules(side(options.window_left), side(options.window_right), options.bottom_right)
    return MaskRules(*(value * ALIGNMENT for value in rules))


@triton.jit
def read_rules(rules: MaskRules) -> MaskRules:
    return MaskRules(read_size(rules.window_left), read_size(rules.window_right), read_size(rules.bottom_right))


@triton.jit
def allows(rules: MaskRules, diagonal: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Whether the queries at `rows` see the keys at `columns`."""
    into_window = (columns - (rows + diagonal - rules.window_left)).to(tl.uint32)  # one comparison for both sides
    return into_window <= tl.cast(rules.window_left + rules.window_right, tl.uint32)


@triton.jit
def reach(rules: MaskRules, diagonal: tl.tensor, tile: tl.tuple, other: tl.tuple, OF_KEYS: tl.constexpr) -> tl.tuple:
    """For a `tile` of queries, or of keys if `OF_KEYS`, two parts of the `other` side. All are ranges [start, end).

    The first must hold every position that some token of the tile sees. All tokens must see the whole of the second.
    """
    back = rules.window_right + diagonal if OF_KEYS else rules.window_left - diagonal
    ahead = rules.window_left - diagonal if OF_KEYS else rules.window_right + diagonal
    low, high = tl.maximum(other[0], tile[0] - back), tl.minimum(other[1], tile[1] + ahead)
    solid_start, solid_end = tl.maximum(other[0], tile[1] - 1 - back), tl.minimum(other[1], tile[0] + 1 + ahead)
    return low, high, solid_start, solid_end
