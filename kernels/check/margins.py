"""Errors that are not many and independent: how to tell, and the margins that they get.

docs/precision.md says how the margins were set. All are on variances.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cast.summary import Summary

ROUNDING = tl.constexpr(2.1e-4)  # the root mean square of fp16's relative error
ALIKE = tl.constexpr(2.0)  # equal values or weights round alike
ALIKE_IN_DV = tl.constexpr(16.0)  # a key's weights may round alike in all rows, and dv has room to spare
LONE_ERROR = tl.constexpr(8.0)  # an error that stands alone may be three times its typical size
LONE_SCORE = tl.constexpr(40.0)  # so may the difference of two scores, each with half of dk
FEW_KEYS = tl.constexpr(16.0)  # up to this many errors may be unlucky together
REPEATS_BY_CHANCE = tl.constexpr(1.5)  # what `repeats` may measure in rows that all differ
FLAT_SCORES = tl.constexpr(1e-3)  # the variance of scores of about 0.02, whose weights are nearly equal
FLAT_COPIES = tl.constexpr(128.0)  # so many of them may err as one
LONGEST_SCORE = tl.constexpr(2.25)  # that of the longest q and k is seldom the one that counts


class Attended(NamedTuple):
    """The keys that get the weight; see `key_grads`."""

    k_square: tl.tensor
    v_square: tl.tensor
    k_v_square: tl.tensor  # the mean of their product, which is larger where one token is long in both
    long_k_square: tl.tensor  # the mean in which long keys count for more, as they do in dq
    dk_concentration: tl.tensor  # one over the number of keys that make up dk
    dq_concentration: tl.tensor  # the same for dq


class Tally(NamedTuple):
    """A running sum of the rows' variances."""

    variances: tl.tensor
    squares: tl.tensor  # of the errors that make them up, which tells whether they are few


@triton.jit
def ratio(part: tl.tensor, whole: tl.tensor) -> tl.tensor:
    return tl.sum(part, 0) / tl.maximum(tl.sum(whole, 0), 1e-30)


@triton.jit
def new_tally(ROWS: tl.constexpr) -> Tally:
    return Tally(tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32))


@triton.jit
def add_rows(tally: Tally, variances: tl.tensor, share: tl.tensor) -> Tally:
    """`share` is the part of a row's variance that one key may make."""
    return Tally(tally.variances + variances, tally.squares + variances * variances * share)


@triton.jit
def norm_of(tally: Tally) -> tl.tensor:
    return tl.sqrt(tl.sum(tally.variances, 0) + ratio(tally.squares, tally.variances) * LONE_ERROR) * ROUNDING


@triton.jit
def repeats(x: Summary) -> tl.tensor:
    """How many other rows equal a row, on average. Equal rows round alike, so their errors stay in the mean."""
    copies = x.shared_error * x.count / tl.maximum(tl.sum(x.squares, 0) * (ROUNDING * ROUNDING), 1e-30)
    return tl.maximum(copies - REPEATS_BY_CHANCE, 0.0)


@triton.jit
def few_copies(x: Summary, concentration: tl.tensor) -> tl.tensor:
    """Near 1 if the rows that count, whose number is one over the `concentration`, are copies of only a few."""
    return tl.minimum(concentration * (1.0 + repeats(x)) * FEW_KEYS, 1.0)


@triton.jit
def fewness(grad: Summary, v: Summary, attended: Attended) -> tl.tensor:
    """Near 1 if the rounding of v makes only a few errors in dP.

    That takes few distinct keys with weight, and one error for each: one channel counts, or the queries' dO are alike.
    """
    terms = grad.squares * v.squares
    shares, alike = terms / tl.maximum(tl.sum(terms, 0), 1e-30), 1.0 - ratio(grad.variances * v.squares, terms)
    repeated = tl.minimum(repeats(grad) * LONE_ERROR / tl.maximum(grad.count, 1.0), 1.0)
    per_key = tl.maximum(tl.maximum(tl.sum(shares * shares, 0), alike * alike * alike * alike), repeated)
    return per_key * few_copies(v, tl.maximum(attended.dk_concentration, attended.dq_concentration))


@triton.jit
def flatness(score_variance: tl.tensor) -> tl.tensor:
    """Near 1 if a row's scores are so small that its weights round alike."""
    return FLAT_SCORES / (FLAT_SCORES + score_variance)
