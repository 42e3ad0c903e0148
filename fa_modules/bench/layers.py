"""One contender on one workload: first checked against float64, then timed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fa_modules.bench import meters, peers
from fa_modules.bench.contenders import DTYPES, TOLERANCES, Contender
from fa_modules.bench.problem import Attend, Draw, Problem, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.reporting.accuracy import relative_error

SCORES_AT_ONCE = 2**25  # in the float64 check, which many processes run at the same time


@contextlib.contextmanager
def _settings(workload: Workload, contender: Contender) -> Iterator[None]:
    determinism = meters.deterministic_algorithms() if workload.deterministic else contextlib.nullcontext()
    with meters.tf32(contender.tf32 and contender.role != "ours"), determinism:
        yield


def verdict(errors: dict[str, float], tolerance: float) -> dict[str, Any]:
    worst = max(errors.values())
    return {"errors": errors} | ({"failure": f"wrong results: error {worst:.1e}"} if worst > tolerance else {})


def check(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    inputs = problem.draw()
    with _settings(workload, contender):
        attend = contender.prepare(problem)
        if workload.deterministic and not all(map(torch.equal, _results(attend, inputs), _results(attend, inputs))):
            return {"failure": "not deterministic: two calls gave different results"}
        # FlashAttention-4 never writes the gradients of padded keys. A peer is not held to that promise of ours.
        errors = errors_against_float64(problem, attend, inputs, on_padding=contender.role == "ours")
    return verdict(errors, TOLERANCES[contender.inputs])


def _results(attend: Attend, inputs: Draw) -> list[Tensor]:
    torch.manual_seed(0)
    out = attend(*inputs.leaves)
    return [out, *torch.autograd.grad(out, inputs.leaves, inputs.grad_out)]


def errors_against_float64(problem: Problem, attend: Attend, inputs: Draw, on_padding: bool = True) -> dict[str, float]:
    """On the last key head and its query heads, in the first and last sample, or in all that share a bias."""
    workload = problem.workload
    samples = slice(None, None, 1 if workload.pair_bias else max(1, workload.batch - 1))
    heads = slice(-workload.group_size, None)

    def checked_part(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> list[Tensor]:
        parts = [x[samples, :, heads] for x in (out, q)] + [x[samples, :, -1:] for x in (k, v)]
        return [x.detach().double() for x in (*parts, *(x[:, heads] for x in bias))]

    actual = checked_part(*_results(attend, inputs))
    keep = _dropout_mask(workload, attend, inputs, samples, heads) if workload.dropout else None
    key_mask = None if problem.key_mask is None else problem.key_mask[samples]
    if key_mask is not None and not on_padding:
        actual[2:4] = (torch.where(key_mask[..., None, None], gradient, 0) for gradient in actual[2:4])
    grad_out, *leaves = checked_part(inputs.grad_out, *inputs.leaves)
    exact = exact_results(dataclasses.replace(problem, key_mask=key_mask), Draw(leaves, grad_out), keep)
    return dict(zip(("out", "dq", "dk", "dv", "dbias"), map(relative_error, actual, exact), strict=False))


def measure(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    leaves, grad_out = problem.draw()
    with _settings(workload, contender):
        attend = contender.prepare(problem)
        return meters.time_and_memory(
            lambda: attend(*leaves), lambda: torch.autograd.grad(attend(*leaves), leaves, grad_out), device
        )


def exact_results(problem: Problem, inputs: Draw, keep: Tensor | None = None) -> list[Tensor]:
    """The output and the gradients of plain attention, a few queries at a time so that any length fits."""
    q, k, v, *bias = leaves = [leaf.requires_grad_() for leaf in inputs.leaves]
    step = max(1, SCORES_AT_ONCE // (q.shape[0] * q.shape[2] * k.shape[1]))
    pieces = []
    for start in range(0, q.shape[1], step):
        rows = slice(start, start + step)
        attend = peers.eager(problem, rows, None if keep is None else keep[:, :, rows])
        out = attend(q[:, rows], k, v, *(x[:, :, rows] for x in bias))
        out.backward(inputs.grad_out[:, rows])
        pieces.append(out.detach())
    return [torch.cat(pieces, dim=1), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def _dropout_mask(workload: Workload, attend: Attend, inputs: Draw, samples: slice, heads: slice) -> Tensor:
    """Under one seed, one-hot values show which weights a contender drops, `head_dim` keys at a time."""
    q, k, v, *bias = inputs.leaves
    keys, channels = (torch.arange(size, device=v.device) for size in (workload.k_len, workload.head_dim))
    pieces = []
    for start in range(0, workload.k_len, workload.head_dim):
        one_hot = torch.zeros_like(v) + (keys[:, None, None] - start == channels)
        torch.manual_seed(0)
        pieces.append(attend(q, k, one_hot.requires_grad_(), *bias)[samples, :, heads] != 0)
    return torch.cat(pieces, dim=-1)[..., : workload.k_len].transpose(1, 2)
