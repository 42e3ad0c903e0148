"""One contender on one workload: first checked against float64, then timed."""

from typing import Any

import torch
from torch import Tensor

from fa_modules.bench import meters, peers
from fa_modules.bench.contenders import DTYPES, TOLERANCES, Contender
from fa_modules.bench.workloads import Problem, Workload, make_problem
from fa_modules.reporting.accuracy import relative_error

HEAD = slice(-1, None)  # the one that is checked


def check(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    return {"errors": errors_against_float64(problem, contender.prepare(problem))}


def measure(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    attend = contender.prepare(problem)
    errors = errors_against_float64(problem, attend)
    if max(errors.values()) > TOLERANCES[contender.inputs]:
        return {"errors": errors, "failure": f"wrong results: error {max(errors.values()):.1e}"}

    def forward() -> Tensor:
        return attend(problem.q, problem.k, problem.v)

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), problem.leaves, problem.grad_out)

    result: dict[str, Any] = {
        "errors": errors,
        "peak_mib": meters.peak_mib(step, device),
        "forward_plain_ms": meters.plain_ms(forward, device),
        "step_plain_ms": meters.plain_ms(step, device),
    }
    try:
        result |= {"forward_ms": meters.graph_ms(forward, device), "step_ms": meters.graph_ms(step, device)}
    except RuntimeError as error:  # it still competes, by its plain calls
        result["graph_failure"] = str(error)
    return result


def errors_against_float64(problem: Problem, attend: peers.Attend) -> dict[str, float]:
    """Of the last head of the first and last sample; of all samples where they share a bias gradient."""
    batch = problem.workload.batch
    samples = slice(None, None, 1 if problem.bias is not None else max(1, batch - 1))

    def part(x: Tensor) -> Tensor:
        return x.detach()[samples, :, HEAD].double()

    torch.manual_seed(0)
    out = attend(problem.q, problem.k, problem.v)
    dq, dk, dv, *dbias = torch.autograd.grad(out, problem.leaves, problem.grad_out)
    actual = [*map(part, (out, dq, dk, dv)), *(x[:, HEAD] for x in dbias)]
    del out, dq, dk, dv

    q, k, v = (part(x).requires_grad_() for x in (problem.q, problem.k, problem.v))
    bias = None if problem.bias is None else problem.bias.detach()[:, HEAD].double().requires_grad_()
    key_mask = None if problem.key_mask is None else problem.key_mask[samples]
    sampled = Problem(problem.workload, q, k, v, part(problem.grad_out), bias, key_mask)
    keep = _dropout_mask(problem, attend, samples) if problem.workload.dropout else None
    out = peers.eager(sampled, keep)(q, k, v)
    exact = [out, *torch.autograd.grad(out, sampled.leaves, sampled.grad_out)]
    return dict(zip(("out", "dq", "dk", "dv", "dbias"), map(relative_error, actual, exact), strict=False))


def _dropout_mask(problem: Problem, attend: peers.Attend, samples: slice) -> Tensor:
    """Under one seed, one-hot values show which weights a contender drops, `head_dim` keys at a time."""
    k_len, head_dim = problem.workload.k_len, problem.workload.head_dim
    keys, channels = (torch.arange(size, device=problem.v.device) for size in (k_len, head_dim))
    pieces = []
    for start in range(0, k_len, head_dim):
        one_hot = torch.zeros_like(problem.v) + (keys[:, None, None] - start == channels)
        torch.manual_seed(0)
        pieces.append(attend(problem.q, problem.k, one_hot.requires_grad_())[samples, :, HEAD] != 0)
    return torch.cat(pieces, dim=-1)[..., :k_len].transpose(1, 2)
