"""The passes under "auto": each runs on fp16, is checked, and runs again as hi + lo for the heads that failed.

A derivative changes nothing that the forward saved. It has flags and softmax statistics of its own for the second run.
"""

import contextlib
from typing import Any

import torch

from ..arguments import Call
from ..check import host as check
from ..family import Backward, Forward, Tangent
from ..plan import Plan
from ..portable.family import gather_row_statistics
from ..portable.partial_sums import bias_grad_sums
from . import families
from .saved import new_rows


def new_flags(plan: Plan, call: Call) -> Any:
    """A derivative's `Call.hi_lo`, as its last result; None unless the arithmetic is "auto"."""
    return None if call.hi_lo is None else plan.script.result(call.hi_lo.shape, call.hi_lo.dtype)


def _second_run(job: Backward | Tangent) -> Call:
    return job.call._replace(hi_lo=job.hi_lo, softmax=new_rows(job.plan.script.scratch, job.plan.inputs, planes=2))


def forward(job: Forward) -> None:
    fp16, hi_lo = job.plan.variants
    families.attend("forward", job, fp16)
    check.check_output(job)
    families.attend("forward", job, hi_lo)


def backward(job: Backward) -> None:
    with contextlib.nullcontext() if job.grad_bias is None else bias_grad_sums(job, has_parts=True) as sums:
        _backward(job._replace(grad_bias=sums))


def _backward(job: Backward) -> None:
    plan, (fp16, hi_lo) = job.plan, job.plan.variants
    key_norms = plan.script.scratch.take((plan.batches, plan.kv_heads, 2, plan.k_len), torch.float32)
    with_norms = job._replace(gradient=job.gradient._replace(key_norms=key_norms))
    with plan.script.scratch.lent():
        filled = families.attend("backward", with_norms, fp16)
    logit_noise = check.check_gradients(with_norms if "key_norms" in filled else job)
    if job.grad_bias is not None:
        survivors = job._replace(call=job.call._replace(hi_lo=job.hi_lo))
        families.attend("bias_grad", survivors, fp16)
        if logit_noise is not None:
            check.check_bias_grad(plan, survivors.call, logit_noise, job.grad_bias)
    anchor = new_rows(plan.script.scratch, plan.inputs, planes=1)
    again = job._replace(call=_second_run(job), gradient=job.gradient._replace(anchor=anchor))
    gather_row_statistics(again, hi_lo)
    families.attend("backward", again, hi_lo)
    if job.grad_bias is not None:
        families.attend("bias_grad", again, hi_lo)


def tangent(job: Tangent) -> None:
    fp16, hi_lo = job.plan.variants
    families.attend("tangent", job, fp16)
    check.check_tangent(job)
    # The second run needs an output as exact as itself, which waits in the place of its tangent.
    call = _second_run(job)
    families.attend("forward", Forward(job.plan, call, job.out_dot, job.lse_dot if hi_lo.lse else None), hi_lo)
    families.attend("tangent", job._replace(call=call, out=job.out_dot), hi_lo)
