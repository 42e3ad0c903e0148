"""The size of the rounding errors in one head's results, as norms in true values.

Each result is a sum over pairs of a query and a key. Independent errors add up in squares, so a row's variance is that
of one term times its sum of squared weights, which its largest weight bounds. Variances count in units of ROUNDING²,
and are relative to the operands' longest rows; see `Summary`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Call
from ..cast.summary import Summary, load_row_squares, load_summary
from ..parts.rows import lse_offset, row_offset
from ..parts.scales import Gradient, Tangents, gradient_scales, longest_row
from ..parts.sequences import SeqInfo
from .margins import (
    ALIKE,
    ALIKE_IN_DV,
    FLAT_COPIES,
    LONE_ERROR,
    LONE_SCORE,
    LONGEST_SCORE,
    ROUNDING,
    Attended,
    add_rows,
    few_copies,
    fewness,
    flatness,
    new_tally,
    norm_of,
    ratio,
    repeats,
)

TRUNCATION = tl.constexpr(6.4e-9)  # the share that tensor cores cut off a sum, for each of its terms; measured on sm90
FP32_ROUNDING = tl.constexpr(1e-5)  # as a variance: what is left of dP - delta where one key has all the weight


class RowWeights(NamedTuple):
    """Of some queries. All are 0 for one that sees nothing."""

    largest: tl.tensor  # weight; it bounds the sum of the squared weights
    contested: tl.tensor  # the same for errors that move weight between keys, which vanish where one key has it all
    q_square: tl.tensor
    score_variance: tl.tensor  # against the longest key


class GradientNoise(NamedTuple):
    logits: tl.tensor
    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    k_per_v: tl.tensor  # errors of dk that all queries share, for each unit of dv's norm
    relative: tl.tensor  # what the scores' errors make of any gradient, however large it is


@triton.jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Adds independent errors. Their squares might leave the range of fp32."""
    total = x + y
    x, y = x / total, y / total
    return tl.where(total == 0, 0.0, total * tl.sqrt(x * x + y * y))


@triton.jit
def _pairing(left: Summary, right: Summary) -> tl.tensor:
    """The sum of the squared terms of a dot product between unit rows. It is large if both stress the same channels."""
    return ratio(left.squares * right.squares, left.squares * tl.sum(right.squares, 0))


@triton.jit
def _spread(call: Call, v: Summary, stress: tl.tensor) -> tl.tensor:
    """The share of v's square by which its rows differ, with a `stress` on each channel. Dropout makes all differ."""
    return tl.minimum(ratio(stress * v.variances, stress * v.squares) + (1.0 - call.keep_rate), 1.0)


@triton.jit
def _score_variance(call: Call, q: Summary, k: Summary) -> tl.tensor:
    """For the longest q and k. Each term of their product has two rounded factors."""
    size = q.longest * k.longest * call.softmax_scale
    return 2.0 * size * size * _pairing(q, k)


@triton.jit
def _truncation(seq: SeqInfo, OF_KEYS: tl.constexpr) -> tl.tensor:
    """As a variance, the relative error of a sum over the keys or the queries."""
    span = seq.keys if OF_KEYS else seq.queries
    terms = tl.minimum(span.end - span.first, seq.sizes.rules.window_left + seq.sizes.rules.window_right)
    error = terms.to(tl.float32) * (TRUNCATION / ROUNDING)
    return error * error


@triton.jit
def _mean_variance(x: Summary, truncation: tl.tensor) -> tl.tensor:
    """The error of the plain mean of a head's rows that no number of them averages away."""
    return x.shared_error / (ROUNDING * ROUNDING) + truncation * x.partial_sum


@triton.jit
def _load_rows(call: Call, seq: SeqInfo, rows: tl.tensor, q: Summary, score: tl.tensor, V: tl.constexpr) -> RowWeights:
    """`score` is the `_score_variance`."""
    largest = tl.load(call.largest_weights + row_offset(seq, 1, V) + rows, mask=rows < seq.queries.length, other=0.0)
    contested = largest * (1.0 - largest) * (1.0 - largest) * (1.0 + 3.0 * largest)
    q_square = tl.where(largest > 0, load_row_squares(call.q, q, seq, rows, False), 0.0)
    return RowWeights(largest / call.keep_rate, contested / call.keep_rate, q_square, q_square * score)


@triton.jit
def _summaries(call: Call, seq: SeqInfo, V: tl.constexpr) -> tl.tuple:
    q, k = load_summary(call.q, seq, V.qk.dim, False, V), load_summary(call.k, seq, V.qk.dim, True, V)
    return q, k, load_summary(call.v, seq, V.v.dim, True, V)


@triton.jit
def output_noise(call: Call, seq: SeqInfo, ROWS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Also the relative error that any result may have, however large it is: a score's, and that of a long sum."""
    q, k, v = _summaries(call, seq, V)
    score, spread, truncation = _score_variance(call, q, k), _spread(call, v, 1.0), _truncation(seq, True)
    query_copies, of_out = 1.0 + repeats(q), new_tally(ROWS)
    for start in range(0, seq.queries.length, ROWS):
        row = _load_rows(call, seq, start + tl.arange(0, ROWS), q, score, V)
        variances = (row.largest + row.contested) * ALIKE + row.contested * row.score_variance * spread
        variances += row.largest * flatness(row.score_variance) * FLAT_COPIES + _mean_variance(v, truncation)
        of_out = add_rows(of_out, tl.where(row.largest > 0, variances, 0.0), row.largest * query_copies)
    relative = tl.sqrt(score * LONGEST_SCORE + truncation + _truncation(seq, False)) * ROUNDING
    return norm_of(of_out) * v.longest, relative


@triton.jit
def _weights_variance(row: RowWeights, query_copies: tl.tensor) -> tl.tensor:
    """Of a row's weights, as dv sums them over the queries. Copies of a query err as one."""
    variance = 2.0 * row.largest * (tl.sqrt(row.largest) * ALIKE_IN_DV + ALIKE)
    variance += row.contested * row.score_variance * (1.0 + row.largest * ALIKE_IN_DV)
    return variance * query_copies + row.largest * flatness(row.score_variance) * FLAT_COPIES


@triton.jit
def _key_square_in_dq(k: Summary, attended: Attended) -> tl.tensor:
    """If very few keys make up dq, they may well be what the rows with the largest weights attend to."""
    of_few = attended.long_k_square * few_copies(k, attended.dq_concentration / 4.0)
    return tl.maximum(tl.maximum(attended.k_square, attended.k_v_square / attended.v_square), of_few)


@triton.jit
def gradient_noise(
    call: Call, gradient: Gradient, attended: Attended, seq: SeqInfo, ROWS: tl.constexpr, V: tl.constexpr
) -> GradientNoise:
    """dS is counted on the scale of `Gradient.delta`."""
    q, k, v = _summaries(call, seq, V)
    grad = load_summary(gradient.out, seq, V.v.dim, False, V)
    scales = gradient_scales(call, gradient, seq, V)
    longest_dp = longest_row(gradient.out, seq, False, V) * longest_row(call.v, seq, True, V) * scales.gain
    dp_terms = longest_dp * longest_dp * attended.v_square * _pairing(grad, v)
    score, spread = _score_variance(call, q, k) * attended.k_square, _spread(call, v, grad.squares)
    luck, truncation = 1.0 + fewness(grad, v, attended) * LONE_ERROR, _truncation(seq, True)
    key_copies, query_copies = 1.0 + repeats(k) + repeats(v), 1.0 + repeats(q)
    k_square_in_dq = _key_square_in_dq(k, attended)
    mean_key = tl.sum(k.squares - k.variances, 0) / k_square_in_dq
    queries = (seq.queries.end - seq.queries.first).to(tl.float32)

    of_logits, of_q, of_k, of_v = new_tally(ROWS), new_tally(ROWS), new_tally(ROWS), new_tally(ROWS)
    zeros = tl.zeros([ROWS], tl.float32)
    shared_by_queries, grad_v_terms, scores_in_k, largest_weights = zeros, zeros, zeros, zeros
    for start in range(0, seq.queries.length, ROWS):
        rows = start + tl.arange(0, ROWS)
        row = _load_rows(call, seq, rows, q, score, V)
        grad_square = load_row_squares(gradient.out, grad, seq, rows, False)
        delta = tl.load(gradient.delta + row_offset(seq, 1, V) + rows, mask=row.largest > 0, other=0.0)
        dp_square, delta_square = grad_square * dp_terms, delta * delta

        # Rounding v leaves errors the size of dP's terms, and rounding P of dP itself. The rest scale with dP - delta.
        from_v = row.contested * dp_square * luck
        # A sum that one key fills from the start loses more to truncation than one that grows.
        from_long_sum = truncation * delta_square * (1.0 + 8.0 * row.largest * row.largest)
        logits = (from_v + row.contested * delta_square * ALIKE) * ALIKE
        logits += row.contested * dp_square * spread * (3.0 + row.score_variance)
        logits += row.largest * (from_long_sum + (dp_square + delta_square) * FP32_ROUNDING)
        if V.lse:
            grad_lse = tl.load(gradient.lse + lse_offset(seq) + rows, mask=row.largest > 0, other=0.0) * scales.from_lse
            logits += grad_lse * grad_lse * (2.0 * row.largest + row.contested * row.score_variance)
        of_logits = add_rows(of_logits, logits, row.largest)
        # In dq's sum, the copies of a key err as one key with all their weight, of which at most half is contested.
        together = tl.minimum(key_copies, tl.maximum(0.5 / tl.maximum(row.contested, 1e-30), 1.0))
        one_keys_share = tl.maximum(row.largest, attended.dq_concentration * ALIKE)
        # Weights that round alike scale delta, and that error reaches dq through what is left of the mean key.
        from_flat = flatness(row.score_variance) * delta_square * mean_key * ALIKE
        of_q = add_rows(of_q, logits * together + from_long_sum + from_flat, one_keys_share)
        of_k = add_rows(of_k, logits * row.q_square * query_copies, row.largest)
        of_v = add_rows(of_v, grad_square * _weights_variance(row, query_copies), row.largest)
        shared_by_queries += (from_v + row.largest * from_long_sum) * row.q_square
        grad_v_terms += grad_square * row.largest
        scores_in_k += logits * row.q_square * query_copies * row.score_variance
        largest_weights += row.largest

    keys = tl.maximum(seq.keys.end - seq.keys.first, 1).to(tl.float32)
    # dO's mean error is spread over the keys, unless all queries lean on one. That matters only if their dO differ.
    one_keys_part = tl.maximum(1.0 / keys, tl.sum(largest_weights, 0) / queries * ratio(grad.variances, grad.squares))
    of_mean = tl.sqrt(_mean_variance(grad, _truncation(seq, False)) * one_keys_part) * queries * ROUNDING
    logit_scale = scales.logits * 2.0**V.weight_shift
    k_scale = q.longest * call.softmax_scale * logit_scale
    k_per_v = tl.sqrt(ratio(shared_by_queries, grad_v_terms)) * (k_scale / grad.longest) * ROUNDING
    # Queries that share an offset give each key's dk one direction, and so one error.
    q_offset = 1.0 - ratio(q.variances, q.squares)
    dk_luck = tl.sqrt(1.0 + q_offset * q_offset * few_copies(v, 1.0 / keys) * LONE_ERROR)
    return GradientNoise(
        norm_of(of_logits) * logit_scale,
        norm_of(of_q) * (tl.sqrt(k_square_in_dq) * k.longest * call.softmax_scale) * logit_scale,
        norm_of(of_k) * dk_luck * k_scale,
        hypot(norm_of(of_v), of_mean) * grad.longest,
        tl.where(grad.longest > 0, k_per_v, 0.0),
        tl.sqrt(ratio(scores_in_k, of_k.variances) * (1.0 + attended.dk_concentration * LONE_SCORE)) * ROUNDING,
    )


@triton.jit
def tangent_noise(
    call: Call, tangents: Tangents, lse_dot: tl.tensor, seq: SeqInfo, ROWS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Like `output_noise`. The scores' tangents are counted relative to their bound."""
    q, k, v = _summaries(call, seq, V)
    q_dot, k_dot = load_summary(tangents.q, seq, V.qk.dim, False, V), load_summary(tangents.k, seq, V.qk.dim, True, V)
    v_dot = load_summary(tangents.v, seq, V.v.dim, True, V)
    through_q = q_dot.longest * k.longest * call.softmax_scale
    through_k = q.longest * k_dot.longest * call.softmax_scale
    through_bias = tl.cast(0.0, tl.float32) if tangents.bias_absmax is None else tl.load(tangents.bias_absmax)
    bound = through_q + through_k + through_bias
    to_relative = tl.where(bound > 0, 1.0 / bound, 0.0)
    through_q, through_k, through_bias = through_q * to_relative, through_k * to_relative, through_bias * to_relative
    q_dot_terms, k_dot_terms = through_q * through_q * _pairing(q_dot, k), through_k * through_k * _pairing(q, k_dot)
    score, spread, truncation = _score_variance(call, q, k), _spread(call, v, 1.0), _truncation(seq, True)

    of_logits, of_values = new_tally(ROWS), new_tally(ROWS)
    for start in range(0, seq.queries.length, ROWS):
        rows = start + tl.arange(0, ROWS)
        row = _load_rows(call, seq, rows, q, score, V)
        mean = tl.load(lse_dot + lse_offset(seq) + rows, mask=row.largest > 0, other=0.0) * to_relative
        terms = load_row_squares(tangents.q, q_dot, seq, rows, False) * q_dot_terms + row.q_square * k_dot_terms
        terms += through_bias * through_bias
        # P * dS is rounded before its mean is taken out, so that error stays where one key has all the weight.
        logits = (2.0 * row.largest * ALIKE * ALIKE + _mean_variance(v, truncation)) * mean * mean
        logits += row.contested * terms * (2.0 * ALIKE + spread * (2.0 + row.score_variance))
        values = 2.0 * row.largest * ALIKE + row.contested * row.score_variance + _mean_variance(v_dot, truncation)
        of_logits, of_values = (
            add_rows(of_logits, logits, row.largest),
            add_rows(of_values, tl.where(row.largest > 0, values, 0.0), row.largest),
        )
    noise = hypot(norm_of(of_logits) * bound * v.longest, norm_of(of_values) * v_dot.longest)
    return noise, tl.sqrt(score * LONE_ERROR) * ROUNDING
