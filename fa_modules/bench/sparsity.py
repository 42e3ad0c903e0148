"""How time follows the share of blocks that a mask lets through, and what building the mask costs."""

import dataclasses
from typing import Any

import torch

from fa_modules.bench import layers, meters, peers
from fa_modules.bench.contenders import TOLERANCES, ours, sparse_mask_of
from fa_modules.bench.problem import Attend, Problem, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.core.sparse_layout import HIDDEN, block_states

LENGTH = 12800  # 100 blocks
DOCUMENTS = [
    Workload(f"documents-{count}", "pattern", 1, 16, LENGTH, LENGTH, 128, pattern="documents", span=LENGTH // count)
    for count in (1, 2, 10, 50)
]


def _forms(problem: Problem, backend: str) -> dict[str, Attend]:
    return {
        "sparse": ours(problem, backend=backend),
        "bool": ours(problem, backend=backend, mask=problem.position_mask()),
    }


def check(device: torch.device, workload: Workload, backend: str) -> dict[str, Any]:
    problem = make_problem(workload, torch.bfloat16, device)
    errors = {
        f"{name}, {form}": error
        for form, attend in _forms(problem, backend).items()
        for name, error in layers.errors_against_float64(problem, attend, problem.draw()).items()
    }
    return layers.verdict(errors, TOLERANCES["bf16"])


def measure(device: torch.device, workload: Workload, backend: str) -> dict[str, Any]:
    problem = make_problem(workload, torch.bfloat16, device)
    leaves, grad_out = problem.draw()

    def step_ms(attend: Attend) -> float:
        def step() -> object:
            return torch.autograd.grad(attend(*leaves), leaves, grad_out)

        return meters.graph_ms(step, device) or meters.plain_ms(step, device)

    def build_ms(build: meters.Call) -> float:
        build()  # which imports
        return meters.plain_ms(build, device)

    unmasked = dataclasses.replace(problem, workload=dataclasses.replace(workload, pattern=None))
    forms = _forms(problem, backend) | {"unmasked": ours(unmasked, backend=backend)}
    states = block_states(sparse_mask_of(problem).words, workload.q_len, workload.k_len)
    return {f"{form}_ms": step_ms(attend) for form, attend in forms.items()} | {
        "visible": (states != HIDDEN).float().mean().item(),
        "build_ms": build_ms(lambda: sparse_mask_of(problem)),
        "flex_build_ms": build_ms(lambda: peers.block_mask_of(problem)),
    }
