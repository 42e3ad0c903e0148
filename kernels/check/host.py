"""Launches of the checks. Each raises flags in its job's `hi_lo`, which the cast has cleared."""

import math
from typing import Any

import torch

from ..arguments import ALIGNMENT, Call, ceil_div, next_power_of_two
from ..family import Backward, Forward, Tangent
from ..plan import Plan
from ..runtime.buffers import Buffer
from . import verdicts
from .key_grads import MOST_CHUNKS, SUM_FIELDS, KeySums, measure_key_grads

_ELEMENTS_PER_WARP = 1024  # in a tile
_PROGRAMS_PER_PROCESSOR = 8
_LEAST_KEYS_IN_CHUNK = 128


def _fill_gpu(plan: Plan) -> int:
    """How many programs each key head would need for that."""
    return ceil_div(_PROGRAMS_PER_PROCESSOR * plan.gpu.processors, plan.samples * plan.kv_heads)


def _launch(plan: Plan, kernel: Any, programs: int, warps: int, call: Call, *arguments: Any) -> None:
    """With `programs` for each key head. Variants that differ only in their scores share these kernels."""
    call = call.without_scores()._replace(q=call.q, k=call.k, v=call.v, largest_weights=call.largest_weights)
    variant = plan.variant.without_scores()._replace(lse=plan.variant.lse, dropout=plan.variant.dropout)
    grid = (plan.samples * plan.kv_heads * programs,)
    plan.script.launch(kernel, grid, call, *arguments, variant, warps * _ELEMENTS_PER_WARP, num_warps=warps)


def _judge(plan: Plan, kernel: Any, call: Call, *arguments: Any) -> None:
    """A program has a head to itself, so the fewer the heads, the more it must read at once."""
    wanted = _fill_gpu(plan)
    _launch(plan, kernel, 1, 16 if wanted >= 8 else min(next_power_of_two(wanted), 4), call, *arguments)


def check_output(job: Forward) -> None:
    _judge(job.plan, verdicts.check_output, job.call, job.out)


def check_gradients(job: Backward) -> Buffer | None:
    """Gives what `check_bias_grad` needs, if there is a dbias to check. One that all keys share is zero, or dLSE."""
    plan, scratch, heads = job.plan, job.plan.script.scratch, job.plan.samples * job.plan.kv_heads
    mean_k_len = plan.k_len * plan.batches // plan.samples
    reads_rows = job.gradient.key_norms is None
    least_keys = _LEAST_KEYS_IN_CHUNK if reads_rows else 4 * _LEAST_KEYS_IN_CHUNK
    chunks = max(min(MOST_CHUNKS.value, 2 * _fill_gpu(plan), mean_k_len // least_keys), 1)
    sums = KeySums(scratch.take((heads, chunks, SUM_FIELDS.value), torch.float32), chunks * ALIGNMENT)
    warps = 4 if reads_rows and _fill_gpu(plan) > 1 else 1
    _launch(plan, measure_key_grads, chunks, warps, job.call, job.gradient, job.grads, sums)

    has_bias_grad = job.grad_bias is not None and plan.variant.bias.by_key
    logit_noise = scratch.take((heads,), torch.float32) if has_bias_grad else None
    arguments = (job.call.hi_lo, job.gradient, job.grads[0], sums, logit_noise)
    _judge(plan, verdicts.check_gradients, job.call._replace(hi_lo=job.hi_lo), *arguments)
    return logit_noise


def check_bias_grad(plan: Plan, call: Call, logit_noise: Buffer, grad_bias: Buffer) -> None:
    outer, inner, heads = (1, 1, *grad_bias.shape[:-2])[-3:]
    parts = (outer, inner, min(heads, plan.kv_heads))
    shape, size = tuple(count * ALIGNMENT for count in parts), math.prod(grad_bias.shape) // math.prod(parts)
    arguments = (call.without_scores(), logit_noise, grad_bias, shape, size, 8 * _ELEMENTS_PER_WARP)
    plan.script.launch(verdicts.check_bias_grad, (math.prod(parts),), *arguments, num_warps=8)


def check_tangent(job: Tangent) -> None:
    arguments = (job.call.hi_lo, job.tangents._replace(bias=None), (job.out_dot, job.lse_dot))
    _judge(job.plan, verdicts.check_tangent, job.call._replace(hi_lo=job.hi_lo), *arguments)
