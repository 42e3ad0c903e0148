"""Costs beside a layer's GPU time: the host, the first call, forward-mode derivatives, and memory against length."""

import os
import tempfile
import time
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fa_modules
from fa_modules.backends import fallback
from fa_modules.bench import meters, peers
from fa_modules.bench.contenders import DTYPES, Contender
from fa_modules.bench.problem import Attend, Problem, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.core.problem import Inputs, Options
from fa_modules.reporting.accuracy import relative_error

TINY_CALL = Workload("tiny-call", "dense", batch=1, heads=4, q_len=128, k_len=128, head_dim=64)
JVP = Workload("jvp", "dense", batch=4, heads=10, q_len=4096, k_len=4096, head_dim=64)
LENGTHS = (4096, 10240, 20480, 40960)


def long_workload(length: int) -> Workload:
    return Workload(f"length-{length}", "dense", batch=1, heads=4, q_len=length, k_len=length, head_dim=64)


def _step(device: torch.device, workload: Workload, contender: Contender) -> meters.Call:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    attend, (leaves, grad_out) = contender.prepare(problem), problem.draw()
    return lambda: torch.autograd.grad(attend(*leaves), leaves, grad_out)


def host_time(device: torch.device, workload: Workload, inputs: str, backend: str) -> dict[str, Any]:
    """Microseconds for which a call that the GPU finishes at once holds the host. SDPA gets its own layout."""
    (q, k, v), grad_out = make_problem(workload, DTYPES[inputs], device).draw()
    query, key, value, grad = (x.detach().transpose(1, 2).requires_grad_() for x in (q, k, v, grad_out))

    def ours() -> Tensor:
        return fa_modules.attention(q, k, v, backend=backend)

    def sdpa() -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)

    def microseconds(call: meters.Call) -> float:
        rounds, calls = (6, 50) if device.type == "cuda" else (1, 1)  # too few to fill the GPU's queue
        call()
        times = []
        for _ in range(rounds):
            meters.synchronize(device)
            start = time.perf_counter()
            for _ in range(calls):
                call()
            times.append((time.perf_counter() - start) * 1e6 / calls)
        return min(times)

    return {
        "forward_us": microseconds(ours),
        "sdpa_forward_us": microseconds(sdpa),
        "step_us": microseconds(lambda: torch.autograd.grad(ours(), (q, k, v), grad_out)),
        "sdpa_step_us": microseconds(lambda: torch.autograd.grad(sdpa(), (query, key, value), grad)),
    }


def first_call(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    """Seconds for the first forward and backward, with an empty cache. It must be its process's first job."""
    step = _step(device, workload, contender)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        return {"seconds": meters.wall_ms(step, device) / 1e3}


def jvp(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    problem = make_problem(workload, DTYPES[contender.inputs], device)
    attend = contender.prepare(problem)
    primals = tuple(x.detach() for x in problem.draw().leaves)
    tangents = tuple(torch.randn_like(x) for x in primals)

    def call() -> Tensor:
        return torch.func.jvp(attend, primals, tangents)[1]

    def part(x: Tensor) -> Tensor:
        return x[-1:, :, -1:].double()

    exact = torch.func.jvp(peers.eager(problem), tuple(map(part, primals)), tuple(map(part, tangents)))[1]
    error = relative_error(part(call()), exact)
    return {"error": error, "peak_mib": meters.peak_mib(call, device), "ms": meters.plain_ms(call, device)}


def chunked_fallback(problem: Problem) -> Attend:
    """What a GPU without the kernels runs. Asking for the log-sum-exp keeps it from handing over to PyTorch's SDPA."""
    options = Options(problem.workload.head_dim**-0.5, "fp32", problem.dtype, return_lse=True)
    return lambda q, k, v: fallback.attention(Inputs(q, k, v), options)[0]


def peak_memory(device: torch.device, workload: Workload, contender: Contender) -> dict[str, Any]:
    return {"peak_mib": meters.peak_mib(_step(device, workload, contender), device)}
